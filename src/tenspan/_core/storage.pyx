"""The memory behind tensors: who owns it, and what keeps it alive."""

cimport cython
from cpython.exc cimport PyErr_Occurred
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.weakref cimport PyWeakref_NewRef

from tenspan._core.device cimport HOST
from tenspan._core.driver cimport Scope, enter_gpu, leave_gpu
from tenspan._core.objects cimport (
    Spares, add_spare, has_room, has_weak_references, is_finalised, reference_count,
)
from tenspan._core.retire cimport Retired, retire

from tenspan._core.driver import device_count


cdef extern from *:
    Storage take_spare_storage "take_spare"(Spares* spares)
    Storage moved_storage "moved"(Storage variable)

ctypedef void (*FreeFunction)(void*) noexcept nogil

cdef object find_lock = None
cdef Spares spares
cdef int (*check_import)(Storage) except -1


# Hidden from the cycle collector, which would otherwise clear what the memory depends on.
@cython.no_gc
@cython.freelist(16)
cdef class Storage:
    """Lives as long as any handle or export holds it."""

    def __dealloc__(self):
        if self.usage is None:
            self.end()
            return
        try:
            self.end()
        except MemoryError:  # with no memory to wait for the GPU, a leak is the safe way out
            Py_INCREF(self.resource)
            Py_INCREF(self.owner)
            Py_INCREF(self.page_lock)
            raise

    cpdef int validate(self) except -1:
        """Raises if the memory's source is known to have moved it, or to be asleep."""
        if check_import != NULL and self.start != NULL:
            check_import(self)
        return 0 if self.check_unmoved == NULL else self.check_unmoved(self)

    cdef Usage used(self):
        if self.usage is None:
            self.usage = Usage.__new__(Usage)
        return self.usage

    cdef bint is_exported(self) noexcept:
        """A view from `pin` is one export of its original, whose others are this memory's too."""
        if self.exports:
            return True
        return type(self.owner) is Export and (<Export>self.owner).storage.exports > 1

    cdef bint others_can_reach(self) noexcept:
        """Whether something other than tenspan can read or write the memory."""
        if type(self.owner) is Export and not (<Export>self.owner).storage.is_private:
            return True
        return not self.is_private or self.is_exported()

    cdef int end(self) except -1:
        cdef Resource resource
        if self.page_lock is None and self.owner is None:
            if self.resource is None:
                return 0
            if self.usage is None and self.resource.trivial:
                resource, self.resource = self.resource, None
                return resource.release()
        elif self.page_lock is None and self.resource is None and self.usage is None:
            # Dropping these starts no chain.
            if reference_count(<PyObject*>self.owner) > 1 or type(self.owner) is bytes:
                self.owner = None
                return 0
        if self.usage is not None and self.usage.exported_to and not self.is_exported():
            self.usage.end_exports_quietly()
        cdef Retired retired = Retired.__new__(Retired)
        retired.resource, retired.owner, retired.usage = self.resource, self.owner, self.usage
        retired.device = self.device
        retired.is_import = self.page_lock is None and (
            self.frameworks != 0 if self.resource is None else self.resource.is_import
        )
        if self.page_lock is not None:
            retired.owner = (self.owner, self.page_lock)
        self.resource = self.owner = self.page_lock = None
        return retire(retired)


cdef Storage new_storage(Device device, Resource resource, object owner):
    cdef Storage storage
    if spares.count:
        storage = take_spare_storage(&spares)
    else:
        storage = Storage.__new__(Storage)
    if storage.device is not device:
        storage.device = device
    if resource is not None:
        storage.resource = resource
    if owner is not None:
        storage.owner = owner
    return moved_storage(storage)


cdef bint spare_if_last(Storage storage) noexcept:
    """Ends a storage that only the caller holds. True says that it took the caller's reference."""
    if (
        reference_count(<PyObject*>storage) == 1
        and type(storage) is Storage
        and not has_weak_references(<PyObject*>storage)
        and PyErr_Occurred() == NULL
    ):
        storage.end()
        storage.usage, storage.check_unmoved, storage.start = None, NULL, NULL
        storage.frameworks, storage.is_private = 0, False
        if has_room(&spares):
            add_spare(&spares, <PyObject*>storage)
            return True
    return False


