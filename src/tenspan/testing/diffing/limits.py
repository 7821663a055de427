"""How large a tensor's errors may be, and what is wrong with one whose errors are larger."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tenspan._core.dtype import DType, as_dtype, float32
from tenspan.ops.comparison.report import unravel
from tenspan.ops.comparison.tolerances import EXACT, choose_tolerance
from tenspan.ops.tally import Tally
from tenspan.testing.diffing.errors import OUTLIER_RATIO, Errors, RelativeErrors
from tenspan.testing.diffing.extremes import Extremes
from tenspan.testing.precisions import PRECISIONS

LIMITS_IN_EPS = RelativeErrors(4, 8, 32)
# Sums of float32 in another order differ by many steps, since nothing rounds their errors away.
SUMMED_STEPS = 128
# With fewer rows than this, a column is so few elements that its error varies widely.
FULL_COLUMN = 9
SETTLED_COLUMN = 16
STEADY_ROWS = 8  # With fewer rows, the median is no steadier than the rest.
FINE = 1e-4  # Errors this small are float32's, at which two experts hardly ever tie.
UNRELATED = 0.7  # A row that is this far off has little to do with the expected one.
ALONE_SHARE = 0.9  # An element is off alone if it has this share of the error's norm.
BASELINE_FACTOR, FEW_ROWS_FACTOR = 2, 3
WORST_FACTOR = 4  # The worst row or column of one correct run can have 3.4 times another's error.
WILD_FACTOR = 6  # A wild row has this many times the median error.
FEW_ROWS_LUCK = 2  # A baseline's few rows may be this much closer still, by luck.
MAX_CHANGED_CHOICES = 0.5  # No correct run chooses other experts more often than this.
SPARE_CHOICES = 2  # So many more may differ by chance.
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
    return precision if precision and is_rounded else _coarser_dtype(errors)


def for_dtype(errors: Errors, dtype: DType, slack: float) -> RelativeErrors:
    return _in_eps(slack * summed_eps(dtype), len(errors.live_rows))


def is_off_in_most_rows(errors: Errors, baseline: Errors, slack: float) -> bool:
    return errors.median_row > slack * BASELINE_FACTOR * baseline.median_row


def for_baseline(errors: Errors, baseline: Errors, slack: float) -> RelativeErrors:
    # A correct run may be exact by luck, so float32's own rounding is always allowed.
    floors = for_dtype(errors, min(_coarser_dtype(errors), float32, key=eps_of), 1)
    # Unless most rows are further off, the whole tensor's error may be that of a few.
    is_general = is_off_in_most_rows(errors, baseline, slack)
    has_few = errors.is_coarse and baseline.independent_rows < FULL_COLUMN
    general = FEW_ROWS_FACTOR if has_few else BASELINE_FACTOR
    factors = general if is_general else WORST_FACTOR, WORST_FACTOR, WORST_FACTOR
    each = zip(factors, baseline.relative, floors, strict=True)
    whole, row, column = (slack * max(factor * error, floor) for factor, error, floor in each)
    if has_few:  # Luck excuses no more than plain rounding does.
        plain = for_dtype(errors, _coarser_dtype(errors), slack).rel_l2
        whole = max(whole, min(FEW_ROWS_LUCK * whole, plain))
    # A column has only one element in each row, so its error takes more rows to settle.
    if errors.is_coarse and baseline.independent_rows < SETTLED_COLUMN:
        column *= FEW_ROWS_LUCK
    return RelativeErrors(min(whole, MAX_LIMIT), max(row, whole * has_few), column)


def extremes_for_baseline(baseline: Extremes, factor: float, least_margin: float = 0.0) -> Extremes:
    return Extremes(
        outlier=factor * baseline.outlier,
        median_margin=max(factor * baseline.median_margin, least_margin),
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


def judge_tame_rows(errors: Errors, baseline: Errors, found: Judgement, slack: float) -> Judgement:
    """A few wild rows of a baseline, such as those of other experts, must not excuse the others."""
    is_tame = baseline.by_row <= WILD_FACTOR * baseline.median_row
    if found.problem or found.limits is None or is_tame.all():
        return found
    factor = BASELINE_FACTOR if baseline.independent_rows >= STEADY_ROWS else WILD_FACTOR
    typical, most = errors.median_row, slack * max(factor * baseline.median_row, FINE)
    if typical > most:
        problem = f"the typical row is {percent(typical)} off, over its limit of {percent(most)}"
        return Judgement(problem, found.limits._replace(rel_l2=most), ("rel_l2",))
    floor = for_dtype(errors, _coarser_dtype(errors), 1).worst_row
    limit = slack * max(WORST_FACTOR * baseline.by_row[is_tame].max(), floor)
    if not (count := np.count_nonzero(errors.by_row[is_tame] > limit)):
        return found
    problem = f"{count:,} of its rows are over {percent(limit)} off, where the baseline's are not"
    return Judgement(problem, found.limits._replace(worst_row=limit), ("worst_row",))


def judge_choices(errors: Errors, baseline: Errors, slack: float) -> Judgement:
    """For integers that differ in a correct run too, as the experts chosen at a near tie do."""
    found, usual = errors.changed_choices or 0.0, baseline.changed_choices or 0.0
    limit = slack * BASELINE_FACTOR * usual + SPARE_CHOICES / math.prod(errors.shape)
    if found <= (limit := min(limit, MAX_CHANGED_CHOICES)):
        return Judgement(None)
    return Judgement(f"{percent(found)} of its choices differ, over the limit of {percent(limit)}")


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
