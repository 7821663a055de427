"""How far apart two elements may be."""

import math
import sys
from typing import NamedTuple

from tenspan._core.dtype import DType
from tenspan.ops.tally import Tally


class Tolerance(NamedTuple):
    """An element passes when |actual − expected| ≤ atol + rtol·|expected|."""

    atol: float
    rtol: float

    @property
    def finite_rtol(self) -> float:
        """What multiplies |expected|: an infinite `rtol` would make a NaN of a zero reference."""
        return min(self.rtol, sys.float_info.max)


class DefaultTolerance(Tolerance):
    """A tolerance that the caller did not choose for the data, so `atol` may dwarf every value."""

    underflow: float  # The dtype explains an error up to this size, however small the value is.

    def hides_gross_error(self, tally: Tally, count: int) -> bool:
        """Whether the `count` values are so small that zeros would pass, and yet disagree."""
        if tally.passing_atol <= self.underflow:
            return False
        largest_passing_norm = math.sqrt(count) * self.atol / (1 - self.rtol)
        if tally.expected_norm == 0:
            return tally.error_norm > MAX_RESIDUE * largest_passing_norm
        is_gross = tally.error_norm > (GROSS_ERROR + self.rtol) * tally.expected_norm
        return is_gross and tally.expected_norm <= largest_passing_norm


def _default(atol: float, rtol: float, underflow: float) -> DefaultTolerance:
    tolerance = DefaultTolerance(atol, rtol)
    tolerance.underflow = underflow
    return tolerance


EXACT = Tolerance(0.0, 0.0)
LOGITS_TOLERANCE = Tolerance(1e-2, 1e-3)

GROSS_ERROR = 0.25  # This is a relative L2 error.
# A reference of zeros gives no relative error, and a correct difference leaves some rounding there.
MAX_RESIDUE = 0.1  # This is a share of `atol`.

# Finest first: of two dtypes, the later one decides. Integers and bools round nothing, so they
# leave the choice to the other side, and are exact among themselves.
_DEFAULTS = {
    # These are torch.testing's tolerances. GPUs may flush subnormals to zero, except float16's.
    "float64": _default(1e-7, 1e-7, underflow=2.0**-1022),
    "complex128": _default(1e-7, 1e-7, underflow=2.0**-1021),
    "float32": _default(1e-5, 1.3e-6, underflow=2.0**-126),
    "complex64": _default(1e-5, 1.3e-6, underflow=2.0**-125),
    "float16": _default(1e-5, 1e-3, underflow=2.0**-24),
    "bfloat16": _default(1e-5, 1.6e-2, underflow=2.0**-126),
    # These allow one step of the format, among its subnormals and above them.
    "float8_e4m3fnuz": _default(2.0**-10, 2.0**-3, underflow=2.0**-11),
    "float8_e4m3fn": _default(2.0**-9, 2.0**-3, underflow=2.0**-10),
    "float8_e5m2fnuz": _default(2.0**-17, 2.0**-2, underflow=2.0**-18),
    "float8_e5m2": _default(2.0**-16, 2.0**-2, underflow=2.0**-17),
    # One step of these would let nearly anything pass.
    "float4_e2m1fn": EXACT,
    "float8_e8m0fnu": EXACT,
}
# bfloat16 has the coarser steps, but float16 underflows first.
_HALF_AGAINST_BFLOAT16 = _default(*_DEFAULTS["bfloat16"], underflow=2.0**-24)
_COARSENESS = {name: place for place, name in enumerate(_DEFAULTS)}


def choose_tolerance(
    actual: DType, expected: DType, atol: float | None, rtol: float | None
) -> Tolerance:
    """What the caller gave, a missing half being 0; with neither, the coarser dtype's default."""
    if atol is None and rtol is None:
        first, second = actual.name, expected.name
        coarser = first if _COARSENESS.get(first, -1) > _COARSENESS.get(second, -1) else second
        if {first, second} == {"float16", "bfloat16"}:
            return _HALF_AGAINST_BFLOAT16
        return _DEFAULTS.get(coarser, EXACT)
    return Tolerance(
        0.0 if atol is None else checked_limit("atol", atol),
        0.0 if rtol is None else checked_limit("rtol", rtol),
    )


def choose_logits_tolerance(
    actual: DType, expected: DType, atol: float | None, rtol: float | None
) -> Tolerance:
    # Only the signature's own default is this very object, and not an equal number that was passed.
    if atol is not LOGITS_TOLERANCE.atol or rtol is not LOGITS_TOLERANCE.rtol:
        return choose_tolerance(actual, expected, atol, rtol)
    of_dtypes = choose_tolerance(actual, expected, None, None)
    return _default(*LOGITS_TOLERANCE, underflow=getattr(of_dtypes, "underflow", 0.0))


def checked_limit(name: str, value: float) -> float:
    """`value` as a float, if it can serve as an upper limit."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    limit = float(value)
    if not limit >= 0:
        raise ValueError(f"{name} is {value}, which no error can be within: pass 0 or more")
    return limit
