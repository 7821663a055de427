from cpython.object cimport PyObject, PyTypeObject

ctypedef object (*Vectorcall)(PyObject* function, PyObject** given, size_t count, PyObject* names)


cdef extern from "objects.h":
    bint read_small_int(PyObject* number, Py_ssize_t* value)
    void* vectorcall_slot(PyObject* function)
    object call_method(object method, object instance)
    bint has_weak_references(PyObject* candidate)
    void free_as(PyTypeObject* base, PyObject* dead)
    void revive(PyObject* dead)

    ctypedef struct Spares:
        int count

    bint has_room(Spares* spares)
    void add_spare(Spares* spares, PyObject* owned)
    object take_spare(Spares* spares)


# On borrowed references, which cost no counting.
cdef extern from "Python.h":
    bint is_tuple "PyTuple_CheckExact"(PyObject*)
    Py_ssize_t tuple_length "PyTuple_GET_SIZE"(PyObject*)
    PyObject* tuple_item "PyTuple_GET_ITEM"(PyObject*, Py_ssize_t)
    PyTypeObject* type_of "Py_TYPE"(PyObject*)
    Py_ssize_t reference_count "Py_REFCNT"(PyObject*)

    void track "PyObject_GC_Track"(void* container)
    void untrack "PyObject_GC_UnTrack"(void* container)
    bint is_tracked "PyObject_GC_IsTracked"(object container)
    bint is_finalised "PyObject_GC_IsFinalized"(object container)
