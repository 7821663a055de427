"""Raising each element of a tensor, which is the caller's private handle, to one power."""

from tenspan._core.access cimport wait_on_host
from tenspan._core.allocate cimport allocate_like
from tenspan.ops.cpu.kernels cimport power as power_on_cpu
from tenspan.ops.placement cimport gpu_takes, kind_bit

import numbers
from typing import SupportsFloat

from tenspan._core.failing import drop_views
from tenspan._core.ordering import stream_for


cpdef Handle power(Handle t, exponent, stream=None):
    """A new tensor of `t`'s dtype and device. Floats are rounded once; integers wrap."""
    exponent = as_number(exponent)
    if t.element._category in ("float", "complex"):
        exponent = float(exponent)
    else:
        exponent = whole_exponent(exponent, t.element.name)

    cdef Handle result = allocate_like(t, t.storage.device, t.element, stream)
    if t.count == 0:
        return result
    if not gpu_takes(kind_bit(t)):
        wait_on_host(t.storage, False)
        wait_on_host(result.storage, True)
        power_on_cpu(result, t, exponent)
        return result

    from tenspan.ops.gpu import power as gpu

    try:
        gpu.power(result, t, exponent, stream_for(stream, t))
    except BaseException as error:
        drop_views(error)
        raise
    return result


cdef as_number(exponent):
    if type(exponent) is int or type(exponent) is float:  # the abstract classes are slow to ask
        return exponent
    if isinstance(exponent, numbers.Integral):
        return int(exponent)
    # NumPy's complex scalars would give their real part to float(), and its arrays their only item.
    is_complex = isinstance(exponent, numbers.Complex) and not isinstance(exponent, numbers.Real)
    if is_complex or getattr(exponent, "ndim", 0) != 0 or not isinstance(exponent, SupportsFloat):
        raise TypeError(f"the exponent must be one real number, not a {type(exponent).__name__}")
    return float(exponent)


cdef whole_exponent(exponent, str dtype_name):
    if not (exponent >= 0 and exponent % 1 == 0):
        raise ValueError(
            f"cannot raise {dtype_name} elements to the power {exponent}: the results would not be "
            "integers; cast to a float dtype with astype first"
        )
    # Modulo 2⁶⁴, even bases give 0 from the 64th power on, and odd ones repeat every 2⁶².
    whole = int(exponent)
    return whole if whole < 64 else 64 + (whole - 64) % 0x4000_0000_0000_0000
