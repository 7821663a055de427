"""How large a tensor's errors may be, and what is wrong with one whose errors are larger."""

import functools
import math
from typing import NamedTuple

from tenspan._core.dtype import DType, as_dtype, float32
from tenspan.ops.comparison.report import unravel
from tenspan.ops.comparison.tolerances import EXACT, choose_tolerance
from tenspan.ops.tally import Tally
from tenspan.testing.diffing.errors import MAX_CHOICES, OUTLIER_RATIO, Errors, RelativeErrors
from tenspan.testing.diffing.extremes import FEW_VALUES, GROSS, Extremes
from tenspan.testing.diffing.names import names_experts, names_logits
from tenspan.testing.precisions import PRECISIONS

LIMITS_IN_EPS = RelativeErrors(4, 8, 32)
# Sums of float32 in another order differ by many steps, since nothing rounds their errors away.
SUMMED_STEPS = 128
# With fewer rows than this, a column is so few elements that its error varies widely.
FULL_COLUMN = 9
STEADY_ROWS = 8  # With fewer rows, the median is no steadier than the rest.
_MOVED_OFFSET = 0.25  # Rounding has moved the offset of logits by less than this share.
FINE = 1e-4  # Errors this small are float32's, at which two experts hardly ever tie.
UNRELATED = 0.7  # A row that is this far off has little to do with the expected one.
ALONE_SHARE = 0.9  # An element is off alone if it has this share of the error's norm.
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
    is_doubtful: bool = False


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


def summed_eps(dtype: DType) -> float:
    """The eps by which the errors of a correct engine in `dtype` are measured."""
    return eps_of(dtype) * (SUMMED_STEPS if 0 < eps_of(dtype) <= eps_of(float32) else 1)


def as_precision(spec: object) -> DType:
    named = PRECISIONS.get(spec) if isinstance(spec, str) else None
    if named is not None and named.weights:
        raise ValueError(
            f"two dumps cannot show how {spec} rounds: use replay, which has the model, or give a "
            "correct run of that engine as the baseline"
        )
    dtype: DType = as_dtype(spec if named is None else named.dtype)
    if not eps_of(dtype):
        raise ValueError(
            f"the precision must be a float type of 8 bits or more with a mantissa, not {dtype}; "
            "for a quantised engine, give a correct run of it as the baseline"
        )
    return dtype


def as_slack(slack: float) -> float:
    if not 0 < slack < math.inf:
        raise ValueError(f"slack is {slack}; it multiplies the limits, so pass a number above 0")
    return float(slack)


def _in_eps(eps: float, rows: int) -> RelativeErrors:
    whole, row, column = (factor * eps for factor in LIMITS_IN_EPS)
    column *= math.sqrt(max(FULL_COLUMN / rows, 1))
    return RelativeErrors(*(min(limit, MAX_LIMIT) for limit in (whole, row, column)))


def rounding_dtype(errors: Errors, precision: DType | None) -> DType:
    # Token ids and masks carry no rounding, whatever the engine computes in.
    dtypes = errors.actual_dtype, errors.expected_dtype
    is_rounded = all(dtype._category in ("float", "complex") for dtype in dtypes)
    return precision if precision and is_rounded else coarser_dtype(errors)


def for_dtype(errors: Errors, dtype: DType, slack: float) -> RelativeErrors:
    return _in_eps(slack * summed_eps(dtype), len(errors.live_rows))


def extremes_for_baseline(baseline: Extremes, factor: float, least_margin: float = 0.0) -> Extremes:
    return Extremes(
        outlier=factor * baseline.outlier,
        median_margin=max(factor * baseline.median_margin, least_margin),
        centred=factor * baseline.centred,
    )


def coarser_dtype(errors: Errors) -> DType:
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
                f"{len(errors.live_rows):,} rows"
            )
    if found.centred > max(row_limit / LIMITS_IN_EPS.worst_row, allowed.centred):
        return f"row {found.centred_row} has kept its offset, but not the values on top of it"
    return _outlier_problem(errors, max(OUTLIER_RATIO * row_limit, allowed.outlier))


def lone_element_problem(errors: Errors, dtype: DType, slack: float) -> str | None:
    """Another order of sums moves every element, so it is no excuse for one that is off alone."""
    limit = slack * OUTLIER_RATIO * LIMITS_IN_EPS.worst_row * eps_of(dtype)
    is_alone = errors.tally.max_abs_error > ALONE_SHARE * errors.tally.error_norm
    return _outlier_problem(errors, limit) if is_alone else None


def drift_problem(errors: Errors, limits: RelativeErrors) -> str | None:
    """An offset swells the norms, so logits on one can be far off within all the limits."""
    found, eps = errors.extremes, limits.worst_row / LIMITS_IN_EPS.worst_row
    if not found.drift > eps:
        return None
    return f"row {found.drift_row} is within its limits only because it lies on a large offset"


def _outlier_problem(errors: Errors, limit: float) -> str | None:
    found = errors.extremes
    if found.outlier <= limit:
        return None
    place = unravel(found.outlier_index, errors.shape)
    return f"element {place} is {percent(found.outlier)} off, over its limit of {percent(limit)}"


def nonfinite_problem(tally: Tally) -> str | None:
    if tally.nan_pairs:
        both = f", {tally.both_nan_pairs:,} on both sides" if tally.both_nan_pairs else ""
        return f"NaN in {tally.nan_pairs:,} of its elements{both}"
    if tally.nonfinite_mismatches:
        return f"an infinity that does not match in {tally.nonfinite_mismatches:,} of its elements"
    return None


def percent(ratio: float) -> str:
    """As a percentage, unless that would need an exponent."""
    if not math.isfinite(ratio):
        return str(ratio)
    if 0 < ratio < 1e-5 or ratio >= 1e4:
        return f"{ratio:.1e}"
    return f"{100 * ratio:,.0f}%" if ratio >= 1 else f"{100 * ratio:.3g}%"


def are_best_scores(name: str, errors: Errors) -> bool:
    """Whether each row may hold only a step's few best logits or log-probs."""
    return names_logits(name) and not names_experts(name) and errors.shape[-1:] <= (MAX_CHOICES,)


def are_few_and_close(name: str, errors: Errors) -> bool:
    """Whether a row's few best logits, or a few lone scores, are off as rounding can make them.

    A score near 0 can have any relative error, and logits move with their row's offset.
    """
    are_few = are_best_scores(name, errors) or math.prod(errors.shape) < FEW_VALUES
    return are_few and (errors.tally.max_abs_error < GROSS or errors.rel_l2 < _MOVED_OFFSET)
