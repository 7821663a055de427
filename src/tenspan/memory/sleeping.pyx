"""Pools that give their pages back, and later get others at the same addresses.

It is compiled so that Ctrl-C can land only where the pool is then put back as it was.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uintptr_t

from tenspan._core.device cimport CUDA, Device
from tenspan._core.ordering cimport guarded_calls
from tenspan._core.pool cimport BlockPool, asleep_error
from tenspan._core.retire cimport Resource, collect
from tenspan._core.source cimport Source
from tenspan._core.storage cimport Storage, check_imports_by
from tenspan._core.stream cimport StreamRef, refuse_capture
from tenspan._core.stream_choice cimport as_stream
from tenspan.memory.arena cimport Arena, Space, space_of

import time

from tenspan._core.blob import from_blob
from tenspan._core.errors import OutOfMemoryError
from tenspan.memory.sizes import available_host_memory, in_units

cdef enum:
    SMALL = 1 << 20  # Blocks under this size share segments.


cdef inline size_t round_up(size_t size, size_t unit) noexcept:
    return (size + unit - 1) // unit * unit


@cython.final
cdef class SleepableSource(Source):
    cdef readonly Arena arena
    cdef dict sharers  # This counts the blocks in each shared segment.
    cdef uintptr_t next_small
    cdef size_t room  # So many bytes of a shared segment follow `next_small`.
    cdef size_t given_out

    def __cinit__(self, Device device not None):
        self.arena, self.sharers = Arena(device), {}
        self.alignment = self.page = 256
        if device.code != CUDA:
            self.zeroed_from = SMALL

    cpdef uintptr_t obtain(self, size_t size) except? 0:
        cdef size_t granule = self.arena.space.granule
        cdef uintptr_t address
        if size >= SMALL:
            address = self.arena.add(round_up(size, granule), round_up(size, granule))
        else:
            if size > self.room:
                address = self.arena.add(granule, granule)
                if address == 0:
                    return 0
                self.next_small, self.room = address, granule
            address = self.next_small
            self.next_small, self.room = address + size, self.room - size
            segment = address - address % granule
            self.sharers[segment] = self.sharers.get(segment, 0) + 1
        self.given_out += size if address else 0
        return address

    cpdef int release(self, uintptr_t address, size_t size) except -1:
        cdef size_t granule = self.arena.space.granule
        self.given_out -= size
        if size < SMALL:
            address -= address % granule
            self.sharers[address] -= 1
            if self.sharers[address]:
                return 0
            del self.sharers[address]
            if self.next_small + self.room == address + granule:
                self.room = 0
        self.arena.remove(address)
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
    """A framework's array may lie in memory that a pool lent."""
    cdef Space* space = space_of(<uintptr_t>storage.start) if storage.device.code == CUDA else NULL
    if space != NULL and space.is_asleep:
        raise asleep_error("this array's memory is from a pool that")
    return 0


def sleep(BlockPool pool not None, bint keep, stream):
    """`stream` is the pool's own, and carries its contents."""
    cdef Arena arena = (<SleepableSource?>pool._source).arena
    cdef bint is_done = False
    if pool.device.code == CUDA:
        refuse_capture(as_stream(None, pool.device.index), "sleep()", "call it after the capture")
        check_imports_by(check_import)
    pool.is_asleep = arena.space.is_asleep = True
    try:
        while guarded_calls():
            time.sleep(1e-4)
        arena.synchronize()
        collect()
        pool._evict(0)
        arena.freeze()
        if keep:
            if arena.space.size > available_host_memory() or not arena.make_backups():
                raise OutOfMemoryError(
                    f"the host has no room for the {in_units(arena.space.size)} that sleep() must "
                    "keep; free some memory, or pass keep=False"
                )
            for address, size, backup in arena.runs():
                on_gpu = from_blob(address, (size,), "uint8", device=pool.device)
                from_blob(backup, (size,), "uint8", device="cpu").copy_from(on_gpu, stream=stream)
        PyErr_CheckSignals()
        arena.unmap_all()
        is_done = True
    finally:
        if not is_done:
            arena.drop_backups()
            pool.is_asleep = arena.space.is_asleep = False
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
            pool.is_asleep = arena.space.is_asleep = False
        finally:
            if pool.is_asleep:
                arena.synchronize()
                arena.unmap_all()
        arena.drop_backups()
        return True
    finally:
        arena.thaw()


cdef int restore(Arena arena, Device device, object stream) except -1:
    for address, size, backup in arena.runs():
        if backup:
            on_gpu = from_blob(address, (size,), "uint8", device=device)
            on_gpu.copy_from(from_blob(backup, (size,), "uint8", device="cpu"), stream=stream)
    stream.synchronize()
    return 0
