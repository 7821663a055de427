"""The public functions that take or make tensors."""

import functools
from types import ModuleType
from typing import cast

from tenspan._core.allocate import empty
from tenspan._core.buffer import dummy_address
from tenspan._core.device import Device
from tenspan._core.dtype import as_dtype, float32
from tenspan._core.errors import CopyRefusedError
from tenspan._core.failing import drops_views_on_error
from tenspan._core.handle import Handle
from tenspan._core.ordering import export_to_stream, expose, forget_arrival, host_access, stream_for
from tenspan.cuda.stream import Event
from tenspan.interop.intake import asarray, lasts_without_import, operand
from tenspan.memory.pools import Pool
from tenspan.ops.comparison import elements, logits
from tenspan.ops.comparison.report import Comparison, LogitsComparison
from tenspan.ops.comparison.tolerances import LOGITS_TOLERANCE
from tenspan.ops.copy import first_use
from tenspan.ops.fill import clear_new
from tenspan.tensor import Tensor


def zeros(
    shape: object,
    dtype: object = float32,
    *,
    device: object = "cpu",
    capacity: int | None = None,
    max_size: int | None = None,
    pool: Pool | None = None,
    shared: bool = False,
    stream: object = None,
) -> Tensor:
    """A tensor with every bit zero. The options are those of `empty`."""
    t = empty(
        shape,
        dtype,
        device=device,
        capacity=capacity,
        max_size=max_size,
        pool=pool,
        shared=shared,
        stream=first_use(stream),
    )
    clear_new(t, stream)
    return t


def full(
    shape: object,
    value: object,
    dtype: object = float32,
    *,
    device: object = "cpu",
    capacity: int | None = None,
    max_size: int | None = None,
    pool: Pool | None = None,
    shared: bool = False,
    stream: object = None,
) -> Tensor:
    """A tensor with every element set to `value`. The options are those of `empty`."""
    return empty(
        shape,
        dtype,
        device=device,
        capacity=capacity,
        max_size=max_size,
        pool=pool,
        shared=shared,
        stream=first_use(stream),
    ).fill(value, stream=stream)


@drops_views_on_error
def compare(
    actual: object,
    expected: object,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
    allow_empty: bool = False,
    stream: object = None,
) -> Comparison:
    """Checks `|actual − expected| ≤ atol + rtol·|expected|` in one pass, where the data lives.

    The two must have one shape, and may have any dtypes, strides and devices. Giving one tolerance
    makes the other 0; with neither, the coarser dtype decides. A NaN fails, unless both sides have
    it and `equal_nan` is set, and empty tensors fail unless `allow_empty` is. Values that disagree
    grossly also fail if they are so small that the default `atol` would accept zeros.

    The result is a `Comparison`, which is truthy when it passes and prints as a report.
    """
    return elements.compare(
        operand(actual, stream),
        operand(expected, stream),
        atol=atol,
        rtol=rtol,
        equal_nan=equal_nan,
        allow_empty=allow_empty,
        stream=stream,
    )


@drops_views_on_error
def compare_logits(
    actual: object,
    expected: object,
    *,
    vocab_size: int | None = None,
    atol: float = LOGITS_TOLERANCE.atol,
    rtol: float = LOGITS_TOLERANCE.rtol,
    max_kl: float | None = None,
    stream: object = None,
) -> LogitsComparison:
    """`compare`, plus each row's KL divergence and whether its best token is the same.

    Columns from `vocab_size` on are ignored, and `-inf` is a masked token. With `max_kl`, it passes
    when no row exceeds that and no token is masked on one side only; without, `atol` and `rtol`
    judge each element. The result is a `LogitsComparison`.
    """
    return logits.compare_logits(
        operand(actual, stream),
        operand(expected, stream),
        vocab_size=vocab_size,
        atol=atol,
        rtol=rtol,
        max_kl=max_kl,
        stream=stream,
    )


@drops_views_on_error
def data_ptr(
    t: object,
    dtype: object = None,
    *,
    writable: bool = False,
    allow_null: bool = True,
    stream: object = None,
) -> int:
    """The checked address of a contiguous tensor, for C code. It is valid while `t` lives.

    Another dtype than `dtype` is a `TypeError`, and with `writable`, a read-only tensor is a
    `ValueError`.

    `None` and empty tensors give 0, or a dummy address with `allow_null=False`. With `stream`, the
    address counts as an export to that stream; without, host-visible memory is waited for.
    """
    if t is None:
        return 0 if allow_null else dummy_address()
    if not lasts_without_import(t):
        raise TypeError(
            f"only its import holds this {type(t).__name__}'s memory, so the address would dangle; "
            "keep the result of asarray() and pass that"
        )
    try:
        shared = asarray(t, copy=False, stream=stream)
    except BufferError as error:
        raise TypeError(
            f"data_ptr cannot share this {type(t).__name__} ({error}), and a copy's address would "
            "dangle; keep the tensor that you make from it, and pass that"
        ) from error
    _check_for_c(shared, dtype, writable)
    if shared.size == 0:
        return 0 if allow_null else _dummy_on(shared.device)
    shared._storage.validate()
    expose(shared)
    if stream is not None and shared.device.kind != "cpu":
        export_to_stream(shared, stream_for(stream, shared), standing=True)
    elif shared.device.kind != "cuda":
        host_access(shared, write=not shared.readonly)
    return shared.ptr


