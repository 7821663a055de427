"""How large a tensor's errors may be, and what is wrong with one whose errors are larger."""

import functools
import math
from typing import NamedTuple

from tenspan._core.dtype import DType, as_dtype, float32
from tenspan.ops.comparison.report import unravel
from tenspan.ops.comparison.tolerances import EXACT, choose_tolerance
from tenspan.ops.tally import Tally
from tenspan.testing.diffing.errors import OUTLIER_RATIO, Errors, RelativeErrors
from tenspan.testing.diffing.extremes import Extremes

LIMITS_IN_EPS = RelativeErrors(4, 8, 32)
BASELINE_FACTOR = 2
# An output of zeros has a relative error of 1, and must fail even where the format is very coarse.
MAX_LIMIT = 0.9
# Where most rows change their top, the more they are, the less chance explains. So their margin may
# be the limit on a row divided by their number, but by no more than this.
MAX_MARGIN_DIVISOR = 16

LABELS = {"rel_l2": "rel L2", "worst_row": "worst row", "worst_column": "worst column"}
_NO_EXTREMES = Extremes()


class Judgement(NamedTuple):
    """The fields of a `TensorDiff` that depend on the limits."""

    problem: str | None
    limits: RelativeErrors | None = None
    exceeded: tuple[str, ...] = ()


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
            "for a quantised engine, give a correct run of it as the baseline"
        )
    return dtype


def for_precision(dtype: DType, slack: float = 1) -> RelativeErrors:
    limits = (min(slack * factor * eps_of(dtype), MAX_LIMIT) for factor in LIMITS_IN_EPS)
    return RelativeErrors(*limits)


def for_dtypes(errors: Errors, precision: DType | None, slack: float) -> RelativeErrors:
    # Token ids and masks carry no rounding, whatever the engine computes in.
    dtypes = errors.actual_dtype, errors.expected_dtype
    is_rounded = all(dtype._category in ("float", "complex") for dtype in dtypes)
    return for_precision(precision if precision and is_rounded else _coarser_dtype(errors), slack)


def for_baseline(errors: Errors, baseline: RelativeErrors, slack: float) -> RelativeErrors:
    # A correct run may be exact by luck, so float32's own rounding is always allowed.
    floors = for_precision(min(_coarser_dtype(errors), float32, key=eps_of))
    each = zip(baseline, floors, strict=True)
    whole, row, column = (slack * max(BASELINE_FACTOR * error, floor) for error, floor in each)
    return RelativeErrors(min(whole, MAX_LIMIT), row, column)


def extremes_for_baseline(baseline: Extremes, slack: float) -> Extremes:
    factor = slack * BASELINE_FACTOR
    return Extremes(
        outlier=factor * baseline.outlier,
        median_margin=factor * baseline.median_margin,
        centred=factor * baseline.centred,
    )


def _coarser_dtype(errors: Errors) -> DType:
    return max(errors.actual_dtype, errors.expected_dtype, key=eps_of)


def judge(errors: Errors, limits: RelativeErrors, allowed: Extremes = _NO_EXTREMES) -> Judgement:
    """Extremes have limits that follow from the one on a row, or are those `allowed` if larger."""
    each = zip(RelativeErrors._fields, errors.relative, limits, strict=True)
    exceeded = tuple(name for name, error, limit in each if not error <= limit)
    problem = nonfinite_problem(errors.tally)
    if problem is None and not any(limits):
        problem = "not exactly equal" if errors.tally.max_abs_error else None
    elif problem is None and exceeded:
        error, limit = (percent(getattr(side, exceeded[0])) for side in (errors.relative, limits))
        problem = f"{LABELS[exceeded[0]]} is {error}, over its limit of {limit}"
    elif problem is None:
        problem = _extreme_problem(errors, limits.worst_row, allowed)
    return Judgement(problem, limits, exceeded)


def _extreme_problem(errors: Errors, row_limit: float, allowed: Extremes) -> str | None:
    found = errors.extremes
    if found.distinct_changes:
        limit = row_limit / min(found.distinct_changes, MAX_MARGIN_DIVISOR)
        if found.median_margin > max(limit, allowed.median_margin):
            return (
                f"the largest value, or top token, is another one in {found.changed_tops:,} of "
                f"{len(errors.by_row):,} rows"
            )
    if found.centred > max(row_limit / LIMITS_IN_EPS.worst_row, allowed.centred):
        return f"row {found.centred_row} has kept its offset, but not the values on top of it"
    if found.outlier > (limit := max(OUTLIER_RATIO * row_limit, allowed.outlier)):
        place = unravel(found.outlier_index, errors.shape)
        return (
            f"element {place} is {percent(found.outlier)} off, over its limit of {percent(limit)}"
        )
    return None


def nonfinite_problem(tally: Tally) -> str | None:
    if tally.nan_pairs:
        both = f", {tally.both_nan_pairs:,} on both sides" if tally.both_nan_pairs else ""
        return f"NaN in {tally.nan_pairs:,} of its elements{both}"
    if tally.nonfinite_mismatches:
        return f"an infinity that does not match in {tally.nonfinite_mismatches:,} of its elements"
    return None


def percent(ratio: float) -> str:
    if not math.isfinite(ratio):
        return str(ratio)
    return f"{100 * ratio:,.0f}%" if 1 <= ratio < 1e4 else f"{100 * ratio:.3g}%"
