from tenspan._core.device cimport Device
from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle


cdef Handle allocate_like(Handle model, Device device, DType element, object stream)
