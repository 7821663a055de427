"""Paged caches, other processes and ranks. The work is imported on first use."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from tenspan._core.allocate import use_shared_origin
from tenspan._core.dtype import DType
from tenspan._core.errors import CopyRefusedError
from tenspan._core.failing import drops_views_on_error
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan.cuda.stream import Event
from tenspan.interop.intake import asarray, operand
from tenspan.ops.sharded_report import ShardedComparison

if TYPE_CHECKING:
    from tenspan.tensor import Tensor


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
    for other streams' work on the tensors, and the caller orders by the event that it returns.
    """
    from tenspan.ops.blocks import copying

    return copying.copy_blocks(
        _layers(dst, "dst", stream),
        _layers(src, "src", stream),
        _indices(dst_index, "dst_index"),
        _indices(src_index, "src_index"),
        axis,
        stream,
        bool(ordered),
    )


def _layers(tensors: object, name: str, stream: object) -> list[Handle]:
    layers = tensors if isinstance(tensors, list | tuple) else [tensors]
    remedy = f"pass {name} as one tensor, or as a flat list of them"
    return [_in_place(t, remedy, stream) for t in layers]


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
def pin(t: object) -> "Tensor":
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


def attach(handle: bytes, *, stream: object = None) -> "Tensor":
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


@drops_views_on_error
def compare_sharded(
    local: object, expected: object, *, axis: int | str | None, group: object = None, **options: Any
) -> ShardedComparison:
    """`compare` for a tensor that is spread over ranks. Every rank calls it, and gets one result.

    `local` is this rank's part and `expected` the whole reference. The parts are concatenated along
    `axis` in rank order, or are replicas (`None`), or partial sums (`"sum"`). `group` is a
    torch.distributed process group, by default the world, or an mpi4py communicator. `options` are
    those of `compare`. One rank's exception is raised on all.
    """
    from tenspan.interop import ranks, sharded

    return sharded.compare_sharded(ranks.ranks_of(group), local, expected, axis, options)


def _shared_origin(pool: BlockPool, dtype: DType) -> object:
    from tenspan.ops.shared import SharedOrigin

    return SharedOrigin(pool, dtype)


use_shared_origin(_shared_origin)
