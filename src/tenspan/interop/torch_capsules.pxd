from tenspan._core.dlpack_abi cimport DLTensor
from tenspan._core.handle cimport Handle


cdef object describe_by_capsule(object torch, object x, DLTensor* tensor)
cdef object share_by_capsule(object torch, Handle t)
