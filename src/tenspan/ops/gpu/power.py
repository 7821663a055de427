"""Raising a tensor to a power on the GPU."""

import struct

from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise
from tenspan.ops.gpu.launching import Kernel, Plans
from tenspan.ops.gpu.layout import Operand

_EXPONENT = struct.Struct("<dQ")


def power(dst: Handle, src: Handle, exponent: float, stream: StreamRef) -> None:
    """Queue dst[i] = src[i] ** exponent. Integers and bools need an int from 0 to 2**64 - 1."""
    whole = exponent if isinstance(exponent, int) else 0
    _plans.write(dst, src, stream, 0, _EXPONENT.pack(exponent, whole))


def _plan(gpu: int, shape: tuple[int, ...], dst: Operand, src: Operand, _variant: int) -> Kernel:
    return elementwise.plan("power", gpu, shape, dst, src)


_plans = Plans(_plan)
