from libc.stdint cimport uintptr_t


cdef class Source:
    cdef public size_t alignment
    cdef public size_t page
    cdef public size_t zeroed_from
    cdef public bint release_waits
    cdef public bint caches

    cpdef uintptr_t obtain(self, size_t size) except? 0
    cpdef int release(self, uintptr_t address, size_t size) except -1


cdef uintptr_t new_pages(size_t size, int protection) noexcept nogil
cdef uintptr_t zeroed_pages(size_t size) noexcept nogil