cdef void check_imports_by(int (*check)(Storage) except -1) noexcept:
    global check_import
    check_import = check


def use_lock_finder(find):
    """`find(address)` gives an object that keeps `pin`'s lock on that address, or None."""
    global find_lock
    find_lock = find


cdef int find_page_lock(Storage storage, char* data) except -1:
    if find_lock is not None:
        storage.page_lock = find_lock(<uintptr_t>data)
    return 0


@cython.no_gc
@cython.final
@cython.internal
cdef class Deletion(Resource):
    """The one call of a user's deleter."""

    cdef Device device
    cdef object deleter
    cdef uintptr_t address
    cdef uintptr_t function
    cdef bint function_needs_gil

    cpdef int release(self) except -1:
        global spare_deletion
        try:
            return self.call_in_context()
        finally:
            self.deleter = None
            spare_deletion = self

    cdef int call_in_context(self) except -1:
        cdef Scope scope
        if self.device is HOST or device_count() == 0:
            return self.call()
        # The deleter may free GPU memory: from any thread, and during anyone's graph capture.
        enter_gpu(self.device.index, &scope)
        try:
            return self.call()
        finally:
            leave_gpu(&scope)

    cdef int call(self) except -1:
        if self.function == 0:
            self.deleter(self.address)
        elif self.function_needs_gil:
            (<FreeFunction>self.function)(<void*>self.address)
        else:
            with nogil:
                (<FreeFunction>self.function)(<void*>self.address)
        return 0


# So that a deleter is still called when memory has run out, which is when it matters most.
cdef Deletion spare_deletion = Deletion.__new__(Deletion)


@cython.no_gc_clear
@cython.final
cdef class Borrowed(Storage):
    """Memory with a lender or a deleter, either of which may refer back to the tensor.

    The collector sees those two. When it finds the storage unreachable, they are hidden from it, to
    keep them intact, and the unreachable handles are released, to break any cycle. What another
    finaliser has made meanwhile, be it a view, an export or a call in a thread, keeps the memory.
    """

    def __del__(self):
        global spare_deletion
        cdef Deletion deletion
        self.owner, self.lender = self.lender, None
        if self.deleter is not None:
            deletion, spare_deletion = spare_deletion, None
            if deletion is None:
                deletion = Deletion.__new__(Deletion)
            deletion.device, deletion.deleter = self.device, self.deleter
            deletion.address, deletion.function = self.address, self.function
            deletion.function_needs_gil = self.function_needs_gil
            self.resource = deletion
            self.deleter = None
        while self.unreachable_handles:
            handle = self.unreachable_handles.pop()()
            if handle is not None:
                handle.release()

    cdef int release_if_unreachable(self, object handle) except -1:
        """Releases an unreachable handle if the storage is unreachable too, whichever is first."""
        if is_finalised(self):
            handle.release()
            return 0
        if self.unreachable_handles is None:
            self.unreachable_handles = []
        while self.unreachable_handles and (
            self.unreachable_handles[len(self.unreachable_handles) - 1]() is None
        ):
            self.unreachable_handles.pop()  # left by an earlier collection
        self.unreachable_handles.append(PyWeakref_NewRef(handle, None))
        return 0


cdef Storage new_borrowed(Device device, object lender):
    cdef Borrowed storage = Borrowed.__new__(Borrowed)
    storage.device, storage.lender = device, lender
    return storage


@cython.no_gc
@cython.freelist(8)
cdef class Export:
    """Holds a storage for a consumer."""

    def __cinit__(self, Storage storage not None):
        self.storage = storage
        storage.exports += 1

    def __dealloc__(self):
        if self.storage is not None:
            self.storage.exports -= 1


cdef Export new_export(Storage storage):
    return Export.__new__(Export, storage)
