from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle


cdef Handle new_scalar(DType element)
cdef assign(Handle dst, Handle value, stream)
