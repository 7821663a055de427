"""How large a tensor's errors may be, given those of a correct run."""

import math

import numpy as np

from tenspan._core.dtype import float32
from tenspan.testing.diffing.errors import Errors, RelativeErrors
from tenspan.testing.diffing.limits import (
    FINE,
    FULL_COLUMN,
    MAX_LIMIT,
    STEADY_ROWS,
    Judgement,
    coarser_dtype,
    eps_of,
    for_dtype,
    percent,
)

SETTLED_COLUMN = 16
BASELINE_FACTOR, FEW_ROWS_FACTOR = 2, 3
WORST_FACTOR = 4  # The worst row or column of one correct run can have 3.4 times another's error.
SURE_MEDIAN_FACTOR = 3  # A correct port's median row has reached 2.9 times the baseline's.
WILD_FACTOR = 6  # A wild row has this many times the median error.
FEW_ROWS_LUCK = 2  # A baseline's few rows may be this much closer still, by luck.
MAX_CHANGED_CHOICES = 0.5  # No correct run chooses other experts more often than this.
SPARE_CHOICES = 2  # So many more may differ by chance.


def is_off_in_most_rows(errors: Errors, baseline: Errors, slack: float) -> bool:
    return errors.median_row > slack * BASELINE_FACTOR * baseline.median_row


def for_baseline(errors: Errors, baseline: Errors, slack: float) -> RelativeErrors:
    # A correct run may be exact by luck, so float32's own rounding is always allowed.
    floors = for_dtype(errors, min(coarser_dtype(errors), float32, key=eps_of), 1)
    # Unless most rows are further off, the whole tensor's error may be that of a few.
    is_general = is_off_in_most_rows(errors, baseline, slack)
    has_few = errors.is_coarse and baseline.independent_rows < FULL_COLUMN
    general = FEW_ROWS_FACTOR if has_few else BASELINE_FACTOR
    factors = general if is_general else WORST_FACTOR, WORST_FACTOR, WORST_FACTOR
    each = zip(factors, baseline.relative, floors, strict=True)
    whole, row, column = (slack * max(factor * error, floor) for factor, error, floor in each)
    if has_few:  # Luck excuses no more than plain rounding does.
        plain = for_dtype(errors, coarser_dtype(errors), slack).rel_l2
        whole = max(whole, min(FEW_ROWS_LUCK * whole, plain))
    # A column has only one element in each row, so its error takes more rows to settle.
    if errors.is_coarse and baseline.independent_rows < SETTLED_COLUMN:
        column *= FEW_ROWS_LUCK
    return RelativeErrors(min(whole, MAX_LIMIT), max(row, whole * has_few), column)


def judge_tame_rows(errors: Errors, baseline: Errors, found: Judgement, slack: float) -> Judgement:
    """The worst rows of a baseline, such as those of other experts, must not excuse the others."""
    is_tame = baseline.by_row <= WILD_FACTOR * baseline.median_row
    is_steady, has_wild = baseline.independent_rows >= STEADY_ROWS, not is_tame.all()
    if found.problem or found.limits is None or not (is_steady or has_wild):
        return found
    factor = BASELINE_FACTOR if is_steady else WILD_FACTOR
    typical, most = errors.median_row, slack * max(factor * baseline.median_row, FINE)
    if typical > most:
        problem = f"the typical row is {percent(typical)} off, over its limit of {percent(most)}"
        is_near = typical <= slack * SURE_MEDIAN_FACTOR * baseline.median_row
        return Judgement(problem, found.limits._replace(rel_l2=most), ("rel_l2",), is_near)
    if not has_wild:
        return found
    floor = for_dtype(errors, coarser_dtype(errors), 1).worst_row
    limit = slack * max(WORST_FACTOR * baseline.by_row[is_tame].max(), floor)
    if not (count := np.count_nonzero(errors.by_row[is_tame] > limit)):
        return found
    problem = f"{count:,} of its rows are over {percent(limit)} off, where the baseline's are not"
    return Judgement(problem, found.limits._replace(worst_row=limit), ("worst_row",))


def judge_lost_rows(errors: Errors, baseline: Errors, found: Judgement) -> Judgement:
    """One noisy row of a baseline can widen the limit on a row so far that zeros would pass."""
    is_lost = (errors.by_row > MAX_LIMIT) & (baseline.by_row < MAX_LIMIT / WORST_FACTOR)
    if found.problem or found.limits is None or not is_lost.any():
        return found
    problem = f"{is_lost.sum():,} of its rows are over {percent(MAX_LIMIT)} off"
    return Judgement(problem, found.limits._replace(worst_row=MAX_LIMIT), ("worst_row",), True)


def judge_ids(rows_of_scores: int, errors: Errors) -> Judgement:
    """Rounded scores may choose other ids at a near tie, so a baseline's ids set no limit."""
    if not errors.tally.max_abs_error and not errors.tally.nonfinite_mismatches:
        return Judgement(None)
    are_most = (errors.changed_choices or 0.0) > MAX_CHANGED_CHOICES
    # Other ids may be a whole output, in which one near tie changes all the later tokens.
    follow_scores = rows_of_scores in (math.prod(errors.shape), math.prod(errors.shape[:-1]))
    is_sure = are_most and follow_scores and rows_of_scores >= STEADY_ROWS
    return Judgement("not exactly equal", is_doubtful=not is_sure)


def judge_choices(errors: Errors, baseline: Errors, slack: float) -> Judgement:
    """For integers that differ in a correct run too, as the experts chosen at a near tie do."""
    found, usual = errors.changed_choices or 0.0, baseline.changed_choices or 0.0
    limit = slack * BASELINE_FACTOR * usual + SPARE_CHOICES / math.prod(errors.shape)
    if found <= (limit := min(limit, MAX_CHANGED_CHOICES)):
        return Judgement(None)
    return Judgement(f"{percent(found)} of its choices differ, over the limit of {percent(limit)}")
