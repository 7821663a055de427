"""Raising a tensor to a power on the GPU."""

import struct

from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise
from tenspan.ops.gpu.launching import Kernel, Plans
from tenspan.ops.gpu.layout import Operand, needs_general_kernel

# power.cu's short cuts.
ANY_POWER = 0
_SHORT_CUTS: dict[float, int] = {2: 1, 3: 2, -1: 3, 0.5: 4}

_EXPONENT = struct.Struct("<dQ")


def power(dst: Handle, src: Handle, exponent: float, stream: StreamRef) -> None:
    """Queue dst[i] = src[i] ** exponent. Integers and bools need an int from 0 to 2**64 - 1."""
    whole = exponent if isinstance(exponent, int) else 0
    short_cut = _SHORT_CUTS.get(exponent, ANY_POWER)
    _plans.write(dst, src, stream, short_cut, _EXPONENT.pack(exponent, whole))


def _plan(gpu: int, shape: tuple[int, ...], dst: Operand, src: Operand, short_cut: int) -> Kernel:
    if needs_general_kernel(shape, dst, src):
        short_cut = ANY_POWER  # one build for all
    return elementwise.plan("power", gpu, shape, dst, src, SHORT_CUT=short_cut)


_plans = Plans(_plan)
