"""Copies that one processor makes alone, because it can reach both tensors."""

from tenspan._core.driver import copy_bytes
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access
from tenspan._core.stream import StreamRef
from tenspan.ops.cpu import kernels


def copy_on_cpu(dst: Handle, src: Handle, saturate: bool = False) -> None:
    host_access(src)
    host_access(dst, write=True)
    kernels.convert(dst, src, saturate)


def is_whole_bytes(t: Handle) -> bool:
    """Whether the tensor is one run of bytes, none of them shared with a neighbour."""
    return t.is_contiguous and not t._nibble and t.size * t.dtype.bits % 8 == 0


def copy_on_gpu(dst: Handle, src: Handle, saturate: bool, stream: StreamRef) -> None:
    """One submission, whatever the strides."""
    if dst.dtype is src.dtype and not saturate and is_whole_bytes(dst) and is_whole_bytes(src):
        with Queued(stream, reads=(src,), writes=(dst,)):
            copy_bytes(dst.ptr, src.ptr, dst.nbytes, stream.handle)
    else:
        from tenspan.ops.gpu.convert import convert  # off the start-up path

        convert(dst, src, saturate, stream)
