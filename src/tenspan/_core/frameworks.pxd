from libc.stdint cimport uint64_t

from tenspan._core.dlpack_abi cimport ExchangeTable
from tenspan._core.stream cimport StreamRef

# A set of frameworks, with one bit for each.
ctypedef uint64_t Frameworks

cpdef enum:
    TORCH = 1
    CUPY = 2

cdef Frameworks framework_of_table(ExchangeTable* table) noexcept
cpdef StreamRef current_stream(Frameworks framework, int gpu)
cdef list current_streams(Frameworks frameworks, int gpu)
cpdef Frameworks frameworks_on(StreamRef stream) except? 0
