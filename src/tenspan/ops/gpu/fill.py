"""Filling a tensor on the GPU."""

from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu import elementwise
from tenspan.ops.gpu.layout import VECTOR_BITS, as_plain_bits, locate


def fill(dst: Handle, pattern: bytes, stream: StreamRef) -> None:
    """Queue setting every element to `pattern`: its bytes, or for 4 bits a byte's low nibble."""
    position, operand = locate(dst)
    operand = as_plain_bits(operand)
    plan = elementwise.plan("fill", stream.device.index, dst.shape, operand, operand)
    if operand.bits == 4:
        pattern = bytes([pattern[0] & 0xF])
    with Queued(stream, reads=(), writes=(dst,)):
        plan.run(pattern.ljust(VECTOR_BITS // 8, b"\0"), position, position, stream.handle)
