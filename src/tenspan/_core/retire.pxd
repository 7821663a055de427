from tenspan._core.usage cimport Usage


cdef class Resource:
    cdef bint trivial
    cpdef int release(self) except -1


cdef class Retired:
    cdef object device
    cdef Resource resource
    cdef object owner
    cdef Usage usage


cdef list waiting

cdef int retire(Retired retired) except -1
cdef int collect_some() except -1
cpdef int collect(object wait_on=*) except -1
