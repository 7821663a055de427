from tenspan._core.handle cimport Handle


cdef object tensor_type  # None until torch has been seen

cpdef bint is_torch_tensor(object candidate) except -1
cpdef Handle from_torch(object x, bint may_copy=*)
