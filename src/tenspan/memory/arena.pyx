"""Addresses that stay reserved while their pages come and go, and the backups of those pages."""

cimport cython
from libc.stdint cimport int64_t
from posix.mman cimport MADV_DONTNEED, madvise, munmap

from tenspan._core.device cimport CUDA, Device
from tenspan._core.driver cimport (
    MAX_GPUS, OUT_OF_MEMORY, SUCCESS, Scope, check, cu, enter_gpu, has_started, leave_gpu,
)
from tenspan._core.source cimport zeroed_pages
from tenspan._core.threads cimport run_parallel
from tenspan.memory.segments cimport (
    Segment, add_segment, enter, give_pages, leave, map_run, mark_asleep, new_space, remove_segment,
    reserve, run_bytes, run_length, sweep, synchronize_context, unmap_before,
)


cdef enum:
    MAPPED_AT_ONCE = 1 << 30
    SHARE = 32 << 20  # One thread returns this much of a backup to the system at a time.


cdef void discard_share(void* context, int64_t number) noexcept nogil:
    cdef Segment* run = <Segment*>context
    cdef size_t start = number * SHARE
    madvise(<char*>run.backup + start, min(<size_t>SHARE, run.size - start), MADV_DONTNEED)


@cython.final
@cython.no_gc
cdef class Arena:
    """Its segments outlast it. Between `freeze` and `thaw`, none is added or removed."""

    def __cinit__(self, Device device not None):
        self.space = new_space()
        if device.code == CUDA:
            reserve(self.space, device.index)

    def __dealloc__(self):
        cdef Scope scope
        if self.space != NULL:
            with nogil:
                enter(self.space, &scope)
                self.space.has_owner = False
                leave(self.space, &scope)

    cdef bint grow(self, uintptr_t address, size_t size) noexcept:
        """Whether the segment at `address` now has at least `size` bytes."""
        cdef Scope scope
        cdef Space* space = self.space
        cdef Segment* each
        cdef Segment more
        cdef bint is_enough
        with nogil:
            enter(space, &scope)
            each = space.segments
            while each.address != address:
                each += 1
            if each.size < size <= each.span and not (space.is_asleep or space.is_frozen):
                more.address, more.size = address + each.size, size - each.size
                if give_pages(space, &more):
                    each.size, space.size = size, space.size + more.size
            is_enough = size <= each.size
            leave(space, &scope)
        return is_enough

    cdef uintptr_t add(self, size_t size, size_t span) noexcept:
        cdef uintptr_t address
        with nogil:
            address = add_segment(self.space, size, span, False)
        return address

    cdef void remove(self, uintptr_t address) noexcept:
        with nogil:
            remove_segment(self.space, address)

    cdef void freeze(self) noexcept:
        cdef Scope scope
        with nogil:
            enter(self.space, &scope)
            self.space.is_frozen = True
            leave(self.space, &scope)

    cdef void set_asleep(self, bint is_asleep) noexcept:
        mark_asleep(self.space, is_asleep)

    cdef void thaw(self) noexcept:
        cdef Scope scope
        with nogil:
            enter(self.space, &scope)
            self.space.is_frozen = False
            sweep(self.space)
            leave(self.space, &scope)

    cdef list runs(self):
        """The address, the size and the backup of each set of neighbours."""
        cdef list found = []
        cdef size_t first = 0, count
        cdef Segment* run
        while first < self.space.count:
            run, count = self.space.segments + first, run_length(self.space, first)
            found.append((run.address, run_bytes(run, count), run.backup))
            first += count
        return found

    cdef bint make_backups(self) noexcept:
        """Neighbours get neighbouring backups. False says that the host has no room."""
        cdef size_t first = 0, count, number
        cdef Segment* run
        cdef uintptr_t backup
        while first < self.space.count:
            run, count = self.space.segments + first, run_length(self.space, first)
            backup = zeroed_pages(run_bytes(run, count))
            if backup == 0:
                return False
            for number in range(count):
                run[number].backup = backup + (run[number].address - run.address)
            first += count
        return True

    cdef void drop_backups(self) noexcept:
        cdef size_t first = 0, count, number
        cdef Segment whole
        with nogil:
            while first < self.space.count:
                whole, count = self.space.segments[first], run_length(self.space, first)
                whole.size = run_bytes(self.space.segments + first, count)
                if whole.backup:
                    run_parallel(discard_share, &whole, (whole.size + SHARE - 1) // SHARE)
                    munmap(<void*>whole.backup, whole.size)
                for number in range(first, first + count):
                    self.space.segments[number].backup = 0
                first += count

    cdef bint map_all(self, void* stream) except -1:
        """False, with nothing mapped, if memory runs out. `stream` zeroes what has no backup."""
        cdef Scope scope
        cdef Space* space = self.space
        cdef size_t first = 0, count
        cdef Segment* run
        cdef int status = SUCCESS
        with nogil:
            enter(space, &scope)
            while space.context != NULL and first < space.count and status == SUCCESS:
                # One part is zeroed while the next is mapped.
                run, count = space.segments + first, run_length(space, first, MAPPED_AT_ONCE)
                status = map_run(space, run, count)
                first += count if status == SUCCESS else 0
                if status == SUCCESS and not run.backup:
                    status = cu.MemsetD32Async(
                        <void*>run.address, 0, run_bytes(run, count) // 4, stream
                    )
            if space.context == NULL:  # Another library may have written to it meanwhile.
                unmap_before(space, space.count)
            elif status != SUCCESS:
                cu.StreamSynchronize(stream)
                unmap_before(space, first)
            space.is_mapped = status == SUCCESS
            leave(space, &scope)
        if status != OUT_OF_MEMORY:
            check(status, "cuMemMap")
        return status == SUCCESS

    cdef void unmap_all(self) noexcept:
        cdef Scope scope
        with nogil:
            enter(self.space, &scope)
            unmap_before(self.space, self.space.count)
            self.space.is_mapped = False
            leave(self.space, &scope)

    cdef int synchronize(self) except -1:
        """It waits for the other GPUs in use too, since a peer copy may be queued on one."""
        cdef Scope scope
        cdef int status, gpu
        for gpu in range(MAX_GPUS if self.space.context != NULL else 0):
            if has_started(gpu):
                enter_gpu(gpu, &scope)
                with nogil:
                    status = synchronize_context()
                leave_gpu(&scope)
                check(status, "cuCtxSynchronize")
        return 0
