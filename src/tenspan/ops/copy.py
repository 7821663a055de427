"""Copying and casting between any two tensors."""

from tenspan._core.allocate import empty
from tenspan._core.device import as_device
from tenspan._core.dtype import as_dtype
from tenspan._core.handle import Handle
from tenspan._core.ordering import stream_for
from tenspan._core.stream import CURRENT
from tenspan.ops import direct, transfer
from tenspan.ops.placement import runs_on_gpu


def first_use(stream: object) -> object:
    """`empty`'s `stream`, for a tensor that is about to be written on `stream`."""
    return CURRENT if stream is None else stream


def require_writable(t: Handle) -> None:
    if t.readonly:
        raise ValueError(f"this tensor of shape {t.shape} is read-only; write to a copy()")


def copy_into(dst: Handle, src: Handle, saturate: bool = False, stream: object = None) -> None:
    """As if `src` had been read whole before `dst` is written."""
    require_writable(dst)
    if dst.shape != src.shape:
        raise ValueError(
            f"cannot copy shape {src.shape} into shape {dst.shape}; "
            "reshape() or broadcast_to() the source"
        )
    if dst.size == 0:
        return
    (dst_start, dst_stop), (src_start, src_stop) = dst._span, src._span
    if dst_start < src_stop and src_start < dst_stop:
        src = converted(src, stream=stream)
    _copy_apart(dst, src, saturate, stream)


def converted(
    src: Handle,
    device: object = None,
    dtype: object = None,
    saturate: bool = False,
    stream: object = None,
) -> Handle:
    """A new contiguous tensor with `src`'s elements, by default on its device and of its dtype."""
    where = src.device if device is None else device
    element = src.dtype if dtype is None else dtype
    dst = empty(src.shape, element, device=where, stream=first_use(stream))
    dst._set_layout(src.layout)
    if dst.size:
        _copy_apart(dst, src, saturate, stream)
    return dst


def is_unchanged_by(t: Handle, device: object, dtype: object) -> bool:
    same_device = device is None or as_device(device) == t.device
    return (dtype is None or as_dtype(dtype) is t.dtype) and same_device


def _copy_apart(dst: Handle, src: Handle, saturate: bool, spec: object) -> None:
    if not runs_on_gpu(dst, src):
        direct.copy_on_cpu(dst, src, saturate)
    elif src.device.kind == "cpu":
        transfer.upload(dst, src, saturate, stream_for(spec, dst))
    elif dst.device.kind == "cpu":
        transfer.download(dst, src, saturate, stream_for(spec, src))
    elif dst.device.kind == src.device.kind and dst.device != src.device:
        transfer.between_gpus(dst, src, saturate, spec)
    else:
        direct.copy_on_gpu(dst, src, saturate, stream_for(spec, dst, src))
