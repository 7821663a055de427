from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle


cdef Handle free_slot(Handle like, DType dtype)
