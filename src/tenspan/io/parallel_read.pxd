from libc.stdint cimport int64_t, uintptr_t


cdef bint read_fully(
    int descriptor, int64_t offset, uintptr_t start, int64_t nbytes, bint uncached=*
) except -1
