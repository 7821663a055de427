"""The CUDA Array Interface, in both directions."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenspan._core.blob import from_blob
from tenspan._core.dlpack_out import require_aligned
from tenspan._core.dtype import DType, as_dtype
from tenspan._core.errors import DeviceError
from tenspan._core.frameworks import CUPY, TORCH
from tenspan._core.handle import Handle
from tenspan._core.ordering import export_to_stream, host_access, note_import
from tenspan._core.stream_choice import as_stream
from tenspan.interop.host_array import refuse_mask
from tenspan.ops.copy import converted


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
    readers = TORCH | CUPY  # the interface does not say who reads it
    stream = as_stream(None, t.device.index if t.device.kind == "cuda" else -1, readers)
    if not stream._capturing:
        host_access(t, write=not t.readonly)  # torch ignores the interface's `stream`
    export_to_stream(t, stream, readers)
    handle._hold_storage(t._storage)  # the interface has no call that says the consumer is done
    width = t.dtype.bits // 8
    return {
        "version": 3,
        "shape": t.shape,
        "typestr": t.dtype._numpy.str if t.dtype._in_numpy else "<V2",
        "data": (t.ptr, t.readonly),
        "strides": None if t.is_contiguous else tuple(step * width for step in t.strides),
        "stream": None,  # in a capture too: a consumer that waited for it would invalidate that
    }


def from_interface(source: Any, interface: dict[str, Any], may_copy: bool = False) -> Handle:
    """Only `may_copy` lets it take swapped bytes, or strides that are not whole elements."""
    refuse_mask(interface)
    try:
        shape, typestr, strides = interface["shape"], interface["typestr"], interface.get("strides")
        dtype, swapped = _numpy_type(typestr) or _own_type(source, typestr)
        if not swapped and (strides is None or whole_elements(shape, strides, dtype.bits // 8)):
            return _wrap(source, interface, shape, dtype, strides)
        if may_copy:
            return _gathered(source, interface, dtype, swapped)
    except KeyError as error:
        obstacle = f"its __cuda_array_interface__ lacks the entry {error}"
    except ValueError as error:
        obstacle = str(error)
    else:
        fraction = f"its strides {strides} are not whole {dtype.bits // 8}-byte elements"
        obstacle = f"{'its bytes are swapped' if swapped else fraction}; pass copy=True for a copy"
    raise BufferError(f"cannot share this {type(source).__name__}: {obstacle}")


def whole_elements(shape: Sequence[int], strides: Sequence[int], width: int) -> bool:
    """Whether each stride in bytes that is ever taken is a multiple of `width`."""
    if math.gcd(width, *strides) == width or 0 in shape:
        return True
    steps = zip(shape, strides, strict=False)  # from_blob reports a difference in length
    return not any(length > 1 and stride % width for length, stride in steps)


def _gathered(source: object, interface: dict[str, Any], dtype: DType, swapped: bool) -> Handle:
    shape, strides = interface["shape"], interface.get("strides")
    parts = 2 if dtype._category == "complex" else 1  # each is swapped by itself
    width = dtype.bits // 8 // parts
    byte_strides = (*strides, width, 1) if strides else None
    raw = _wrap(source, interface, (*shape, parts, width), "uint8", byte_strides)
    return converted(raw[..., ::-1] if swapped else raw).flatten().view(dtype).reshape(shape)


def _wrap(
    source: object,
    interface: dict[str, Any],
    shape: Sequence[int],
    dtype: object,
    strides: Sequence[int] | None,
    device: str | None = None,
) -> Handle:
    address, readonly = interface["data"]
    t = from_blob(
        0 if device and 0 in shape else address,
        shape,
        dtype,
        byte_strides=strides,
        device=device,
        owner=source,
        readonly=readonly,
        stream=interface.get("stream"),
    )
    if t.device.kind != "cpu":
        note_import(t)
        return t
    # The driver knows neither a graph's own allocations nor an empty array's address, which could
    # be anything before version 2. from_blob takes those two on trust.
    try:
        return _wrap(source, interface, shape, dtype, strides, "cuda")
    except ValueError:
        raise DeviceError(
            f"this {type(source).__name__} claims GPU memory at {address:#x}, "
            "which the CUDA driver does not know; check that it is still allocated"
        ) from None


@functools.lru_cache
def _numpy_type(typestr: str) -> tuple[DType, bool] | None:
    """The dtype, and whether its bytes are swapped."""
    try:
        described = np.dtype(typestr)
        return as_dtype(described.newbyteorder("=")), not described.isnative
    except TypeError:
        return None


def _own_type(source: object, typestr: str) -> tuple[DType, bool]:
    """Types that NumPy lacks appear as plain bytes, so the array's own `dtype` must name them."""
    with contextlib.suppress(TypeError):
        dtype = as_dtype(getattr(source, "dtype", None))
        # The widths differ for 4-bit types that fill a byte each.
        if typestr[1:] in ("V1", "V2", "f1") and dtype.bits == 8 * int(typestr[2]):
            return dtype, typestr == ">V2"
    raise BufferError(
        f"the typestr {typestr!r} names no dtype of tenspan's; use from_blob with the real one"
    )
