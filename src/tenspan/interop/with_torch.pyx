"""Sharing memory with PyTorch, through its DLPack C table where it has one."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from libc.stdint cimport uintptr_t

from tenspan._core.access cimport hand_to_stream, note_arrival, wait_on_host
from tenspan._core.device cimport CPU, CUDA, HOST, MANAGED, PINNED, Device
from tenspan._core.dlpack_abi cimport DLTensor, ExchangeTable, Versioned
from tenspan._core.dlpack_in cimport read_device, read_tensor, table_of
from tenspan._core.dlpack_out cimport export_versioned
from tenspan._core.driver cimport current_gpu
from tenspan._core.dtype cimport DType
from tenspan._core.frameworks cimport TORCH, current_stream
from tenspan._core.geometry cimport Geometry
from tenspan._core.handle cimport new_handle, snapshot
from tenspan._core.objects cimport call_method
from tenspan._core.storage cimport Storage, hold_page_lock, new_storage
from tenspan._core.stream cimport StreamRef, wrap_stream
from tenspan.interop.torch_capsules cimport describe_by_capsule, share_by_capsule
from tenspan.interop.torch_negation cimport is_negated

import sys

from tenspan.interop.handoff import prepare, refusal, writable_obstacle


cdef enum:
    DLPACK_COMPLEX = 5

# How to get a plain tensor from a wrapper subclass, by a method that identifies its class.
cdef dict UNWRAPPING_CALLS = {
    "to_local": "to_local() for this rank's shard, or full_tensor() for the whole",
    "trigger_wait": "wait() for the collective's result",
    "get_mask": "to_tensor(value) to fill in its masked elements",
    "offsets": "values() for its packed rows, or unbind() for each part",
}

cdef dict modules = sys.modules
cdef object torch = None
tensor_type = None
cdef object untyped_storage = None, data_ptr = None, nbytes = None  # methods, looked up once
cdef ExchangeTable* table = NULL


cdef int load_torch() except -1:
    global torch, tensor_type, table, untyped_storage, data_ptr, nbytes
    import torch as module
    table = table_of(module.Tensor)
    untyped_storage = module.Tensor.untyped_storage
    data_ptr, nbytes = module.UntypedStorage.data_ptr, module.UntypedStorage.nbytes
    torch, tensor_type = module, module.Tensor
    return 0


cpdef bint is_torch_tensor(object candidate) except -1:
    if tensor_type is None:
        if not hasattr(modules.get("torch"), "Tensor"):
            return False
        load_torch()
    return type(candidate) is tensor_type or issubclass(type(candidate), tensor_type)


cpdef StreamRef torch_stream(Device device):
    """torch's current stream for this memory; None if torch has not started CUDA."""
    return current_stream(TORCH, device.index if device.code == CUDA else current_gpu())


cdef int check_unmoved(Storage storage) except -1:
    """Its owner is a torch storage, and torch can still move or free the memory behind that."""
    if storage.start == storage.stop:
        return 0
    cdef uintptr_t base = call_method(data_ptr, storage.owner)
    cdef size_t size = call_method(nbytes, storage.owner)
    if <uintptr_t>storage.start < base or <uintptr_t>storage.stop > base + size:
        raise BufferError(
            f"torch has moved or freed the memory at {<uintptr_t>storage.start:#x} (by resize_ or "
            "share_memory_, say); import the torch tensor again"
        )
    return 0


cdef str torchs_reason(object error):
    """Why torch refused; a `MemoryError` if it did not. Its C table has one type for all errors."""
    if str(error).startswith("Failed to allocate"):
        raise MemoryError from error
    return str(error).partition("\n")[0]


cdef int require_own_memory(object x, object torch_storage) except -1:
    """A subclass that only stands for other tensors exports its storage offset as its address."""
    cls = type(x)
    if cls.__torch_dispatch__ is tensor_type.__torch_dispatch__:
        return 0
    if torch_storage.device.type == "meta":
        raise BufferError(f"this {cls.__name__} is fake, and has no memory; pass a real tensor")
    try:
        call_method(data_ptr, torch_storage)
    except RuntimeError:
        remedy = "pass the plain tensor that it wraps"
        for attribute, call in UNWRAPPING_CALLS.items():
            if hasattr(cls, attribute):
                remedy = f"call {call}"
        raise BufferError(f"this {cls.__name__} has no memory of its own; {remedy}") from None
    return 0


