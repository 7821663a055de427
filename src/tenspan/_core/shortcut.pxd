from cpython.object cimport PyObject
from libc.string cimport memcpy

from tenspan._core.objects cimport Vectorcall, tuple_item, tuple_length

cdef enum:
    MAX_PARAMETERS = 12
    MAX_POSITIONAL = 3

cdef struct Signature:
    Vectorcall general
    int count
    int positional
    int required
    PyObject* names[MAX_PARAMETERS]
    PyObject* defaults[MAX_PARAMETERS]


cdef extern from "Python.h":
    Py_ssize_t PyVectorcall_NARGS(size_t)


cdef int add_shortcut(object function, Vectorcall shortcut, Signature* signature) except -1


cdef inline bint has_no_options(Signature* signature, size_t count, PyObject* names) noexcept:
    return names == NULL and PyVectorcall_NARGS(count) == signature.required


cdef inline bint bind(
    Signature* signature, PyObject** given, size_t count, PyObject* names, PyObject** values
) noexcept:
    """Fills `values` with borrowed references. False leaves the call to `signature.general`."""
    cdef Py_ssize_t place, named, positional = PyVectorcall_NARGS(count)
    if not signature.required <= positional <= signature.positional:
        return False
    memcpy(values, signature.defaults, sizeof(signature.defaults))
    for place in range(MAX_POSITIONAL):
        if place < positional:
            values[place] = given[place]
    for named in range(0 if names == NULL else tuple_length(names)):
        for place in range(positional, signature.count):
            if signature.names[place] == tuple_item(names, named):
                values[place] = given[positional + named]
                break
        else:
            return False
    return True
