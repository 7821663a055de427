"""The CUDA Array Interface, in both directions."""

from typing import Any

import numpy as np

from tenspan._core.blob import from_blob
from tenspan._core.dlpack_out import require_aligned
from tenspan._core.dtype import DType, as_dtype
from tenspan._core.errors import DeviceError
from tenspan._core.handle import Handle
from tenspan._core.ordering import export_to_stream, host_access, stream_for


class _NoInterfaceError(AttributeError, BufferError):
    """Consumers probe with `hasattr`, and then try another protocol."""


def describe(handle: Handle) -> dict[str, Any]:
    t = handle._snapshot()
    if t.device.kind not in ("cuda", "managed"):
        raise AttributeError(f"a tensor on {t.device} has no __cuda_array_interface__")
    if not t.dtype._in_numpy and t.dtype.name != "bfloat16":
        raise _NoInterfaceError(
            f"the CUDA Array Interface cannot name {t.dtype}; use DLPack, or view('uint8')"
        )
    require_aligned(t)
    stream = stream_for(None, t)
    if not stream._capturing:
        host_access(t, write=not t.readonly)  # torch ignores the interface's `stream`
    export_to_stream(t, stream)
    handle._hold_storage(t._storage)  # the interface has no call that says the consumer is done
    width = t.dtype.bits // 8
    return {
        "version": 3,
        "shape": t.shape,
        "typestr": t.dtype._numpy.str if t.dtype._in_numpy else "<V2",
        "data": (t.ptr, t.readonly),
        "strides": None if t.is_contiguous else tuple(step * width for step in t.strides),
        "stream": None,
    }


def from_interface(source: Any, interface: dict[str, Any]) -> Handle:
    if interface.get("mask") is not None:
        raise BufferError("a tensor cannot carry this array's mask; fill the masked elements")
    address, readonly = interface["data"]
    dtype = _named_dtype(source, interface["typestr"])
    try:
        t = from_blob(
            address,
            interface["shape"],
            dtype,
            byte_strides=interface.get("strides"),
            device=None if address else "cuda",
            owner=source,
            readonly=readonly,
            stream=interface.get("stream"),
        )
    except ValueError as error:
        raise BufferError(f"cannot share this {type(source).__name__}: {error}") from None
    if t.device.kind == "cpu":
        raise DeviceError(
            f"this {type(source).__name__} claims GPU memory at {address:#x}, "
            "which the CUDA driver does not know; check that it is still allocated"
        )
    return t


def _named_dtype(source: Any, typestr: str) -> DType:
    """Types that NumPy lacks appear as plain bytes, so the array's own `dtype` must name them."""
    try:
        return as_dtype(np.dtype(typestr))
    except TypeError:
        if typestr[1:] in ("V1", "V2", "f1") and hasattr(source, "dtype"):
            return as_dtype(source.dtype)
        raise BufferError(
            f"the typestr {typestr!r} names no dtype of tenspan's; use from_blob with the real one"
        ) from None
