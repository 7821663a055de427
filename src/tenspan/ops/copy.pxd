from tenspan._core.handle cimport Handle


cpdef require_writable(Handle t)
cpdef copy_into(Handle dst, Handle src, bint saturate=*, stream=*)
cpdef Handle converted(Handle src, device=*, dtype=*, bint saturate=*, stream=*)
cdef bint is_unchanged_by(Handle t, device, dtype) except -1
