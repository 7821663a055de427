from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle
from tenspan._core.pool cimport BlockPool


cdef Handle free_slot(Handle like, DType dtype, BlockPool pool)
