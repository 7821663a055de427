from libc.stdint cimport uintptr_t

from tenspan.memory.segments cimport Space


cdef class Arena:
    cdef Space* space

    cdef uintptr_t add(self, size_t size, size_t span) noexcept
    cdef bint grow(self, uintptr_t address, size_t size) noexcept
    cdef void remove(self, uintptr_t address) noexcept
    cdef void freeze(self) noexcept
    cdef void thaw(self) noexcept
    cdef list runs(self)
    cdef bint make_backups(self) noexcept
    cdef void drop_backups(self) noexcept
    cdef bint map_all(self, void* stream) except -1
    cdef void unmap_all(self) noexcept
    cdef int synchronize(self) except -1
    cdef void set_asleep(self, bint is_asleep) noexcept
