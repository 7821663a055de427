/* Reference counting for Python 3.12 and 3.13, included ahead of Cython's C.
 *
 * Their Py_INCREF stores half of the count, and Py_DECREF loads all of it. The CPU cannot forward
 * the one to the other, and those stalls were a quarter of a view's cost. This is the increment
 * that their 32-bit builds use, at the full width.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if !defined(Py_GIL_DISABLED) && !defined(Py_REF_DEBUG)
static inline PyObject *count_reference(PyObject *object) {
    if (!_Py_IsImmortal(object)) object->ob_refcnt++;
    return object;
}

static inline void count_reference_if_any(PyObject *object) {
    if (object) count_reference(object);
}

#undef Py_INCREF
#undef Py_XINCREF
#undef Py_NewRef
#define Py_INCREF(object) ((void)count_reference((PyObject *)(object)))
#define Py_XINCREF(object) count_reference_if_any((PyObject *)(object))
#define Py_NewRef(object) count_reference((PyObject *)(object))
#endif
