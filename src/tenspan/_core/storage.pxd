from libc.stdint cimport uintptr_t

from tenspan._core.device cimport PINNED, Device
from tenspan._core.frameworks cimport Frameworks
from tenspan._core.retire cimport Resource
from tenspan._core.usage cimport Usage


cdef class Storage:
    cdef readonly Device device
    cdef readonly Resource resource
    cdef readonly object owner
    cdef object page_lock
    cdef Usage usage
    cdef Py_ssize_t exports
    cdef Frameworks frameworks  # the memory's source, and those whose graphs captured work on it
    cdef bint is_private  # tenspan allocated the memory, and only exports lead others to it
    # An import's bytes, and a check that raises if the memory has moved or its pool is asleep.
    cdef char* start
    cdef char* stop
    cdef int (*check_unmoved)(Storage) except -1
    cdef object __weakref__

    cpdef int validate(self) except -1
    cdef Usage used(self)
    cdef bint is_exported(self) noexcept
    cdef bint others_can_reach(self) noexcept
    cdef int end(self) except -1


cdef class Borrowed(Storage):
    cdef object lender
    cdef object deleter
    cdef uintptr_t address
    cdef uintptr_t function
    cdef bint function_needs_gil
    cdef list unreachable_handles  # weak references to those that the collector found first

    cdef int release_if_unreachable(self, object handle) except -1


cdef class Export:
    cdef Storage storage


cdef Storage new_storage(Device device, Resource resource, object owner)
cdef Storage new_borrowed(Device device, object lender)
cdef bint spare_if_last(Storage storage) noexcept
cdef int find_page_lock(Storage storage, char* data) except -1
cdef Export new_export(Storage storage)
cdef void check_imports_by(int (*check)(Storage) except -1) noexcept


cdef inline int hold_page_lock(Storage storage, char* data) except -1:
    """An import that is found to be pinned must stay so, or the GPU would fault on it."""
    return find_page_lock(storage, data) if storage.device.code == PINNED else 0


cdef inline Frameworks frameworks_of(Storage storage) noexcept:
    """The frameworks that can queue work on this memory now."""
    if storage.usage is not None and storage.is_exported():
        return storage.frameworks | storage.usage.exported_to
    return storage.frameworks
