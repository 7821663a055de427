from libc.stdint cimport int64_t

from tenspan._core.device cimport Device
from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle
from tenspan._core.pool cimport BlockPool


cdef Handle allocate_like(Handle model, Device device, DType element, object stream)
cdef Handle allocate_roomy(Handle model, BlockPool pool, DType element, int64_t room)
