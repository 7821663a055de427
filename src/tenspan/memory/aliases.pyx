"""Second ways to reach memory: mapped from a descriptor, or as another kind of device."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uintptr_t
from posix.mman cimport PROT_READ, PROT_WRITE, mprotect

from tenspan._core.device cimport Device
from tenspan._core.dtype cimport DType
from tenspan._core.geometry cimport Geometry, read_ints, read_shape
from tenspan._core.handle cimport Handle, new_handle
from tenspan._core.retire cimport Resource
from tenspan._core.storage cimport Export, Storage, new_export, new_storage


def allow_writes(uintptr_t address, size_t size):
    """For a whole `SharedPages`."""
    if mprotect(<void*>address, size, PROT_READ | PROT_WRITE):
        PyErr_SetFromErrno(OSError)


def storage_over(Resource resource, Device device not None):
    """A storage that releases `resource` when it ends."""
    return new_storage(device, resource, None)


def view_in(
    Storage storage not None, uintptr_t address, shape, strides, DType element not None,
    bint readonly,
):
    """An unchecked tensor in `storage`."""
    cdef Geometry g
    read_shape(shape, element.bits, &g)
    read_ints(strides, g.strides, "strides")
    g.data = <char*>address
    return new_handle(storage, element, &g, readonly)


cdef int check_original(Storage storage) except -1:
    return (<Export>storage.owner).storage.validate()


def relabel(Handle t not None, Device device not None, Resource resource):
    """A view of `t` as memory of `device`, which lasts until `resource` is released.

    The two keep one record of stream use, so work through either is ordered with the other's.
    """
    cdef Geometry g
    cdef Storage storage = new_storage(device, resource, None), original = t.read(&g)
    storage.usage, storage.frameworks = original.used(), original.frameworks
    storage.is_private = original.is_private
    # As an export, so that a use of the original never forgets the view's consumers.
    storage.owner, storage.check_unmoved = new_export(original), check_original
    cdef Handle view = new_handle(storage, t.element, &g, t.c_readonly)
    view.label = t.label
    return view
