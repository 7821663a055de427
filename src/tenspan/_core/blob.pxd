from tenspan._core.device cimport Device
from tenspan._core.dtype cimport DType
from tenspan._core.geometry cimport Geometry
from tenspan._core.handle cimport Handle


cdef Handle borrow(Device device, DType element, Geometry* g, bint readonly, object lender)
