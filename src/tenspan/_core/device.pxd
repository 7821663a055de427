from libc.stdint cimport uintptr_t

# DLPack's device codes.
cdef enum Kind:
    CPU = 1
    CUDA = 2
    PINNED = 3
    MANAGED = 13

# An allocation that the driver knows; `size` is 0 where it does not.
cdef struct Allocation:
    uintptr_t start
    size_t size


cdef class Device:
    cdef readonly str kind
    cdef readonly int index
    cdef int code
    cdef object default_pool


cdef Device HOST

cpdef Device as_device(object spec)
cpdef bint host_may_touch_managed() except -1
cdef Device from_code(int code, int index)
cdef Device locate(void* address, Allocation* allocation)
cdef Device locate_host(char* start, char* stop)
