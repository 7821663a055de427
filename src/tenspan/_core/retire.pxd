from tenspan._core.usage cimport Usage


cdef class Resource:
    cdef bint trivial
    cdef bint is_import
    cpdef int release(self) except -1


cdef class Retired:
    cdef object device
    cdef Resource resource
    cdef object owner
    cdef Usage usage
    cdef bint is_import  # releasing it only hands memory back to another library


cdef list waiting

cdef int retire(Retired retired) except -1
cdef int collect_some(bint imports_only) except -1
cpdef int collect(object wait_on=*) except -1
