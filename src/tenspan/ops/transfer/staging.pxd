from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle


cpdef Handle lone_stage(Handle like, DType dtype, stream)
