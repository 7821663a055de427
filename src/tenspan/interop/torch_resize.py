"""Resizing a torch tensor together with the handle that is tied to it."""

from collections.abc import Callable
from typing import Any

from tenspan._core.errors import CapacityError
from tenspan._core.geometry import measure_shape
from tenspan._core.guard import Guard
from tenspan._core.handle import Handle
from tenspan._core.ordering import export_to_stream
from tenspan.interop.with_torch import from_torch, torch_stream
from tenspan.ops.resize import carry_over, require_sole_user

_guard = Guard()


def resize_both(t: Handle, x: Any, offset: int, shape: object, stream: object) -> int:
    """`offset` is where the elements start in torch's storage; the result, where they now do."""
    with _guard.lock:  # two threads could leave `t` and `x` on different storages
        return _resize_both(t, x, offset, shape, stream)


def _resize_both(t: Handle, x: Any, offset: int, shape: object, stream: object) -> int:
    shape, size, _ = measure_shape(shape, t.dtype.bits)
    torch_shape = _in_torchs_elements(t, shape)
    t._storage.validate()
    storage, capacity = t._storage.owner, t.capacity  # once, as another thread may release `t`
    now = from_torch(x)
    if (now._storage.owner, x.storage_offset(), now.dtype) != (storage, offset, t.dtype):
        raise BufferError(
            "the torch tensor has been given other data since this TorchView was made, and "
            "resizing would discard that; make a new TorchView"
        )
    if size <= capacity:
        _point(x, storage, offset, torch_shape, lambda: t._set_shape(shape))
        return offset
    if not storage.resizable():
        raise CapacityError(
            f"cannot grow to {size} elements: torch borrows these {capacity}, or has fixed them "
            "in place (by numpy() or pin_memory()); tie a tensor from torch.empty or clone()"
        )
    require_sole_user(t, size)
    replacement = x.new_empty(torch_shape, pin_memory=t.device.kind == "pinned")
    larger = from_torch(replacement)
    carry_over(t, larger, stream)
    if larger.device.kind != "cpu" and (consumer := torch_stream(larger.device)):
        export_to_stream(larger, consumer)
    # resize_ would move the old storage from under every other view of it.
    _point(x, replacement.untyped_storage(), 0, torch_shape, lambda: t._adopt(larger))
    return 0


def _in_torchs_elements(t: Handle, shape: tuple[int, ...]) -> tuple[int, ...]:
    if t.dtype.bits > 4:
        return shape
    if not shape or shape[-1] % 2:
        raise ValueError(f"torch holds {t.dtype} in pairs, so {shape} needs an even last axis")
    return (*shape[:-1], shape[-1] // 2)


def _point(
    x: Any, storage: object, offset: int, shape: tuple[int, ...], follow: Callable[[], object]
) -> None:
    """`follow` changes the handle to match, wherever Ctrl-C lands."""
    import torch

    try:
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            x.set_(storage, offset, shape)
        follow()
    except BaseException:
        if x.shape == shape and x.untyped_storage() is storage:
            follow()
        raise
