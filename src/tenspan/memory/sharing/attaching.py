"""The other side: turning a handle into a tensor."""

import uuid
import weakref

from tenspan._core.allocate import empty
from tenspan._core.device import Device, as_device
from tenspan._core.driver import device_count
from tenspan._core.dtype import as_dtype
from tenspan._core.errors import DeviceError
from tenspan._core.handle import Handle
from tenspan._core.ordering import stream_for
from tenspan._core.retire import collect
from tenspan._core.storage import Storage
from tenspan.memory.aliases import allow_writes, storage_over, view_in
from tenspan.memory.sharing import offers, segments
from tenspan.memory.sharing.exchange import Answer, ask
from tenspan.memory.sharing.mappings import (
    ForeignMapping,
    GpuMapping,
    HostMapping,
    Mapping,
    gpu_uuid,
)
from tenspan.memory.sharing.tickets import read_ticket

# Views of one allocation get one mapping and one storage, so that stream rules and overlap checks
# see that they are the same memory.
_attached: "weakref.WeakValueDictionary[tuple[str, Device], Storage]"
_attached = weakref.WeakValueDictionary()


def attach(handle: object, stream: object) -> Handle:
    ticket = read_ticket(handle)
    t = offers.own_tensor(ticket.offer)
    if t is None:
        with ask(ticket.exporter, ticket.offer) as (answer, descriptors):
            if answer is None:
                raise ValueError(
                    f"{offers.WITHDRAWN} (an exporter on another machine, or in a container with "
                    "its own network, cannot be reached)"
                )
            if "refusal" in answer:
                raise ValueError(answer["refusal"])
            t = _tensor(answer, descriptors, _device(answer["device"], ticket.gpu))
    if stream is not None and t.device.kind != "cpu":
        stream_for(stream, t)  # only checked: the memory is ready for every stream
    return t


def _device(kind: str, wanted_gpu: bytes) -> Device:
    if kind != "cuda":
        # A lock belongs to a process, and one without a GPU has no use for it.
        return as_device(kind if kind == "cpu" or device_count() else "cpu")
    for gpu in range(device_count()):
        if gpu_uuid(gpu) == wanted_gpu:
            return as_device(f"cuda:{gpu}")
    raise DeviceError(
        f"this memory is on GPU-{uuid.UUID(bytes=wanted_gpu)}, which this process cannot use; "
        "add it to CUDA_VISIBLE_DEVICES, and start the process with 'spawn'"
    )


def _tensor(answer: Answer, descriptors: list[int], device: Device) -> Handle:
    shape, dtype, readonly = answer["shape"], as_dtype(answer["dtype"]), answer["readonly"]
    if answer["kind"] == "empty":
        storage, address = empty(0, device=device)._storage, 0
    else:
        storage = _storage(answer, descriptors, device)
        address = storage.resource.address + answer["offset"]
    t = view_in(storage, address, shape, answer["strides"], dtype, readonly)
    t._set_layout(answer["layout"])
    return t


def _storage(answer: Answer, descriptors: list[int], device: Device) -> Storage:
    inherited = segments.storage_named(answer["memory"])  # one side forked from the other
    if inherited is not None and inherited.device == device:
        return inherited
    key = answer["memory"], device
    storage = _attached.get(key)
    if storage is None:
        collect()
        storage = _attached.setdefault(key, storage_over(_map(answer, descriptors, device), device))
    if device.kind == "cpu" and not answer["readonly"]:
        allow_writes(storage.resource.address, answer["size"])
    return storage


def _map(answer: Answer, descriptors: list[int], device: Device) -> Mapping:
    if answer["kind"] == "foreign":
        return ForeignMapping(bytes.fromhex(answer["memory"]), device.index)
    if device.kind == "cuda":
        return GpuMapping.from_descriptor(descriptors[0], answer["size"], device.index)
    # Page-locking needs write access. Other pages get it with the first writable offer.
    mapping = HostMapping(descriptors[0], answer["size"], writable=device.kind == "pinned")
    if device.kind == "pinned":
        mapping.pin(is_new=False)
    return mapping
