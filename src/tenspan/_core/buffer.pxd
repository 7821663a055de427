from tenspan._core.dtype cimport DType
from tenspan._core.geometry cimport Geometry
from tenspan._core.storage cimport Storage


cdef char* visible_address(Geometry* g) noexcept
cdef int export_buffer(
    Storage storage, DType element, Geometry* g, bint readonly, Py_buffer* view, int flags
) except -1
