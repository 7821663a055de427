from libc.stdint cimport int64_t

from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle


cpdef Handle lone_stage(Handle like, DType dtype, stream)
cpdef bint ends_soon(int64_t bytes_left) except -1
