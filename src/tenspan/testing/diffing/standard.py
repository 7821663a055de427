"""Which limits a diff applies, by the options that it was given."""

import math
from dataclasses import dataclass

from tenspan._core.dtype import DType, float32
from tenspan.ops.comparison.tolerances import Tolerance, choose_tolerance
from tenspan.testing.diffing import limits
from tenspan.testing.diffing.limits import Figures


@dataclass(frozen=True, slots=True)
class Standard:
    """What a pair is held to: the first of three that is given, or else its coarser dtype."""

    tolerance: Tolerance | None = None
    honest: Figures | None = None
    precision: DType | None = None
    slack: float = 1  # multiplies the limits of all but a tolerance

    def limits_for(self, actual: DType, expected: DType) -> Figures | None:
        if self.tolerance is not None:
            return None
        if self.honest is not None:
            return limits.for_baseline(self.honest, limits.coarser(actual, expected), self.slack)
        return limits.for_dtypes(actual, expected, self.precision, self.slack)

    def in_words(self, baseline_label: str | None) -> str:
        if self.tolerance is not None:
            atol, rtol = self.tolerance
            return f"every element within atol={atol:g}, rtol={rtol:g}"
        if baseline_label is not None:
            return f"{self.slack * limits.BASELINE_FACTOR:g} times the errors of {baseline_label}"
        whole, row, column = (f"{self.slack * factor:g}" for factor in limits.IN_EPS)
        source = self.precision or "the coarser dtype"
        return f"{whole}, {row} and {column} times the eps of {source}"


def standard_for(
    atol: float | None, rtol: float | None, precision: object, slack: float, has_baseline: bool
) -> Standard:
    if not 0 < slack < math.inf:
        raise ValueError(f"slack is {slack}; it multiplies the limits, so pass a number above 0")
    if atol is None and rtol is None:
        dtype = None if precision is None else limits.as_precision(precision)
        return Standard(precision=dtype, slack=float(slack))
    if has_baseline or precision is not None or slack != 1:
        raise ValueError(
            "atol and rtol replace the limits that baseline, precision and slack set; drop one kind"
        )
    return Standard(tolerance=choose_tolerance(float32, float32, atol, rtol))
