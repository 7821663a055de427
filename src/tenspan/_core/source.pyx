"""Where pools get memory: the host's allocators, and the driver's GPU pools."""

cimport cython
from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport free
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE,
    madvise, mmap, mprotect, munmap,
)
from posix.stdlib cimport posix_memalign
from posix.unistd cimport _SC_PAGESIZE, sysconf

from tenspan._core.driver cimport (
    OUT_OF_MEMORY, SUCCESS, Scope, check, cu, enter_gpu, leave_gpu,
)
from tenspan._core.retire cimport Resource
from tenspan._core.stream cimport StreamRef

cdef enum:
    HUGE_PAGE = 2 << 20
    SMALLEST_MAPPING = 1 << 20


@cython.no_gc
cdef class Source:
    """Obtains and releases blocks, whose sizes are multiples of `alignment`, or large, of `page`.

    New blocks of `zeroed_from` bytes or more hold zeros. `release_waits` says that releasing
    stalls the GPU; `caches`, that the source keeps released memory for reuse itself.
    """

    def __cinit__(self):
        self.alignment, self.page, self.zeroed_from = 64, sysconf(_SC_PAGESIZE), SIZE_MAX

    cpdef uintptr_t obtain(self, size_t size) except? 0:
        """A new block, or 0 when memory has run out."""
        raise NotImplementedError

    cpdef int release(self, uintptr_t address, size_t size) except -1:
        raise NotImplementedError

    def spare(self):
        """The bytes that the source holds beyond the blocks that it gave out."""
        return 0

    def trim(self):
        """Returns those bytes to the system."""


cdef uintptr_t new_pages(size_t size, int protection) noexcept nogil:
    cdef char* start = <char*>mmap(
        NULL, size + HUGE_PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
    )
    if start == MAP_FAILED:
        return 0
    cdef size_t skipped = -<uintptr_t>start % <size_t>HUGE_PAGE
    if skipped:
        munmap(start, skipped)
    munmap(start + skipped + size, HUGE_PAGE - skipped)
    madvise(start + skipped, size, MADV_HUGEPAGE)
    return <uintptr_t>start + skipped


cdef uintptr_t zeroed_pages(size_t size) noexcept nogil:
    """Private pages that start on a huge page; 0 if the system has none."""
    return new_pages(size, PROT_READ | PROT_WRITE)


cpdef uintptr_t map_pages(size_t size) noexcept:
    return zeroed_pages(size)


cpdef void unmap_pages(uintptr_t address, size_t size) noexcept:
    with nogil:
        munmap(<void*>address, size)


@cython.no_gc
@cython.final
cdef class HostRange(Resource):
    """Reserved addresses, which become zeroed pages as they are covered. `address` is 0 if none."""

    cdef readonly uintptr_t address
    cdef readonly size_t granule
    cdef size_t size

    def __cinit__(self, size_t nbytes):
        self.granule = sysconf(_SC_PAGESIZE)
        self.size = (nbytes + self.granule - 1) // self.granule * self.granule
        self.address = new_pages(self.size, PROT_NONE)

    def __dealloc__(self):
        self.release()

    def cover(self, size_t size):
        return mprotect(<void*>self.address, size, PROT_READ | PROT_WRITE) == 0

    cpdef int release(self) except -1:
        cdef uintptr_t address = self.address
        self.address = 0
        if address:
            unmap_pages(address, self.size)
        return 0


@cython.final
cdef class HostSource(Source):
    """Pageable memory: small blocks from malloc, large ones mapped."""

    def __cinit__(self):
        self.zeroed_from = SMALLEST_MAPPING

    cpdef uintptr_t obtain(self, size_t size) except? 0:
        cdef void* block = NULL
        if size >= SMALLEST_MAPPING:
            return map_pages(size)
        return 0 if posix_memalign(&block, self.alignment, size) else <uintptr_t>block

    cpdef int release(self, uintptr_t address, size_t size) except -1:
        if size >= SMALLEST_MAPPING:
            unmap_pages(address, size)
        else:
            free(<void*>address)
        return 0


cdef class DriverPoolSource(Source):
    """One of the driver's GPU pools.

    Blocks come back only when idle, so `stream`, which carries nothing else, never has work to
    wait for, and a new block is ready for any stream at once.
    """

    cdef void* pool
    cdef StreamRef stream
    cdef readonly size_t given_out

    def __init__(self, uintptr_t pool, StreamRef stream not None):
        self.pool, self.stream = <void*>pool, stream
        self.alignment = self.page = 256
        self.caches = True

    cpdef uintptr_t obtain(self, size_t size) except? 0:
        cdef Scope scope
        cdef void* block = NULL
        cdef int status
        enter_gpu(self.stream.device.index, &scope)
        with nogil:
            status = cu.MemAllocFromPoolAsync(&block, size, self.pool, self.stream.raw)
            if status == SUCCESS:
                status = cu.StreamSynchronize(self.stream.raw)
        leave_gpu(&scope)
        if status == OUT_OF_MEMORY:
            return 0
        check(status, "cuMemAllocFromPoolAsync")
        self.given_out += size
        return <uintptr_t>block

    cpdef int release(self, uintptr_t address, size_t size) except -1:
        cdef Scope scope
        self.given_out -= size
        enter_gpu(self.stream.device.index, &scope)
        cdef int status = cu.MemFreeAsync(<void*>address, self.stream.raw)
        leave_gpu(&scope)
        return check(status, "cuMemFreeAsync")
