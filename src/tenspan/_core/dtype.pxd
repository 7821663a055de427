from libc.stdint cimport uint8_t


cdef class DType:
    cdef readonly str name
    cdef readonly int bits
    cdef readonly int onnx
    cdef readonly str _category
    cdef readonly bint _in_numpy
    cdef uint8_t dlpack_code
    cdef bytes buffer_format
    cdef object numpy_dtype

    cdef object as_numpy(self)


cpdef DType as_dtype(object spec)
cdef DType from_dlpack_code(int code, int bits)
cpdef DType from_numpy_dtype(object dtype)
