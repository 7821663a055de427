"""tenspan's DLPack C table, through which compiled consumers exchange tensors without Python.

A consumer works on the stream that `current_stream` names, so that stream stands for it.
"""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t

from tenspan._core.access cimport hand_to_stream, note_write, wait_on_host
from tenspan._core.device cimport CUDA, HOST, MANAGED, PINNED, Device, from_code
from tenspan._core.dlpack_abi cimport (
    MAJOR_VERSION, MINOR_VERSION, DLTensor, ExchangeTable, SetError, Versioned,
)
from tenspan._core.dlpack_in cimport take_over, view_versioned
from tenspan._core.dlpack_out cimport describe, export_versioned
from tenspan._core.dtype cimport from_dlpack_code
from tenspan._core.frameworks cimport frameworks_on
from tenspan._core.geometry cimport as_tuple
from tenspan._core.handle cimport Handle, snapshot
from tenspan._core.stream cimport LEGACY_STREAM, StreamRef
from tenspan._core.stream_choice cimport as_stream

from tenspan._core.allocate import empty


cdef StreamRef stream_of(int device_type, int device_id):
    return as_stream(None, device_id if device_type == CUDA else -1)


cdef Handle ordered(object tensor):
    cdef Handle t = snapshot(<Handle?>tensor)
    cdef Device device = t.storage.device
    if device is HOST or device.code == PINNED:
        wait_on_host(t.storage, not t.c_readonly)
    if device is not HOST:
        stream = stream_of(device.code, device.index)
        hand_to_stream(t.storage, stream, frameworks_on(stream), False)
    return t


cdef Versioned* allocate_like(DLTensor* like) except NULL:
    element = from_dlpack_code(like.code, like.bits) if like.lanes == 1 else None
    device = from_code(like.device_type, like.device_id)
    if element is None or device is None or like.ndim < 0:
        raise ValueError(
            f"tenspan cannot allocate DLPack code {like.code} with {like.bits} bits and "
            f"{like.lanes} lanes, rank {like.ndim}, on device type {like.device_type}"
        )
    return export_versioned(ordered(empty(as_tuple(like.shape, like.ndim), element, device=device)))


cdef str built_in_name(object error):
    """Consumers raise the error again by its name, and know only Python's own."""
    return [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins"][0]


cdef int allocate(
    DLTensor* like, Versioned** made, void* context, SetError set_error
) noexcept with gil:
    try:
        made[0] = allocate_like(like)
    except BaseException as error:  # even an interrupt, or the caller would see success
        made[0] = NULL
        kind, text = built_in_name(error).encode(), str(error).encode()
        set_error(context, kind, text)
        return -1
    return 0


cdef int export(object tensor, Versioned** made) except -1:
    made[0] = export_versioned(ordered(tensor))
    return 0


cdef int build(Versioned* managed, PyObject** made) except -1:
    """A refusal leaves the deleter to the caller, as torch's does and as tvm-ffi counts on."""
    cdef Handle t = view_versioned(managed)
    cdef Device device = t.storage.device
    if device is not HOST:
        note_write(t.storage, stream_of(device.code, device.index))
    take_over(t, managed)
    Py_INCREF(t)
    made[0] = <PyObject*>t
    return 0


cdef int borrow(object tensor, DLTensor* view) except -1:
    if ordered(tensor).c_readonly:
        raise BufferError("a borrowed DLTensor cannot be marked read-only; export the tensor")
    describe(<Handle>tensor, view)
    view.shape, view.strides = (<Handle>tensor).c_shape, (<Handle>tensor).c_strides
    return 0


cdef int current_stream(int32_t device_type, int32_t device_id, void** stream) except -1:
    cdef StreamRef current = None
    if device_type in (CUDA, PINNED, MANAGED):
        current = stream_of(device_type, device_id)
    stream[0] = NULL if current is None or current.raw == <void*>LEGACY_STREAM else current.raw
    return 0


cdef ExchangeTable table = ExchangeTable(
    MAJOR_VERSION, MINOR_VERSION, NULL, allocate, export, build, borrow, current_stream
)

EXCHANGE_TABLE = PyCapsule_New(&table, b"dlpack_exchange_api", NULL)
