"""The exporter's side: what this process has on offer."""

import os
import threading
from dataclasses import dataclass

from tenspan._core.errors import DeviceError
from tenspan._core.event import CudaEvent
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access
from tenspan._core.storage import Storage
from tenspan.cuda.stream import Stream
from tenspan.memory.sharing import segments
from tenspan.memory.sharing.exchange import Answer, Listener
from tenspan.memory.sharing.mappings import gpu_uuid, name_foreign
from tenspan.memory.sharing.tickets import NAME_BYTES, NO_GPU, Ticket, read_ticket

WITHDRAWN = "this handle was withdrawn by unshare, or its exporter has ended; ask for a new one"


@dataclass(slots=True)
class _Offer:
    tensor: Handle
    segment_storage: Storage | None
    description: Answer
    ready: CudaEvent


_offers: dict[bytes, _Offer] = {}
_listener: Listener | None = None
_guard = threading.RLock()


def share(t: Handle) -> bytes:
    global _listener
    t._storage.validate()
    storage = segments.storage_around(t) if t.size else None
    description = _describe(t) | _locate(t, storage)
    gpu = gpu_uuid(t.device.index) if t.device.kind == "cuda" else NO_GPU
    offer, name = _Offer(t, storage, description, _record_earlier_work(t)), os.urandom(NAME_BYTES)
    with _guard:
        _listener = _listener or Listener(_answer)
        _offers[name] = offer
        return Ticket(_listener.name, name, gpu).to_bytes()


def unshare(handle: object) -> None:
    global _listener
    name = read_ticket(handle).offer
    with _guard:
        offer = _offers.pop(name, None)
        if offer is None:
            raise ValueError(
                "this process has no such offer: the handle was withdrawn already, or is another "
                "process's; unshare once, where share was called"
            )
        if _offers or _listener is None:
            return
        idle, _listener = _listener, None
    idle.stop()  # outside the lock, which an answer that it waits for may need


def own_tensor(name: bytes) -> Handle | None:
    """The tensor, if the offer is this process's."""
    offer = _offers.get(name)
    return None if offer is None else offer.tensor._snapshot()


def _describe(t: Handle) -> Answer:
    return {
        "device": t.device.kind,
        "dtype": t.dtype.name,
        "shape": t.shape,
        "strides": t.strides,
        "layout": t.layout,
        "readonly": t.readonly,
    }


def _locate(t: Handle, storage: Storage | None) -> Answer:
    if t.size == 0:
        return {"kind": "empty"}
    if storage is not None:
        segment = storage.resource
        offset = t.ptr - segment.address
        return {"kind": "segment", "memory": segment.name, "size": segment.size, "offset": offset}
    reason = ""
    if t.device.kind == "cuda":
        try:
            name, start = name_foreign(t._span[0], t.device.index)
        except DeviceError as error:
            reason = f", nor cudaMalloc memory ({error}; torch's is, without expandable_segments)"
        else:
            return {"kind": "foreign", "memory": name.hex(), "offset": t.ptr - start}
    raise BufferError(
        f"cannot share this memory on {t.device}: it is not this process's shared memory{reason}; "
        "copy it into tenspan.empty(..., shared=True), or if it is attached, pass its handle on"
    )


def _record_earlier_work(t: Handle) -> CudaEvent:
    """Attaching waits for this in the exporter: an IPC event could hang on a killed exporter."""
    if t.device.kind == "cpu":
        host_access(t, write=not t.readonly)
        return CudaEvent()
    aside = Stream(t.device if t.device.kind == "cuda" else None)
    with Queued(aside, reads=(t,), writes=() if t.readonly else (t,)) as queued:
        pass
    return queued.event


def _answer(name: bytes) -> tuple[Answer, list[int]]:
    # No name for the offer outside the lock, so that nothing holds its storage after unshare.
    try:
        _offers[name].ready.wait()
        with _guard:
            return _hand_out(_offers[name])
    except KeyError:
        return {"refusal": WITHDRAWN}, []
    except (BufferError, DeviceError, OSError) as error:
        return {"refusal": f"the exporter cannot hand this memory out: {error}"}, []


def _hand_out(offer: _Offer) -> tuple[Answer, list[int]]:
    offer.tensor._storage.validate()
    storage = offer.segment_storage
    return offer.description, [] if storage is None else [storage.resource.new_descriptor()]


def _forget_parents_offers() -> None:
    global _listener, _guard
    if _listener is not None:
        _listener.disown()
    _listener, _guard = None, threading.RLock()
    _offers.clear()


os.register_at_fork(after_in_child=_forget_parents_offers)
