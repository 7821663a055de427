from libc.stdint cimport uintptr_t


cdef uintptr_t as_address(object pointer) except? 1
cdef uintptr_t function_address(object function) except? 1
cdef bint needs_gil(object function) except -1
