"""Sharing memory with JAX."""

import sys
from typing import TYPE_CHECKING

from tenspan._core.handle import Handle
from tenspan.interop.dlpack import CPU, Offer, plain_device
from tenspan.interop.handoff import prepare, refusal, writable_obstacle
from tenspan.interop.with_numpy import to_numpy

if TYPE_CHECKING:
    import jax

_WIDE_DTYPES = ("int64", "uint64", "float64", "complex128")


def is_jax_array(candidate: object) -> bool:
    """JAX's arrays are immutable, though its capsules do not say so."""
    return isinstance(candidate, getattr(sys.modules.get("jax"), "Array", ()))


def to_jax(t: Handle, copy: bool, readonly_ok: bool, stream: object) -> "jax.Array":
    import jax

    device = plain_device(t)
    if copy and t.dtype.bits == 4:
        target = jax.devices("cpu" if device[0] == CPU else "cuda")[device[1]]
        return jax.device_put(to_numpy(t, copy=True, stream=stream), target)
    t = prepare(t, copy, stream)
    wide_ok = copy or jax.config.jax_enable_x64
    if obstacle := _obstacle(t, device[0] == CPU, wide_ok):
        raise refusal("JAX", f"{obstacle}; pass copy=True for a copy")
    if obstacle := writable_obstacle(t, readonly_ok):  # it overwrites what is donated
        raise refusal("JAX", obstacle)
    t._storage.validate()  # Its error is a RuntimeError too.
    try:
        with jax.enable_x64(bool(wide_ok)):
            return jax.dlpack.from_dlpack(Offer(t, device), copy=False)
    except RuntimeError as error:
        raise refusal("JAX", f"{error} (call to('cpu') if it has no GPU)") from error


def _obstacle(t: Handle, on_cpu: bool, wide_ok: bool) -> str | None:
    alignment = 64 if on_cpu else 16
    if t.dtype.bits == 4:
        return f"it cannot import packed {t.dtype}"
    if t.dtype.name in _WIDE_DTYPES and not wide_ok:
        return f"it would narrow {t.dtype} to 32 bits, unless jax_enable_x64 is set"
    if not t.permute(sorted(range(t.ndim), key=lambda axis: -t.strides[axis])).is_contiguous:
        return f"it cannot take the gaps, repeats or reversals in the strides {t.strides}"
    if t.ptr % alignment:
        return f"it needs {alignment}-byte alignment, which the address {t.ptr:#x} lacks"
    return None
