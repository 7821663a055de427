"""Raising a tensor to a power on the GPU."""

import struct

from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise
from tenspan.ops.gpu.layout import locate

_EXPONENT = struct.Struct("<dQ")


def power(dst: Handle, src: Handle, exponent: float, stream: StreamRef) -> None:
    """Queue dst[i] = src[i] ** exponent. Integers and bools need an int from 0 to 2**64 - 1."""
    is_whole = dst.dtype._category not in ("float", "complex")
    packed = _EXPONENT.pack(exponent, int(exponent) if is_whole else 0)
    dst_position, dst_operand = locate(dst)
    src_position, src_operand = locate(src)
    plan = elementwise.plan("power", stream.device.index, dst.shape, dst_operand, src_operand)
    with Queued(stream, reads=(src,), writes=(dst,)):
        plan.run(packed, dst_position, src_position, stream.handle)
