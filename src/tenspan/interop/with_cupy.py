"""Sharing memory with CuPy."""

import sys
from typing import TYPE_CHECKING, Any

from tenspan._core.blob import from_blob
from tenspan._core.driver import current_gpu
from tenspan._core.handle import Handle
from tenspan._core.ordering import record_arrival
from tenspan._core.stream import StreamRef, framework_streams, wrap_stream
from tenspan.interop.cuda_array import whole_elements
from tenspan.interop.dlpack import CUDA, Offer
from tenspan.interop.handoff import prepare, refusal, writable_obstacle

if TYPE_CHECKING:
    import cupy


def _stream_on(gpu: int) -> StreamRef:
    stream = sys.modules["cupy"].cuda.get_current_stream(gpu)
    return wrap_stream(stream.ptr, gpu, stream)


def _current_stream() -> StreamRef | None:
    return _stream_on(current_gpu()) if hasattr(sys.modules.get("cupy"), "cuda") else None


framework_streams.append(_current_stream)


def is_cupy_array(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("cupy"), "ndarray", ()))


def from_cupy(array: Any, may_copy: bool) -> Handle:
    """By pointer: CuPy's DLPack export gets negative strides wrong, and lacks float8."""
    if not whole_elements(array.shape, array.strides, array.itemsize):
        if may_copy:
            return from_cupy(array.copy(), False)
        raise BufferError(
            f"cannot share this array: its strides {array.strides} are not whole "
            f"{array.itemsize}-byte elements; pass copy=True for a copy"
        )
    gpu = array.device.id
    stream = _stream_on(gpu)
    # Empty arrays and a graph's own allocations are unknown to the driver.
    stated = f"cuda:{gpu}" if array.data.ptr == 0 or stream._capturing else None
    t = from_blob(
        array.data.ptr,
        array.shape,
        array.dtype,
        byte_strides=array.strides,
        device=stated,
        owner=array,
    )
    record_arrival(t, stream)
    return t


def to_cupy(t: Handle, copy: bool, readonly_ok: bool, stream: object) -> "cupy.ndarray":
    import cupy

    t = prepare(t, copy, stream, "cuda" if t.device.kind == "cpu" else None)
    if obstacle := _obstacle(t) or writable_obstacle(t, readonly_ok):
        raise refusal("CuPy", obstacle)
    device = (CUDA, t.device.index if t.device.kind == "cuda" else current_gpu())
    with cupy.cuda.Device(device[1]):
        if t.dtype.name.startswith("float8"):  # it holds these, but its DLPack import does not
            return cupy.from_dlpack(Offer(t.view("uint8"), device)).view(t.dtype._numpy)
        return cupy.from_dlpack(Offer(t, device))


def _obstacle(t: Handle) -> str | None:
    if t.dtype.bits == 4:
        return f"it has no packed {t.dtype}, even for a copy (use astype() or view('uint8'))"
    if t.device.kind == "cpu":
        return "the GPU cannot reach pageable memory (copy=True uploads a copy)"
    return None
