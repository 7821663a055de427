from tenspan._core.geometry cimport Geometry


cdef bint apply_key(Geometry* old, object key, Geometry* new) except -1
cdef bint apply_offsets(Geometry* old, object offsets, object size, Geometry* new) except -1
