"""Copies and casts on the GPU."""

import struct

from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise, transpose
from tenspan.ops.gpu.launching import Kernel, Plans
from tenspan.ops.gpu.layout import Operand, as_plain_bits

_WRAPS, _SATURATES = struct.pack("<Q", False), struct.pack("<Q", True)


def convert(dst: Handle, src: Handle, saturate: bool, stream: StreamRef) -> None:
    """Queue dst[i] = src[i], cast to dst's dtype. The two must not overlap."""
    if saturate:
        _plans.write(dst, src, stream, True, _SATURATES)
    else:
        _plans.write(dst, src, stream, False, _WRAPS)


def _plan(gpu: int, shape: tuple[int, ...], dst: Operand, src: Operand, saturate: int) -> Kernel:
    if dst.code == src.code and not saturate:
        dst, src = as_plain_bits(dst), as_plain_bits(src)
    tiled = transpose.plan(gpu, shape, dst, src)
    return tiled or elementwise.plan("convert", gpu, shape, dst, src)


_plans = Plans(_plan)
