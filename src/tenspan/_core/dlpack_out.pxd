from tenspan._core.dlpack_abi cimport DLTensor, Versioned
from tenspan._core.handle cimport Handle


cdef int describe(Handle t, DLTensor* tensor) except -1
cdef Versioned* export_versioned(Handle t) except NULL