cpdef Handle from_torch(object x, bint may_copy=False):
    """A detached import. Only `may_copy` lets it resolve a lazy conjugation or negation."""
    cdef DLTensor tensor
    cdef Geometry g
    cdef Storage storage = new_storage(HOST, None, None)
    storage.check_unmoved, storage.frameworks = check_unmoved, TORCH
    try:
        # An export would not hold the memory: set_() and `.data =` free it regardless.
        storage.owner = call_method(untyped_storage, x)
        if type(x) is not tensor_type:
            require_own_memory(x, storage.owner)
        if table != NULL and table.borrow != NULL:
            table.borrow(x, &tensor)
        else:
            _capsule = describe_by_capsule(torch, x, &tensor)
    except RuntimeError as error:
        raise BufferError(
            f"cannot share this torch tensor ({torchs_reason(error)}); "
            "pass a dense one on the CPU or a GPU"
        ) from error
    cdef DType element = read_tensor(&tensor, &g, &storage.start, &storage.stop)
    storage.device = read_device(&tensor, storage.start, storage.stop)
    if is_negated(x) or (element.dlpack_code == DLPACK_COMPLEX and x.is_conj()):
        if may_copy:
            return from_torch(x.detach().resolve_conj().resolve_neg())
        raise BufferError(
            "cannot share this torch tensor: its conjugation or negation is not in its memory; "
            "pass copy=True for a copy"
        )
    cdef StreamRef stream = None if storage.device is HOST else torch_stream(storage.device)
    if stream is not None:
        note_arrival(storage, stream, TORCH)
    hold_page_lock(storage, g.data)
    return new_handle(storage, element, &g, False)


cdef object obstacle(Handle t, bint readonly_ok):
    if t.element.bits == 4:
        if t.element._category != "float":
            return f"it has no {t.element}, even for a copy (use astype('int8') or view('uint8'))"
        try:
            t.view("uint8")
        except ValueError:
            return f"it holds {t.element} in pairs, so needs a contiguous last axis of even length"
    if t.storage.device.code in (CUDA, MANAGED) and torch_stream(t.storage.device) is None:
        if not torch.cuda.is_available():
            return f"this build of it cannot use memory on {t.device} (call to('cpu'))"
        torch.cuda.init()
    return writable_obstacle(t, readonly_ok) if t.c_readonly else None


cdef Versioned* export_for_torch(Handle t) except NULL:
    """torch refuses the device codes of pinned and managed memory, and counts 4-bit pairs."""
    cdef Device device = t.storage.device
    cdef Versioned* managed = export_versioned(t.view("uint8") if t.element.bits == 4 else t)
    if t.element.bits == 4:
        managed.tensor.code, managed.tensor.bits = t.element.dlpack_code, 4
        managed.tensor.lanes = 2
    if device.code == PINNED:
        managed.tensor.device_type = CPU
    elif device.code == MANAGED:
        managed.tensor.device_type, managed.tensor.device_id = CUDA, current_gpu()
    return managed


cdef void delete_nothing(Versioned* managed) noexcept nogil:
    pass


cdef object build(Versioned* managed):
    cdef PyObject* made
    # Whether a failing torch runs the deleter depends on how far it got, so it finds an idle one.
    deleter = managed.deleter
    managed.deleter = delete_nothing
    try:
        table.build(managed, &made)
    except BaseException:
        deleter(managed)
        raise
    managed.deleter = deleter
    result = <object>made
    Py_DECREF(result)
    return result


cdef inline bint is_ready_on_host(Storage storage) noexcept:
    return storage.device is HOST and storage.usage is None and storage.check_unmoved == NULL


def to_torch(Handle self not None, *, copy=False, readonly_ok=False, stream=None):
    """A torch tensor on the same memory, ordered with torch's current stream and with `stream`.

    It shares or raises `BufferError`; `copy=True` gives an independent tensor. torch ignores the
    read-only flag, so a read-only tensor needs `readonly_ok=True`.
    """
    cdef Handle t = self
    cdef StreamRef consumer
    if torch is None:
        load_torch()
    if copy or stream is not None:
        t = prepare(self, copy, stream)
    elif self.c_readonly or not is_ready_on_host(self.storage):
        t = snapshot(self)  # what follows can let other threads in
    reason = obstacle(t, readonly_ok)
    if reason is not None:
        raise refusal("torch", reason)
    cdef Device device = t.storage.device
    if device is HOST or device.code == PINNED:
        wait_on_host(t.storage, not t.c_readonly, False)  # torch may capture its use too
    if device is not HOST:
        consumer = torch_stream(device)
        if consumer is None:  # once torch starts CUDA, it does so on the default stream
            consumer = wrap_stream(0, current_gpu())
        hand_to_stream(t.storage, consumer, TORCH, False)
    try:
        return share_by_capsule(torch, t) if table == NULL else build(export_for_torch(t))
    except RuntimeError as error:
        raise refusal("torch", torchs_reason(error)) from error
