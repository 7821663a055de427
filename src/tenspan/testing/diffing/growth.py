"""Telling a fault from the growth of rounding errors, when there is no model to measure them on.

An error beyond the limits proves nothing by itself, because a deep model amplifies its rounding.
It is a fault only if it jumps above all the errors before it, and a pattern explains the jump.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tenspan.testing.diffing import hints, tiles
from tenspan.testing.diffing.calls import Calls
from tenspan.testing.diffing.errors import MAX_CHOICES, Errors
from tenspan.testing.diffing.findings import TensorDiff, relative_errors
from tenspan.testing.diffing.judging import Pair
from tenspan.testing.diffing.limits import (
    FINE,
    LIMITS_IN_EPS,
    UNRELATED,
    are_few_and_close,
    drift_problem,
)
from tenspan.testing.diffing.names import is_inside_experts, names_experts, names_indexer

JUMP = 4  # An error has jumped if it is this many times the largest one before it.
UNRELATED_JUMP = 20
MIN_ROWS = 4  # Other experts can make fewer rows than this unrelated, all at once.
MOST_ROWS = 0.75
MOST_BEST = 32  # So short a row may hold the best log-probs, which rounding can shuffle.
_HALF_BITS = 11  # No 16-bit float has more significant bits.
AMPLIFIED = 1e-2  # Large attention scores can raise float32's error in one row, but not so far.


class Level(NamedTuple):
    """The relative errors by which a tensor is compared with those before it."""

    typical_row: float = 0.0
    worst_row: float = 0.0
    worst_column: float = 0.0


class Growth:
    """Weighs the pairs of one diff, in the order of execution."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._rounding = Level()
        # A fault's error is handed on, until a tensor of its shape is within the limits again.
        self._faults: dict[object, Level] = {}
        self._has_experts = self._has_rerouted = self._has_hinted = False
        self._measured = self._unrelated = 0
        self._previous: TensorDiff | None = None

    @property
    def is_unrelated(self) -> bool:
        """Whether the dumps differ grossly from their first tensor on, and in most of the rest."""
        return self._measured > 2 and self._unrelated > self._measured / 2

    def weigh(self, pair: Pair) -> TensorDiff:
        """The pair's tensor, with a hint, and marked as doubtful unless it is surely faulty."""
        tensor, errors = pair.tensor, pair.errors
        self._has_experts |= names_experts(tensor.name)
        if errors is None:
            return tensor if tensor.ok else self._of_another_shape(pair)
        level = _level(errors)
        if not tensor.ok:
            tensor = self._beyond_limits(pair, errors, level)
        elif tensor.limits and (problem := drift_problem(errors, tensor.limits)):
            tensor = replace(tensor, problem=problem, is_doubtful=True)
        if tensor.limits and any(tensor.limits):
            self._remember(tensor, level)
        return tensor

    def _of_another_shape(self, pair: Pair) -> TensorDiff:
        # An expert gets as many rows as tokens chose it.
        is_routed = is_inside_experts(pair.tensor.name) and any(self._rounding)
        return replace(pair.hinted(), is_doubtful=is_routed)

    def _beyond_limits(self, pair: Pair, errors: Errors, level: Level) -> TensorDiff:
        before = Level(*map(max, zip(self._rounding, *self._faults.values(), strict=True)))
        jumps = {
            name: ours > JUMP * theirs
            for name, ours, theirs in zip(Level._fields, level, before, strict=True)
        }
        # A fit takes several passes over the pair, which is too slow for every tensor.
        is_worth_a_fit = any(jumps.values()) or not self._has_hinted
        fit = hints.for_values(pair.actual, pair.expected, errors) if is_worth_a_fit else None
        self._has_hinted = True
        tensor = replace(pair.tensor, hint=fit and fit.hint)

        if errors.tally.nonfinite_mismatches:
            is_sure = True
        elif self._is_in_padding(tensor, errors):
            tensor, is_sure = (
                replace(tensor, hint="mostly in padding, which has no right values"),
                False,
            )
        elif is_inside_experts(tensor.name) and any(before):
            is_sure = False
        elif not (tensor.limits and any(tensor.limits)):
            is_sure = self._are_wrong_integers(tensor.name, errors, fit, before)
            self._has_rerouted |= not is_sure
        elif (errors.is_in_offsets or are_few_and_close(tensor.name, errors)) and (
            max(tensor.limits.rel_l2, self._rounding.typical_row) > FINE or _is_widened(pair)
        ):
            is_sure = False
        elif not tensor.exceeded:
            is_sure = _is_extreme(errors, before) and not self._is_handed_on(tensor, errors)
        else:
            may_reroute = self._has_experts or before.worst_row > FINE or errors.is_coarse
            # Rows that are all a little off were rounded, whatever dtype they are stored in.
            is_noisy = len(errors.by_row) > 2 and level.typical_row > FINE
            is_innocent = fit is not None and (
                ((may_reroute or is_noisy) and self._is_rerouted(tensor.name, errors, fit, jumps))
                or (fit.like_other_experts and level.worst_row < AMPLIFIED)
            )
            is_sure = (fit is not None and jumps.get(fit.shows_in, False) and not is_innocent) or (
                (fit is None or fit.shows_in != "none")
                and level.typical_row > max(UNRELATED, UNRELATED_JUMP * before.typical_row)
                and (len(errors.by_row) >= MIN_ROWS or not may_reroute)
            )
        return replace(tensor, is_doubtful=not is_sure)

    def _is_in_padding(self, tensor: TensorDiff, errors: Errors) -> bool:
        """A padding token attends to nothing, and each kind of attention gives it other values."""
        rows, is_pad = errors.by_row, self._calls.padding(tensor.name)
        if self._calls.may_be_in_padding(tensor.name, errors):
            return True
        if is_pad is None or len(is_pad) != len(rows):
            return False
        return bool(rows[is_pad].max() > JUMP * rows[~is_pad].max(initial=0))

    def _is_rerouted(
        self, name: str, errors: Errors, fit: hints.Fit, jumps: dict[str, bool]
    ) -> bool:
        """Whether a few tokens that went to other experts would give this pattern."""
        # The weights of a token's experts change by any amount, as may the row that they mix.
        are_weights = self._has_experts and errors.shape[-1:] <= (MAX_CHOICES,)
        if len(errors.by_row) < MIN_ROWS:  # In a decode step, one token is all of the tensor.
            # Rows that are sorted by expert look shifted when one expert changes.
            is_resorted = self._has_experts and fit.hint.startswith("shifted")
            is_routed = are_weights or is_resorted or names_experts(name)
        else:
            is_row = self._has_rerouted and fit.shows_in == "worst_row"
            is_routed = names_experts(name) and not jumps["typical_row"] and (is_row or are_weights)
        return is_routed or fit.like_other_experts

    def _is_handed_on(self, tensor: TensorDiff, errors: Errors) -> bool:
        """An activation makes most elements small, and so makes the error of one stand out."""
        last = self._previous
        if last is None or last.expected_shape != tensor.expected_shape:
            return False
        is_as_large = errors.tally.max_abs_error < JUMP * (last.max_abs_error or 0)
        return is_as_large and errors.extremes.outlier > 0

    def _are_wrong_integers(
        self, name: str, errors: Errors, fit: hints.Fit | None, before: Level
    ) -> bool:
        """Integers that were chosen by rounded scores, as experts are, may differ at a near tie."""
        if errors.changed_choices is None and not names_indexer(name):
            return True
        may_be_chosen, rows = self._has_experts or any(before), len(errors.by_row)
        if errors.changed_choices == 0 and (rows > 1 or may_be_chosen):
            return False
        if self._has_experts and rows < MIN_ROWS:  # So few choices look shifted by chance.
            return False
        is_shifted = fit is not None and fit.residual == 0 and fit.hint.startswith("shifted")
        return is_shifted or not may_be_chosen

    def _remember(self, tensor: TensorDiff, level: Level) -> None:
        if level.typical_row > UNRELATED and (self._unrelated or not self._measured):
            self._unrelated += bool(self._unrelated) or tensor.hint is None
        self._measured += 1
        self._previous = tensor
        if tensor.verdict == "fail":
            self._faults[tensor.expected_shape] = level
            return
        if tensor.ok:
            self._faults.pop(tensor.expected_shape, None)
        self._rounding = Level(*map(max, self._rounding, level))


