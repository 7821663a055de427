"""Pools that give their pages back, and later get others at the same addresses.

It is compiled so that Ctrl-C can land only where the pool is then put back as it was.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport SIZE_MAX, uintptr_t

from tenspan._core.device cimport CUDA, Device
from tenspan._core.ordering cimport guarded_calls
from tenspan._core.pool cimport BlockPool, asleep_error
from tenspan._core.retire cimport Resource, collect
from tenspan._core.source cimport Source
from tenspan._core.storage cimport Storage, check_imports_by
from tenspan._core.stream cimport StreamRef, refuse_capture
from tenspan._core.stream_choice cimport as_stream
from tenspan.memory.arena cimport Arena
from tenspan.memory.segments cimport is_asleep_at

import bisect
import time

from tenspan._core.blob import from_blob
from tenspan._core.errors import OutOfMemoryError
from tenspan.memory.sizes import available_host_memory, in_units

cdef enum:
    CHECKED_BYTES = 1 << 30  # Other processes may take the host's memory while this one copies.


cdef inline size_t round_up(size_t size, size_t unit) noexcept:
    return (size + unit - 1) // unit * unit


@cython.final
cdef class SleepableSource(Source):
    """A block of a granule or more is a segment. Smaller ones share segments."""

    cdef readonly Arena arena
    cdef list holes  # These are the free (start, stop) ranges of shared segments, in order.
    cdef size_t given_out
    cdef size_t most  # The segments of a pool with a limit have at most so many bytes.

    def __cinit__(self, Device device not None, limit):
        self.arena, self.holes = Arena(device), []
        self.alignment = self.page = 256
        cdef size_t granule = self.arena.space.granule
        self.most = SIZE_MAX if limit is None else round_up(limit, granule) + granule
        if device.code != CUDA:
            self.zeroed_from = granule

    cdef uintptr_t new_segment(self, size_t size) noexcept:
        return self.arena.add(size, size) if self.arena.space.size + size <= self.most else 0

    cpdef uintptr_t obtain(self, size_t size) except? 0:
        cdef size_t granule = self.arena.space.granule
        cdef uintptr_t address = self.take_hole(size) if size < granule else 0
        if address == 0:
            address = self.new_segment(round_up(size, granule))
            if address and size < granule:
                bisect.insort(self.holes, (address + size, address + granule))
        self.given_out += size if address else 0
        return address

    cdef uintptr_t take_hole(self, size_t size) except? 0:
        cdef uintptr_t start, stop
        cdef Py_ssize_t number
        for number, (start, stop) in enumerate(self.holes):
            if stop - start >= size:
                self.holes[number : number + 1] = [(start + size, stop)] * (start + size < stop)
                return start
        return 0

    cpdef int release(self, uintptr_t address, size_t size) except -1:
        cdef size_t granule = self.arena.space.granule
        cdef uintptr_t start = address, stop = address + size
        cdef Py_ssize_t first, last
        self.given_out -= size
        if size < granule:
            first = last = bisect.bisect(self.holes, (start, stop))
            if start % granule and first and self.holes[first - 1][1] == start:
                first -= 1
                start = self.holes[first][0]
            if stop % granule and last < len(self.holes) and self.holes[last][0] == stop:
                stop = self.holes[last][1]
                last += 1
            self.holes[first:last] = [(start, stop)] * (stop - start < granule)
        if stop - start >= granule:
            self.arena.remove(start)
        return 0

    def spare(self):
        return self.arena.space.size - self.arena.space.lent - self.given_out


@cython.no_gc
@cython.final
cdef class SleepableRange(Resource):
    """As `HostRange`, in a sleepable pool's arena."""

    cdef SleepableSource source
    cdef readonly uintptr_t address
    cdef readonly size_t granule
    cdef size_t covered

    def __cinit__(self, size_t nbytes, SleepableSource source not None):
        self.source, self.granule = source, source.arena.space.granule
        self.address = source.arena.add(self.granule, round_up(nbytes, self.granule))

    def __dealloc__(self):
        SleepableRange.release(self)

    def cover(self, size_t size):
        if not self.source.arena.grow(self.address, size):
            return False
        if size > self.covered:
            self.source.given_out, self.covered = self.source.given_out + size - self.covered, size
        return True

    cpdef int release(self) except -1:
        cdef uintptr_t address = self.address
        self.address = 0
        if address:
            self.source.given_out -= self.covered
            self.source.arena.remove(address)
        return 0


cdef int check_import(Storage storage) except -1:
    """Another library's array may lie in memory that a pool lent or exported."""
    if is_asleep_at(<uintptr_t>storage.start):
        raise asleep_error("this array's memory is from a pool that")
    return 0


cdef void set_asleep(BlockPool pool, Arena arena, bint is_asleep) noexcept:
    pool.is_asleep = is_asleep
    arena.set_asleep(is_asleep)


def sleep(BlockPool pool not None, bint keep, stream):
    """`stream` is the pool's own, and carries its contents."""
    cdef Arena arena = (<SleepableSource?>pool._source).arena
    cdef bint is_done = False
    if pool.device.code == CUDA:
        refuse_capture(as_stream(None, pool.device.index), "sleep()", "call it after the capture")
    check_imports_by(check_import)
    set_asleep(pool, arena, True)
    try:
        while guarded_calls():
            time.sleep(1e-4)
        arena.synchronize()
        collect()
        pool._evict(0)
        arena.freeze()
        if keep and not (arena.make_backups() and back_up(arena, pool.device, stream)):
            raise OutOfMemoryError(
                f"the host has no room for the {in_units(arena.space.size)} that sleep() must "
                "keep; free some memory, or pass keep=False"
            )
        PyErr_CheckSignals()
        arena.unmap_all()
        is_done = True
    finally:
        if not is_done:
            arena.drop_backups()
            set_asleep(pool, arena, False)
        arena.thaw()


def wake(BlockPool pool not None, StreamRef stream):
    """False, with nothing changed, if there is not enough memory."""
    cdef Arena arena = (<SleepableSource?>pool._source).arena
    if pool.device.code == CUDA:
        refuse_capture(as_stream(None, pool.device.index), "wake()", "call it before the capture")
    arena.freeze()
    try:
        if not arena.map_all(NULL if stream is None else stream.raw):
            return False
        try:
            if pool.device.code == CUDA:
                restore(arena, pool.device, stream)
            PyErr_CheckSignals()
            set_asleep(pool, arena, False)
        finally:
            if pool.is_asleep:
                arena.synchronize()
                arena.unmap_all()
        arena.drop_backups()
        return True
    finally:
        arena.thaw()


cdef bint back_up(Arena arena, Device device, object stream) except -1:
    """False if the host runs out. Touching more than it has would get the process killed."""
    left = arena.space.size
    for address, size, backup in arena.runs():
        for start in range(0, size, CHECKED_BYTES):
            if left > available_host_memory():
                return False
            shape = (min(size - start, CHECKED_BYTES),)
            on_gpu = from_blob(address + start, shape, "uint8", device=device)
            from_blob(backup + start, shape, "uint8", device="cpu").copy_from(on_gpu, stream=stream)
            left -= shape[0]
    return True


cdef int restore(Arena arena, Device device, object stream) except -1:
    for address, size, backup in arena.runs():
        if backup:
            on_gpu = from_blob(address, (size,), "uint8", device=device)
            on_gpu.copy_from(from_blob(backup, (size,), "uint8", device="cpu"), stream=stream)
    stream.synchronize()
    return 0
