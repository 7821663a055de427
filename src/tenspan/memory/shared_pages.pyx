"""Host memory that other processes can map.

Each class undoes itself when it goes, so that Ctrl-C or a failed allocation leaks nothing.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uintptr_t
from posix.fcntl cimport fcntl
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport close


# A Python built for an old glibc, as conda's is, has none of these names.
cdef extern from "<sys/mman.h>":
    enum: MFD_CLOEXEC, MFD_ALLOW_SEALING
    int memfd_create(const char* name, unsigned flags)

cdef extern from "<fcntl.h>":
    enum: F_ADD_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK


@cython.final
cdef class MemoryFile:
    """An empty file in memory, which has no name and can be sealed."""

    cdef readonly int descriptor

    def __cinit__(self):
        self.descriptor = -1
        self.descriptor = memfd_create(b"tenspan", MFD_CLOEXEC | MFD_ALLOW_SEALING)
        if self.descriptor < 0:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.descriptor >= 0:
            close(self.descriptor)

    def forbid_shrinking(self):
        """A process that shortened the file would crash all the others that map it."""
        if fcntl(self.descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0:
            PyErr_SetFromErrno(OSError)


@cython.final
cdef class SharedPages:
    """A file's pages, at `address`, or 0 without room. Python's mmap would hold a descriptor.

    While they may be `locked` for the GPU, only `unmap` ends them: the driver would go on taking
    their addresses for them.
    """

    cdef readonly uintptr_t address
    cdef public bint locked
    cdef size_t size

    def __cinit__(self, int descriptor, size_t size, bint writable):
        cdef int protection = PROT_READ | PROT_WRITE if writable else PROT_READ
        cdef void* start = mmap(NULL, size, protection, MAP_SHARED, descriptor, 0)
        self.address, self.size = 0 if start == MAP_FAILED else <uintptr_t>start, size

    def __dealloc__(self):
        if not self.locked:
            self.unmap()

    cpdef void unmap(self) noexcept:
        cdef void* start = <void*>self.address
        self.address = 0
        if start != NULL:
            with nogil:
                munmap(start, self.size)
