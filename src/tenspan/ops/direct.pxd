from tenspan._core.handle cimport Handle
from tenspan._core.stream cimport StreamRef


cpdef copy_on_cpu(Handle dst, Handle src, bint saturate=*)
cpdef bint is_whole_bytes(Handle t) noexcept
cpdef copy_on_gpu(Handle dst, Handle src, bint saturate, StreamRef stream)
