from libc.stdint cimport int64_t


cdef class Descriptor:
    cdef readonly int descriptor
    cdef readonly int64_t size
    cdef int64_t seconds, nanoseconds  # of the last change
    cdef bytes ahead  # replaced and never changed, so that threads can share it
    cdef int64_t ahead_start, last_stop

    cpdef read_into(self, int64_t offset, target, bint uncached=*)
    cpdef require_unchanged(self)
    cdef int read_to(self, int64_t offset, char* address, int64_t nbytes, bint uncached) except -1
    cdef bint copy_from_ahead(self, int64_t offset, char* address, int64_t nbytes) except -1