def _is_widened(pair: Pair) -> bool:
    """NumPy has no bfloat16, so many dumps hold 16-bit values in float32."""
    if tiles.is_complex(pair.actual, pair.expected):
        return False
    _, *sides = next(tiles.array_tiles(*map(tiles.without_unit_axes, (pair.actual, pair.expected))))
    steps = (np.ldexp(np.frexp(side)[0], _HALF_BITS) for side in sides)
    return any(np.array_equal(each, each.round()) for each in steps)


def _level(errors: Errors) -> Level:
    return Level(float(np.median(errors.by_row)), *errors.relative[1:])


def _is_extreme(errors: Errors, before: Level) -> bool:
    """Whether what norms hide stands out from the errors that the tensor was handed."""
    found = errors.extremes
    most_tops_changed = found.changed_tops >= MOST_ROWS * len(errors.by_row)
    margin = found.median_margin if most_tops_changed else 0.0
    centred = 0.0 if errors.is_coarse and errors.shape[-1:] <= (MOST_BEST,) else found.centred
    of_elements = max(before.worst_row, before.worst_column)
    # In a decode step one swap changes most tops, and the error of one element can cause it.
    of_tops = of_elements if len(errors.by_row) < MIN_ROWS else before.typical_row
    return (
        margin > JUMP * of_tops
        or centred > JUMP * before.typical_row
        or found.outlier > JUMP * of_elements
    )


def sharpest_jump(tensors: Sequence[TensorDiff]) -> TensorDiff | None:
    """The tensor whose error rises most above all those before it, if any is beyond its limits."""
    doubtful = [tensor for tensor in tensors if tensor.is_doubtful]
    if not doubtful:
        return None
    # Rounding soon reaches one eps, so a rise below that says nothing.
    highest, sharpest, found = [1 / LIMITS_IN_EPS.rel_l2] * 3, 1.0, doubtful[0]
    for tensor in tensors:
        errors, limits = relative_errors(tensor), tensor.limits
        if errors is None or limits is None or not all(limits):
            continue
        levels = [min(error / limit, 1e30) for error, limit in zip(errors, limits, strict=True)]
        jump = math.prod(
            max(ours / theirs, 1) for ours, theirs in zip(levels, highest, strict=True)
        )
        if jump > sharpest and tensor.verdict != "fail":
            sharpest, found = jump, tensor
        highest = [*map(max, highest, levels)]
    return found