def _check_for_c(t: Handle, dtype: object, writable: bool) -> None:
    if dtype is not None and as_dtype(dtype) is not t.dtype:
        raise TypeError(f"expected {as_dtype(dtype)}, but the tensor is {t.dtype}; use astype()")
    if not t.is_contiguous:
        raise ValueError(
            f"shape {t.shape} with strides {t.strides} is not contiguous; call contiguous() first"
        )
    if writable and t.readonly:
        raise ValueError("a writable address was asked of a read-only tensor; pass a copy()")


def _dummy_on(device: Device) -> int:
    return _gpu_dummy(device).ptr if device.kind == "cuda" else dummy_address()


@functools.cache
def _gpu_dummy(device: Device) -> Handle:
    return empty(1, device=device)


@drops_views_on_error
def copy_blocks(
    dst: object,
    src: object,
    dst_index: object,
    src_index: object,
    *,
    axis: int = 0,
    stream: object = None,
    ordered: bool = True,
) -> Event:
    """Copies block `src_index[i]` of `src` to block `dst_index[i]` of `dst`, in one submission.

    `dst` and `src` are tensors, or equally long lists of them, whose blocks lie along `axis`.
    Everything is checked before anything is written. With `ordered=False` the copy does not wait
    for other streams' work on the tensors, nor on a named `stream` for a framework's current one.
    The caller then orders the work by the event that it returns.
    """
    from tenspan.ops.blocks import copying

    return copying.copy_blocks(
        _layers(dst, "dst", stream, ordered),
        _layers(src, "src", stream, ordered),
        _indices(dst_index, "dst_index"),
        _indices(src_index, "src_index"),
        axis,
        stream,
        bool(ordered),
    )


def _layers(tensors: object, name: str, stream: object, ordered: bool) -> list[Handle]:
    layers = tensors if isinstance(tensors, list | tuple) else [tensors]
    remedy = f"pass {name} as one tensor, or as a flat list of them"
    imported = [_in_place(t, remedy, stream) for t in layers]
    for given, t in () if ordered else zip(layers, imported, strict=True):
        if not isinstance(given, Handle):
            forget_arrival(t)
    return imported


def _in_place(obj: object, remedy: str, stream: object = None) -> Handle:
    """The remedy replaces that of `asarray`, which is about an option that these calls lack."""
    try:
        return asarray(obj, copy=False, stream=stream)
    except BufferError as error:
        if isinstance(obj, Handle):
            raise
        raise CopyRefusedError(
            f"this {type(obj).__name__} cannot be used in place, and needs a copy; {remedy}"
        ) from error


def _indices(index: object, name: str) -> object:
    if isinstance(index, list | tuple | range):
        return index
    t = operand(index)
    if t.device.kind == "cuda":
        raise TypeError(f"{name} is on {t.device}, where it cannot be checked; pass host integers")
    return t.to_numpy()


@drops_views_on_error
def pin(t: object) -> Tensor:
    """Page-locks host memory in place, and gives a `"pinned"` view of it.

    The lock ends with that view's last user.
    """
    from tenspan.memory import pinning

    return cast("Tensor", pinning.pin(_in_place(t, "make one with asarray(..., copy=True)")))


@drops_views_on_error
def share(t: object, *, readonly: bool = False) -> bytes:
    """A handle with which the same user's other processes can `attach` this memory.

    It takes memory made with `shared=True`, and `cudaMalloc` memory such as torch's. The memory is
    held, and cannot move, until `unshare`. With `readonly`, it attaches as a read-only tensor.
    """
    shared = _in_place(t, "copy it into tenspan.empty(..., shared=True)")
    handle: bytes = _offers().share(shared.as_readonly() if readonly else shared)
    return handle


def attach(handle: bytes, *, stream: object = None) -> Tensor:
    """The memory that `share` gave this handle for, after the work queued on it before that."""
    from tenspan.memory.sharing import attaching

    return cast("Tensor", attaching.attach(handle, stream))


def unshare(handle: bytes) -> None:
    """Ends an offer of this process. Those that have attached keep their tensors."""
    _offers().unshare(handle)


@functools.cache
def _offers() -> ModuleType:
    """Kept once loaded, as a finaliser may call `unshare` when Python can no longer import."""
    from tenspan.memory.sharing import offers

    return offers
