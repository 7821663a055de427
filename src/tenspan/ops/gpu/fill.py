"""Filling a tensor on the GPU."""

from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise
from tenspan.ops.gpu.launching import Kernel, Plans
from tenspan.ops.gpu.layout import VECTOR_BITS, Operand, as_plain_bits

_PATTERN_BYTES = VECTOR_BITS // 8


def fill(dst: Handle, pattern: bytes, stream: StreamRef) -> None:
    """Queue setting every element to `pattern`: its bytes, or for 4 bits a byte's low nibble."""
    _plans.write(dst, None, stream, 0, pattern.ljust(_PATTERN_BYTES, b"\0"))


def _plan(gpu: int, shape: tuple[int, ...], dst: Operand, _src: Operand, _variant: int) -> Kernel:
    return elementwise.plan("fill", gpu, shape, as_plain_bits(dst), as_plain_bits(dst))


_plans = Plans(_plan)
