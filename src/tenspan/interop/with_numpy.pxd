from tenspan._core.handle cimport Handle


cdef Handle from_ndarray(object array, bint may_copy)
