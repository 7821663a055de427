"""Sharing memory with Paddle."""

from typing import TYPE_CHECKING

from tenspan._core.handle import Handle
from tenspan.interop.dlpack import CUDA, Offer, plain_device
from tenspan.interop.handoff import prepare, refusal, writable_obstacle

if TYPE_CHECKING:
    import paddle

_MAX_RANK = 9
# It would take uint16 for bfloat16, and refuses the others.
_MISSING_DTYPES = ("uint16", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")


def to_paddle(t: Handle, copy: bool, readonly_ok: bool, stream: object) -> "paddle.Tensor":
    import paddle

    t = prepare(t, copy, stream)
    has_cuda = paddle.is_compiled_with_cuda()
    if obstacle := _obstacle(t, has_cuda) or writable_obstacle(t, readonly_ok):
        raise refusal("Paddle", obstacle)
    return paddle.from_dlpack(Offer(t, plain_device(t)))


def _obstacle(t: Handle, has_cuda: bool) -> str | None:
    if t.dtype.name in _MISSING_DTYPES or t.dtype.bits == 4:
        return f"it has no {t.dtype}, even for a copy (use astype())"
    if t.ndim > _MAX_RANK:
        return f"its rank is at most {_MAX_RANK}, not {t.ndim} (use reshape())"
    if plain_device(t)[0] == CUDA and not has_cuda:
        return f"this build of it cannot use memory on {t.device} (call to('cpu'))"
    return None
