"""Sharing memory with CuPy."""

import sys
from typing import TYPE_CHECKING, Any

from tenspan._core.blob import from_blob
from tenspan._core.driver import current_gpu
from tenspan._core.frameworks import CUPY, current_stream
from tenspan._core.handle import Handle
from tenspan._core.ordering import record_arrival
from tenspan.interop.cuda_array import whole_elements
from tenspan.interop.dlpack import CUDA, Offer
from tenspan.interop.handoff import prepare, refusal, writable_obstacle

if TYPE_CHECKING:
    import cupy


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
    stream = current_stream(CUPY, gpu)
    assert stream is not None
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
    record_arrival(t, stream, CUPY)
    return t


def to_cupy(t: Handle, copy: bool, readonly_ok: bool, stream: object) -> "cupy.ndarray":
    import cupy

    t = prepare(t, copy, stream, "cuda" if t.device.kind == "cpu" else None)
    if obstacle := _obstacle(t) or writable_obstacle(t, readonly_ok):
        raise refusal("CuPy", obstacle)
    device = (CUDA, t.device.index if t.device.kind == "cuda" else current_gpu())
    with cupy.cuda.Device(device[1]):
        if t.dtype.name.startswith("float8"):  # it holds these, but its DLPack import does not
            return cupy.from_dlpack(Offer(t.view("uint8"), device, CUPY)).view(t.dtype._numpy)
        return cupy.from_dlpack(Offer(t, device, CUPY))


def _obstacle(t: Handle) -> str | None:
    if t.dtype.bits == 4:
        return f"it has no packed {t.dtype}, even for a copy (use astype() or view('uint8'))"
    if t.device.kind == "cpu":
        return "the GPU cannot reach pageable memory (copy=True uploads a copy)"
    return None
