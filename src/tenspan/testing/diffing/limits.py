"""How far a tensor may be from the expected one."""

import functools
from typing import NamedTuple

from tenspan._core.dtype import DType, as_dtype, float32
from tenspan.ops.comparison.tolerances import EXACT, choose_tolerance

# An output of zeros has a relative error of 1, and must fail even where the format is very coarse.
LOOSEST = 0.9
BASELINE_FACTOR = 2


class Figures(NamedTuple):
    """Relative L2 errors, or limits on them: `rel_l2`, `worst_row` and `worst_column`."""

    rel_l2: float
    worst_row: float
    worst_column: float

    def _beyond(self, limits: "Figures") -> list[str]:
        """The names of the figures that are not within `limits`."""
        each = zip(self._fields, self, limits, strict=True)
        return [name for name, figure, limit in each if not figure <= limit]


IN_EPS = Figures(4, 8, 32)


@functools.cache
def eps_of(dtype: DType) -> float:
    """The step from 1 to the next value; 0 for the types that `compare` holds exactly."""
    if choose_tolerance(dtype, dtype, None, None) == EXACT:
        return 0.0
    if dtype._in_numpy:
        from numpy import finfo
    else:
        from ml_dtypes import finfo  # type: ignore[assignment]
    return float(finfo(dtype._numpy).eps)


def as_precision(spec: object) -> DType:
    dtype: DType = as_dtype(spec)
    if not eps_of(dtype):
        raise ValueError(
            f"the precision must be a float type of 8 bits or more with a mantissa, not {dtype}; "
            "for a quantised engine, give an honest run of it as the baseline"
        )
    return dtype


def coarser(first: DType, second: DType) -> DType:
    return max(first, second, key=eps_of)


@functools.lru_cache
def for_precision(dtype: DType, slack: float = 1) -> Figures:
    return Figures(*(min(slack * factor * eps_of(dtype), LOOSEST) for factor in IN_EPS))


@functools.lru_cache
def for_dtypes(actual: DType, expected: DType, precision: DType | None, slack: float) -> Figures:
    # Token ids and masks carry no rounding, whatever the engine computes in.
    is_rounded = all(dtype._category in ("float", "complex") for dtype in (actual, expected))
    return for_precision(
        precision if precision and is_rounded else coarser(actual, expected), slack
    )


def for_baseline(honest: Figures, stored: DType, slack: float) -> Figures:
    # An honest run may be exact by luck, so float32's own rounding is always allowed.
    floors = for_precision(min(stored, float32, key=eps_of))
    each = zip(honest, floors, strict=True)
    whole, row, column = (slack * max(BASELINE_FACTOR * error, floor) for error, floor in each)
    return Figures(min(whole, LOOSEST), row, column)
