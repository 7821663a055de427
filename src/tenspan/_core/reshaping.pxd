from tenspan._core.geometry cimport Geometry


cdef bint reshape(Geometry* old, object shape, Geometry* new) except -1
cdef bint permute(Geometry* old, object axes, Geometry* new) except -1
cdef bint broadcast(Geometry* old, object shape, Geometry* new) except -1
cdef int squeeze(Geometry* g, object dim) except -1
cdef int unsqueeze(Geometry* g, object dim) except -1
cdef int reinterpret(Geometry* g, int bits) except -1
