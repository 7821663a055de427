"""Counting memory that is mapped outside a pool's cache against that pool.

It is compiled so that neither Ctrl-C nor a failed allocation can come between a mapping and its
entry in the accounts.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from tenspan._core.device cimport CUDA
from tenspan._core.pool cimport BlockPool, asleep_error
from tenspan._core.retire cimport Resource
from tenspan._core.storage cimport Storage


@cython.no_gc
cdef class Counted(Resource):
    """`memory` has an `address`, and `cover(size)`, which maps its first `size` bytes if it can."""

    cdef BlockPool pool
    cdef readonly Resource memory
    cdef readonly int64_t size
    cdef readonly int64_t requested
    cdef readonly bint zeroed

    def __init__(self, BlockPool pool not None, Resource memory not None):
        self.pool, self.memory, self.zeroed = pool, memory, pool.device.code != CUDA

    def __dealloc__(self):
        Counted.release(self)  # where no storage took it over

    @property
    def address(self):
        return self.memory.address

    @property
    def can_sleep(self):
        return self.pool._can_sleep

    def guard(self, Storage storage not None):
        """Has the storage on this memory refuse to be used while the pool sleeps."""
        if self.pool._can_sleep:
            storage.check_unmoved = check_awake

    def extend(self, int64_t nbytes, size):
        """Puts at least `nbytes` to use, within at least `size` that are mapped."""
        self.pool._require_awake()
        if not self.cover(size):
            self.pool._reclaim(size - self.size)
            if not self.cover(size):
                raise self.pool._out_of_memory(nbytes - self.requested)
        if nbytes > self.requested:
            self.pool._count_use(nbytes - self.requested)
            self.requested = nbytes

    cdef bint cover(self, object wanted) except -1:
        if wanted > INT64_MAX >> 1:
            return False
        cdef int64_t size = wanted, reserved = size - self.size
        if reserved <= 0:
            return True
        if not self.pool._reserve(reserved):
            return False
        try:
            # Another thread, or a deleter, may have covered some of it meanwhile.
            if self.memory.cover(wanted) and size > self.size:
                reserved -= size - self.size
                self.size = size
        finally:
            self.pool._held -= reserved
        return size <= self.size

    cpdef int release(self) except -1:
        cdef Resource memory = self.memory
        if memory is None:
            return 0
        self.memory = None
        self.pool._used -= self.requested
        self.pool._held -= self.size
        return memory.release()


cdef int check_awake(Storage storage) except -1:
    if (<Counted>storage.resource).pool.is_asleep:
        raise asleep_error("this tensor's pool")
    return 0
