"""Telling a fault from a correct port's bad luck, where a baseline's limits are exceeded.

A baseline is one sample of rounding. A model amplifies a few rows' errors far more than the rest,
so some tensor of a correct port often exceeds it. A fault shows in most rows or in most calls, or
is far larger.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tenspan.testing.diffing.baseline_limits import (
    BASELINE_FACTOR,
    MAX_CHANGED_CHOICES,
    WORST_FACTOR,
    is_off_in_most_rows,
)
from tenspan.testing.diffing.errors import MAX_CHOICES, Errors, RelativeErrors
from tenspan.testing.diffing.extremes import FEW_VALUES, VOCABULARY
from tenspan.testing.diffing.findings import TensorDiff, relative_errors
from tenspan.testing.diffing.limits import (
    FINE,
    STEADY_ROWS,
    UNRELATED,
    are_few_and_close,
    coarser_dtype,
    eps_of,
)
from tenspan.testing.diffing.names import first_use, is_inside_experts, names_experts, names_logits

RECENT = 16  # So many tensors of a trace span about one layer.
FAR_FACTORS = RelativeErrors(6, 12, 12)  # Of the baseline's largest errors in those tensors.
HANDED_ON = 4  # A later tensor may multiply the error of an unlucky row by this much.
MIN_CALLS, SHARE_OF_CALLS = 3, 0.25
MOST_HEADS, WIDEST_HEAD = 64, 128
SURE_SIGMAS = 7  # This is so many because 8 rows tell their own spread poorly.


class Reach:
    """How far the baseline's errors have reached lately, in the order of execution."""

    def __init__(self, names: Iterable[str]) -> None:
        self._recent: deque[RelativeErrors] = deque(maxlen=RECENT)
        self._last: Errors | None = None
        self._by_module: dict[str, RelativeErrors] = {}  # The largest errors of any of its calls.
        self.has_experts = any(map(names_experts, names))

    def add(self, name: str, baseline: Errors) -> None:
        self._recent.append(baseline.relative)
        self._last = baseline
        if eps_of(baseline.expected_dtype):  # Ids can differ at any number of near ties.
            known = self._by_module.get(first_use(name), baseline.relative)
            self._by_module[first_use(name)] = RelativeErrors(*map(max, known, baseline.relative))

    def is_beyond_every_call(self, tensor: TensorDiff, slack: float) -> bool:
        """One call of a baseline can be close by luck, but not all of a module's."""
        ours, most = relative_errors(tensor), self._by_module.get(first_use(tensor.name))
        if ours is None or most is None:
            return False
        return bool((ours > np.multiply(slack * BASELINE_FACTOR, most)).any())

    @property
    def last_rows(self) -> int:
        """Those of the last tensor, if it may hold every token's score."""
        last = self._last
        return len(last.by_row) if last and last.shape[-1:] > (MAX_CHOICES,) else 0

    @property
    def is_rounded(self) -> bool:
        return any(each.rel_l2 > FINE for each in self._recent)

    def may_explain(self, name: str, errors: Errors, baseline: Errors, slack: float) -> bool:
        earlier = list(self._recent)[: -1 if baseline is self._last else None]
        # Only a rounding error that was handed on can have been amplified.
        is_handed_on = any(each.rel_l2 > FINE for each in earlier) or _is_deep(name, baseline)
        if errors.tally.nonfinite_mismatches or not is_handed_on:
            return False
        if not eps_of(errors.expected_dtype):  # A token's experts may differ at a near tie.
            changed = errors.changed_choices
            is_few = changed is not None and changed <= MAX_CHANGED_CHOICES
            return self.has_experts and (is_few or len(errors.by_row) < STEADY_ROWS)
        if self.has_experts and errors.shape[-1:] <= (MAX_CHOICES,):
            return True  # The few weights of a token's experts give no steady median.
        if are_few_and_close(name, errors):
            return True
        if _is_surely_worse(name, errors, baseline, slack):
            return False
        # Another expert at a near tie changes a row by any amount.
        if self.has_experts or errors.is_in_offsets:
            return True
        reach = RelativeErrors(*slack * np.max(self._recent, 0))
        if errors.relative.worst_row > max(UNRELATED, WORST_FACTOR * reach.worst_row):
            return False
        return bool((errors.relative <= np.multiply(FAR_FACTORS, reach)).all())


def _is_surely_worse(name: str, errors: Errors, baseline: Errors, slack: float) -> bool:
    """Whether most rows are off, by more than chance gives where the rows' errors vary widely."""
    if baseline.independent_rows < STEADY_ROWS or not is_off_in_most_rows(errors, baseline, slack):
        return False
    may_be_heads = len(errors.by_row) <= MOST_HEADS and errors.shape[-1] <= WIDEST_HEAD
    may_be_heads &= not names_experts(name)
    if may_be_heads and errors.median_row <= slack * WORST_FACTOR * baseline.median_row:
        return False  # They would share the luck of one token.
    is_live = (errors.by_row > 0) & (baseline.by_row > 0)
    if np.count_nonzero(is_live) < STEADY_ROWS:
        return True
    low, median, high = np.quantile(
        np.log(errors.by_row[is_live] / baseline.by_row[is_live]), (0.16, 0.5, 0.84)
    )
    return bool(median * math.sqrt(baseline.independent_rows) > SURE_SIGMAS * (high - low) / 2)


def _is_deep(name: str, baseline: Errors) -> bool:
    """Whether it has more than its own rounding, as in a dump of the logits alone."""
    # An offset, such as that of GPT-2's logits, can make many roundings look like one.
    are_logits = names_logits(name) or baseline.shape[-1:] >= (VOCABULARY,)
    # A few values may all be close by luck.
    are_few = math.prod(baseline.shape) < FEW_VALUES
    may_be_logits = baseline.rel_l2 > FINE and (are_logits or are_few)
    one_rounding = eps_of(coarser_dtype(baseline)) / 2
    return may_be_logits or (baseline.is_coarse and (are_few or baseline.rel_l2 > one_rounding > 0))


def settled(
    tensors: Sequence[TensorDiff], reach: Reach, slack: float, may_be_padded: Callable[[str], bool]
) -> list[TensorDiff]:
    """No doubt is left in a module that is off in many calls, or after the first fault.

    Attention hands one unlucky row on to all later tokens, which is no fault either.
    """
    calls = Counter(first_use(tensor.name) for tensor in tensors)
    off = Counter(
        first_use(tensor.name)
        for tensor in tensors
        if not tensor.ok and reach.is_beyond_every_call(tensor, slack)
    )
    found, has_fault, is_rounded, unlucky_row = [], False, False, 0.0
    for tensor in tensors:
        module, row = first_use(tensor.name), tensor.worst_row or 0.0
        if not tensor.ok:
            may_often_differ = reach.has_experts or may_be_padded(tensor.name)
            is_often = off[module] >= max(MIN_CALLS, SHARE_OF_CALLS * calls[module])
            is_sure = not tensor.is_doubtful or (is_often and not may_often_differ)
            is_handed_on = bool(tensor.exceeded) and 0 < row <= HANDED_ON * unlucky_row
            # An expert's rows are those of the tokens that chose it.
            is_excused = is_handed_on or (is_rounded and is_inside_experts(tensor.name))
            has_fault |= bool(tensor.nonfinite_mismatches) or (is_sure and not is_excused)
            if may_often_differ or any(tensor.limits or ()):  # Tokens have no limits.
                unlucky_row = max(unlucky_row, row)
        is_rounded |= (tensor.rel_l2 or 0.0) > FINE
        found.append(replace(tensor, is_doubtful=not (tensor.ok or has_fault)))
    return found
