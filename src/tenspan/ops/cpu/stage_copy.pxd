from tenspan._core.handle cimport Handle


cpdef fill(Handle stage, Handle src, bint saturate, bint uncached)
cpdef drain(Handle dst, Handle stage, bint saturate)
