from tenspan._core.frameworks cimport Frameworks
from tenspan._core.stream cimport StreamRef


cpdef StreamRef as_stream(object spec, int gpu=*, Frameworks frameworks=*)
cdef bint any_capture_seen(object spec) except -1
