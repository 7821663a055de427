"""Addresses out of ints, and out of ctypes and cffi pointers and functions."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index

import sys

cdef dict modules = sys.modules
cdef object ffi = None


cdef object cffi_address(object pointer):
    global ffi
    if ffi is None:
        ffi = modules["_cffi_backend"].FFI()
    return int(ffi.cast("uintptr_t", pointer))


cdef bint is_cffi(object candidate, str class_name) except -1:
    backend = modules.get("_cffi_backend")
    return backend is not None and isinstance(candidate, getattr(backend, class_name))


cdef object foreign_address(object pointer):
    if is_cffi(pointer, "_CDataBase"):
        return cffi_address(pointer)
    # An array of one integer has __index__ too, but is data and not an address.
    if hasattr(pointer, "__index__") and not isinstance(pointer, bool):
        if not getattr(pointer, "ndim", 0):
            return PyNumber_Index(pointer)
    ctypes = modules.get("ctypes")
    if ctypes is not None and isinstance(pointer, (
        ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer, ctypes.Array,
        type(ctypes.byref(ctypes.c_int())),
    )):
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0
    raise TypeError(
        f"ptr must be an int, or a ctypes or cffi pointer, not {type(pointer).__name__}; "
        "tenspan.asarray takes arrays and buffers"
    )


cdef uintptr_t as_address(object pointer) except? 1:
    if type(pointer) is not int:  # None is how ctypes returns a null void*
        return 0 if pointer is None else as_address(int(foreign_address(pointer)))
    cdef int overflow
    cdef long long address = PyLong_AsLongLongAndOverflow(pointer, &overflow)
    return address if address >= 0 else high_address(pointer)


cdef uintptr_t high_address(object pointer) except? 1:
    try:
        return pointer
    except OverflowError:
        raise ValueError(
            f"ptr {pointer} is not an address; if ctypes returned it, "
            "set that function's restype to ctypes.c_void_p"
        ) from None


cdef uintptr_t function_address(object function) except? 1:
    """The address of a ctypes or cffi function; 0 for any other callable."""
    cdef Py_buffer stored
    cdef uintptr_t address
    ctypes = modules.get("_ctypes")
    if ctypes is not None and isinstance(function, ctypes.CFuncPtr):
        PyObject_GetBuffer(function, &stored, PyBUF_SIMPLE)
        address = (<uintptr_t*>stored.buf)[0]
        PyBuffer_Release(&stored)
    elif is_cffi(function, "_CDataBase"):
        address = cffi_address(function)
        if ffi.typeof(function).kind != "function":
            raise TypeError(f"deleter must be a function, not {function!r}")
    elif is_cffi(getattr(function, "__self__", None), "Lib"):  # cffi's API mode
        address = cffi_address(function)
    else:
        return 0
    if address == 0:
        raise ValueError("deleter is a null function pointer; pass None for no deleter")
    return address


cdef bint needs_gil(object function) except -1:
    """Whether a C function came from `ctypes.PyDLL`, and so may call Python's API."""
    ctypes = modules.get("_ctypes")
    if ctypes is None or not isinstance(function, ctypes.CFuncPtr):
        return False
    return (function._flags_ & ctypes.FUNCFLAG_PYTHONAPI) != 0
