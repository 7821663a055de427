"""Writing one value, or a broadcast tensor, to every element."""

from tenspan._core import dtype
from tenspan._core.allocate import empty
from tenspan._core.handle import Handle
from tenspan._core.ordering import stream_for
from tenspan.ops.copy import copy_into, require_writable
from tenspan.ops.direct import copy_on_cpu
from tenspan.ops.placement import runs_on_gpu

_WIDEST_ELEMENT = 16


def assign(dst: Handle, value: Handle, stream: object = None) -> None:
    """Writes `value`, broadcast by NumPy's rules for assignment."""
    require_writable(dst)
    while value.ndim > dst.ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    spread = value.broadcast_to(dst.shape)
    if value.size == 1 and value.device.kind == "cpu":
        element = _zero_bytes()
        copy_on_cpu(element.view(dst.dtype)[:1], value.reshape(1))
        _repeat(dst, element, stream)
    else:
        copy_into(dst, spread, stream=stream)


def clear_new(t: Handle, stream: object = None) -> None:
    """Sets every bit of a tensor from `empty` to zero, unless the system already has."""
    block = t._storage._resource
    if t.size and not block.zeroed:
        _repeat(t, _zero_bytes(), stream)


def _zero_bytes() -> Handle:
    zeros = empty(_WIDEST_ELEMENT, dtype.uint8)
    memoryview(zeros)[:] = bytes(_WIDEST_ELEMENT)
    return zeros


def _repeat(dst: Handle, element: Handle, stream: object) -> None:
    """Fills `dst` with the element whose bytes start `element`."""
    if dst.size == 0:
        return
    if runs_on_gpu(dst):
        from tenspan.ops.gpu.fill import fill

        pattern = bytes(memoryview(element)[: max(dst.dtype.bits // 8, 1)])
        fill(dst, pattern, stream_for(stream, dst))
    else:
        copy_on_cpu(dst, element.view(dst.dtype)._restride(dst.shape, (0,) * dst.ndim))
