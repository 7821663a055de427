from tenspan._core.device cimport Device
from tenspan._core.dtype cimport DType
from tenspan._core.geometry cimport Geometry
from tenspan._core.handle cimport Handle


cdef int read_contiguous(Handle model, DType element, Geometry* g) except -1
cdef Handle allocate_like(Handle model, Device device, DType element, object stream)
