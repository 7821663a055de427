from libc.stdint cimport int64_t

from tenspan._core.handle cimport Handle

cdef enum:
    WIDEST_ELEMENT = 16  # bytes


cpdef convert(Handle dst, Handle src, bint saturate=*, bint uncached=*)
cdef fill(Handle dst, Handle value)
cpdef power(Handle dst, Handle src, exponent)
cdef void copy_uncached(char* dst, const char* src, int64_t nbytes) noexcept nogil
