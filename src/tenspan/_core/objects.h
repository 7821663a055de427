/* What the hot path needs of CPython's objects, and Cython has no words for. */
#pragma once

#include <Python.h>

/* Reads an int of one digit, as nearly all lengths and indices are. False for anything else. */
static inline int read_small_int(PyObject *number, Py_ssize_t *value) {
    if (!PyLong_CheckExact(number)) return 0;
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Long_IsCompact((PyLongObject *)number)) return 0;
    *value = PyUnstable_Long_CompactValue((PyLongObject *)number);
#else
    if (Py_SIZE(number) < -1 || Py_SIZE(number) > 1) return 0;
    *value = Py_SIZE(number) * (Py_ssize_t)((PyLongObject *)number)->ob_digit[0];
#endif
    return 1;
}

static inline vectorcallfunc *vectorcall_slot(PyObject *function) {
    return (vectorcallfunc *)((char *)function + Py_TYPE(function)->tp_vectorcall_offset);
}

/* method(self), straight into its C function where it has one that takes nothing more. */
static inline PyObject *call_method(PyObject *method, PyObject *self) {
    if (Py_IS_TYPE(method, &PyMethodDescr_Type)) {
        PyMethodDef *function = ((PyMethodDescrObject *)method)->d_method;
        PyTypeObject *type = Py_TYPE(self), *owner = PyDescr_TYPE(method);
        if (function->ml_flags == METH_NOARGS && (type == owner || type->tp_base == owner))
            return function->ml_meth(self, NULL);
    }
    return PyObject_CallOneArg(method, self);
}

static inline int has_weak_references(PyObject *object) {
    return *(PyObject **)((char *)object + Py_TYPE(object)->tp_weaklistoffset) != NULL;
}

/* Frees an instance of a Python class that adds no fields to the compiled class `base`. */
static inline void free_as(PyTypeObject *base, PyObject *dead) {
    PyTypeObject *type = Py_TYPE(dead);
    base->tp_dealloc(dead);
    if (!PyType_HasFeature(base, Py_TPFLAGS_HEAPTYPE)) Py_DECREF(type);
}

/* Gives a dead instance of a Python class one reference again. It still holds its class, which
 * someone else must hold too. */
static inline void revive(PyObject *dead) {
    Py_DECREF(Py_TYPE(dead));
    PyObject_Init(dead, Py_TYPE(dead));
}

/* Cython hands a reference on by counting a new one and dropping the old. From Python 3.12 on, the
 * CPU stalls between the two, so hot paths move it. `moved` leaves a local variable unbound. */
#define moved(variable) ({ void *value = (variable); (variable) = NULL; value; })
#define replaced_by_none(field) \
    ({ void *value = (field); (field) = (void *)Py_NewRef(Py_None); value; })

/* Objects kept for reuse, each with one reference. A sanitized build keeps none. */
#define MAX_SPARES 64
typedef struct {
    int count;
    PyObject *objects[MAX_SPARES];
} Spares;

#define has_room(spares) (CYTHON_USE_FREELISTS && (spares)->count < MAX_SPARES)
#define add_spare(spares, object) ((spares)->objects[(spares)->count++] = (object))
#define take_spare(spares) ((spares)->objects[--(spares)->count])
