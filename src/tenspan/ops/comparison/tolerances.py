"""How far apart two elements may be."""

import sys
from typing import NamedTuple

from tenspan._core.dtype import DType


class Tolerance(NamedTuple):
    """An element passes when |actual − expected| ≤ atol + rtol·|expected|."""

    atol: float
    rtol: float

    @property
    def finite_rtol(self) -> float:
        """What multiplies |expected|: an infinite `rtol` would make a NaN of a zero reference."""
        return min(self.rtol, sys.float_info.max)


EXACT = Tolerance(0.0, 0.0)
LOGITS_TOLERANCE = Tolerance(1e-2, 1e-3)

# Finest first: of two dtypes, the later one decides. Integers and bools round nothing, so they
# leave the choice to the other side, and are exact among themselves.
_DEFAULTS = {
    # torch.testing's values.
    "float64": Tolerance(1e-7, 1e-7),
    "complex128": Tolerance(1e-7, 1e-7),
    "float32": Tolerance(1e-5, 1.3e-6),
    "complex64": Tolerance(1e-5, 1.3e-6),
    "float16": Tolerance(1e-5, 1e-3),
    "bfloat16": Tolerance(1e-5, 1.6e-2),
    # One step of the format: among its subnormals, and above them.
    "float8_e4m3fnuz": Tolerance(2.0**-10, 2.0**-3),
    "float8_e4m3fn": Tolerance(2.0**-9, 2.0**-3),
    "float8_e5m2fnuz": Tolerance(2.0**-17, 2.0**-2),
    "float8_e5m2": Tolerance(2.0**-16, 2.0**-2),
    # One step of these would let nearly anything pass.
    "float4_e2m1fn": EXACT,
    "float8_e8m0fnu": EXACT,
}
_COARSENESS = {name: place for place, name in enumerate(_DEFAULTS)}


def choose_tolerance(
    actual: DType, expected: DType, atol: float | None, rtol: float | None
) -> Tolerance:
    """What the caller gave, a missing half being 0; with neither, the coarser dtype's default."""
    if atol is None and rtol is None:
        first, second = actual.name, expected.name
        coarser = first if _COARSENESS.get(first, -1) > _COARSENESS.get(second, -1) else second
        return _DEFAULTS.get(coarser, EXACT)
    return Tolerance(
        0.0 if atol is None else checked_limit("atol", atol),
        0.0 if rtol is None else checked_limit("rtol", rtol),
    )


def checked_limit(name: str, value: float) -> float:
    """`value` as a float, if it can serve as an upper limit."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    limit = float(value)
    if not limit >= 0:
        raise ValueError(f"{name} is {value}, which no error can be within: pass 0 or more")
    return limit
