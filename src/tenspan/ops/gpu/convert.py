"""Copies and casts on the GPU."""

import struct
from functools import lru_cache

from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise, kernels, transpose
from tenspan.ops.gpu.layout import Operand, as_plain_bits, locate

_SATURATE = struct.Struct("<Q")


def convert(dst: Handle, src: Handle, saturate: bool, stream: StreamRef) -> None:
    """Queue dst[i] = src[i], cast to dst's dtype. The two must not overlap."""
    dst_position, dst_operand = locate(dst)
    src_position, src_operand = locate(src)
    plan = _plan(stream.device.index, dst.shape, dst_operand, src_operand, saturate)
    with Queued(stream, reads=(src,), writes=(dst,)):
        plan.run(_SATURATE.pack(saturate), dst_position, src_position, stream.handle)


@lru_cache(kernels.PLANS_KEPT)
def _plan(
    gpu: int, shape: tuple[int, ...], dst: Operand, src: Operand, saturate: bool
) -> elementwise.Plan:
    if dst.code == src.code and not saturate:
        dst, src = as_plain_bits(dst), as_plain_bits(src)
    tiled = transpose.plan(gpu, shape, dst, src)
    return tiled or elementwise.plan("convert", gpu, shape, dst, src)
