"""Handing memory out as DLPack structures and capsules. Callers order the streams."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from tenspan._core.device cimport HOST
from tenspan._core.dlpack_abi cimport (
    FLAG_COPIED, FLAG_READ_ONLY, MAJOR_VERSION, MINOR_VERSION, Legacy,
)
from tenspan._core.geometry cimport is_row_major
from tenspan._core.storage cimport Storage


cdef extern from "Python.h":
    int Py_IsInitialized() nogil
    PyObject* new_capsule "PyCapsule_New"(
        void* pointer, const char* name, void (*destroy)(PyObject*) noexcept
    )
    bint capsule_is "PyCapsule_IsValid"(PyObject* capsule, const char* name)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject* capsule, const char* name)


cpdef int require_aligned(Handle t) except -1:
    cdef size_t width = max(t.element.bits >> 3, 1)
    if t.storage.device is not HOST and t.count and <size_t>t.data % width:
        raise BufferError(
            f"{t.element} at {<size_t>t.data:#x} lacks the {width}-byte alignment without which "
            "other libraries fault on the GPU; pass copy=True, or call copy()"
        )
    return 0


cdef int describe(Handle t, DLTensor* tensor) except -1:
    """Fills in all but the shape and the strides."""
    for axis in range(t.rank if t.count else 0):
        if t.c_strides[axis] < 0 and t.c_shape[axis] > 1:  # torch would abort the process
            raise BufferError(
                f"DLPack consumers cannot take the negative strides {t.strides}; "
                "pass copy=True, or call contiguous()"
            )
    require_aligned(t)
    tensor.data = t.data if t.count else NULL
    tensor.device_type, tensor.device_id = t.storage.device.code, t.storage.device.index
    tensor.ndim, tensor.byte_offset = t.rank, 0
    tensor.code, tensor.bits, tensor.lanes = t.element.dlpack_code, t.element.bits, 1
    return 0


cdef void* export_with_header(Handle t, size_t header, DLTensor* tensor) except NULL:
    """Memory for a managed structure, followed by its own copy of the shape and strides."""
    describe(t, tensor)
    cdef char* memory = <char*>malloc(header + 2 * t.rank * sizeof(int64_t))
    if memory == NULL:
        raise MemoryError
    tensor.shape = <int64_t*>(memory + header)
    tensor.strides = tensor.shape + t.rank
    # Strides that lead nowhere may be anything, and consumers trip over unusual ones.
    cdef bint contiguous = is_row_major(t.c_shape, t.c_strides, t.rank)
    cdef int64_t stride = 1
    cdef int axis
    for axis in range(t.rank - 1, -1, -1):
        tensor.shape[axis] = t.c_shape[axis]
        if not contiguous and t.c_shape[axis] > 1:
            stride = t.c_strides[axis]
        tensor.strides[axis] = stride
        stride *= max(t.c_shape[axis], 1)
    t.storage.exports += 1
    Py_INCREF(t.storage)
    return memory


cdef void drop_export(void* memory, void* storage) noexcept nogil:
    # Consumers call this without the GIL, and even after shutdown has begun: leak then.
    free(memory)
    if Py_IsInitialized():
        with gil:
            (<Storage>storage).exports -= 1
            Py_DECREF(<object>storage)


cdef void delete_versioned(Versioned* managed) noexcept nogil:
    drop_export(managed, managed.manager)


cdef void delete_legacy(Legacy* managed) noexcept nogil:
    drop_export(managed, managed.manager)


cdef Versioned* export_versioned(Handle t) except NULL:
    cdef DLTensor tensor
    cdef Versioned* managed = <Versioned*>export_with_header(t, sizeof(Versioned), &tensor)
    managed.major, managed.minor = MAJOR_VERSION, MINOR_VERSION
    managed.manager, managed.deleter = <void*>t.storage, delete_versioned
    managed.flags, managed.tensor = FLAG_READ_ONLY if t.c_readonly else 0, tensor
    return managed


cdef void destroy_unused(PyObject* capsule) noexcept:
    if capsule_is(capsule, b"dltensor_versioned"):
        delete_versioned(<Versioned*>capsule_pointer(capsule, b"dltensor_versioned"))
    elif capsule_is(capsule, b"dltensor"):
        delete_legacy(<Legacy*>capsule_pointer(capsule, b"dltensor"))


cdef inline object encapsulate(void* managed, void* storage, const char* name):
    cdef PyObject* made = new_capsule(managed, name, destroy_unused)
    if made == NULL:
        drop_export(managed, storage)
        raise MemoryError
    capsule = <object>made
    Py_DECREF(capsule)
    return capsule


cdef object capsule_of(Versioned* managed):
    return encapsulate(managed, managed.manager, b"dltensor_versioned")


def to_capsule(Handle t not None, bint versioned, tuple device not None, bint copied=False):
    """A capsule that names `device`. A legacy one cannot say that it is read-only."""
    cdef DLTensor tensor
    cdef Legacy* legacy
    cdef Versioned* managed
    cdef int device_type, device_id
    device_type, device_id = device
    if versioned:
        managed = export_versioned(t)
        managed.tensor.device_type, managed.tensor.device_id = device_type, device_id
        managed.flags |= FLAG_COPIED if copied else 0
        return capsule_of(managed)
    legacy = <Legacy*>export_with_header(t, sizeof(Legacy), &tensor)
    tensor.device_type, tensor.device_id = device_type, device_id
    legacy.tensor, legacy.manager, legacy.deleter = tensor, <void*>t.storage, delete_legacy
    return encapsulate(legacy, legacy.manager, b"dltensor")


def dlpack_device(Handle t not None):
    return t.storage.device.code, t.storage.device.index
