"""Keeping dropped tensors for reuse: Python's own way would be a third of a view's cost.

A spare handle has one reference and no storage, and the cycle collector does not know of it.
"""

from cpython.object cimport PyObject, PyTypeObject

from tenspan._core cimport handle
from tenspan._core.handle cimport Handle, spare_handles
from tenspan._core.objects cimport (
    add_spare, free_as, has_room, has_weak_references, revive, take_spare, type_of, untrack,
)
from tenspan._core.storage cimport Storage, spare_if_last


cdef extern from "objects.h":
    PyObject* moved(Handle variable)
    PyObject* moved_storage "moved"(Storage variable)

cdef extern from *:
    """
    #define take_storage(handle) replaced_by_none((handle)->storage)
    #define take_origin(handle) replaced_by_none((handle)->origin)
    """
    Handle owned_handle "(void *)"(PyObject* reference)
    Storage take_storage(Handle t)
    object take_origin(Handle t)


def use_tensor_class(cls):
    """Makes every new handle an instance of the public class."""
    if cls.__bases__ != (Handle,) or cls.__slots__:
        raise TypeError(f"{cls} must be a subclass of Handle with empty __slots__")
    handle.tensor_class = cls
    (<PyTypeObject*>cls).tp_dealloc = recycle
    for _ in range(spare_handles.count):  # after a reload, they are of the old class
        take_spare(&spare_handles)


cdef void recycle(PyObject* dead) noexcept:
    if (
        type_of(dead) != <PyTypeObject*>handle.tensor_class
        or not has_room(&spare_handles)
        or has_weak_references(dead)
        or (<Handle>dead).never_reused
    ):
        free_as(<PyTypeObject*>Handle, dead)
        return
    untrack(dead)
    revive(dead)
    cdef Handle t = owned_handle(dead)
    cdef Storage storage = take_storage(t)
    _origin = take_origin(t)
    t.label = 0
    add_spare(&spare_handles, moved(t))
    # Releasing the storage and the origin can run any code, so it comes last.
    if spare_if_last(storage):
        moved_storage(storage)
