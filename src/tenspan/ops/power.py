"""Raising each element of a tensor to one power."""

import numbers
from typing import SupportsFloat

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access, stream_for
from tenspan.ops.copy import first_use
from tenspan.ops.cpu import kernels
from tenspan.ops.placement import runs_on_gpu


def power(t: Handle, exponent: float, stream: object = None) -> Handle:
    """A new tensor of `t`'s dtype and device. Floats are rounded once; integers wrap."""
    exponent = _as_number(exponent)
    if t.dtype._category in ("float", "complex"):
        exponent = float(exponent)
    else:
        exponent = _whole_exponent(exponent, t.dtype)

    result = empty(t.shape, t.dtype, device=t.device, stream=first_use(stream))
    result._set_layout(t.layout)
    if t.size == 0:
        return result
    if runs_on_gpu(result, t):
        from tenspan.ops.gpu import power as gpu

        gpu.power(result, t, exponent, stream_for(stream, t))
    else:
        host_access(t)
        host_access(result, write=True)
        kernels.power(result, t, exponent)
    return result


def _as_number(exponent: object) -> float:
    if isinstance(exponent, numbers.Integral):
        return int(exponent)
    # NumPy's complex scalars would give their real part to float(), and its arrays their only item.
    is_complex = isinstance(exponent, numbers.Complex) and not isinstance(exponent, numbers.Real)
    if is_complex or getattr(exponent, "ndim", 0) != 0 or not isinstance(exponent, SupportsFloat):
        raise TypeError(f"the exponent must be one real number, not a {type(exponent).__name__}")
    return float(exponent)


def _whole_exponent(exponent: float, dtype: DType) -> int:
    if not (exponent >= 0 and exponent % 1 == 0):
        raise ValueError(
            f"cannot raise {dtype.name} elements to the power {exponent}: the results would not be "
            "integers; cast to a float dtype with astype first"
        )
    # Modulo 2⁶⁴, even bases give 0 from the 64th power on, and odd ones repeat every 2⁶².
    whole = int(exponent)
    return whole if whole < 64 else 64 + (whole - 64) % 2**62
