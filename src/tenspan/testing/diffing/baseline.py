"""The rule that judges a port by the errors of a correct run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tenspan._core.handle import Handle
from tenspan.testing.diffing import baseline_limits, limits
from tenspan.testing.diffing.calls import Calls
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors, measure, norms, shape_problem
from tenspan.testing.diffing.flukes import Reach
from tenspan.testing.diffing.limits import Judgement
from tenspan.testing.diffing.names import is_inside_experts, names_layout, names_probabilities
from tenspan.testing.diffing.rules import ByPrecision, Judge, Rule


@dataclass(frozen=True)
class ByBaseline(Rule):
    """The limits are multiples of the errors of a correct run."""

    baseline: Dump
    partners: Mapping[str, str]  # These are the baseline's names for the expected tensors.
    slack: float
    calls: Calls
    reach: Reach

    def describe(self) -> str:
        whole = self.slack * baseline_limits.BASELINE_FACTOR
        worst = self.slack * baseline_limits.WORST_FACTOR
        return f"{whole:g} times the errors of {self.baseline.label}, or {worst:g} in a few rows"

    def compared_part(self, name: str, t: Handle) -> Handle:
        return self.calls.without_padding(name, t)

    def judge_for(self, name: str, expected: Handle) -> Judge | None:
        if name not in self.partners:
            return None
        are_ids = expected.dtype._category in ("int", "uint") and not self.reach.has_experts
        judge_ids = functools.partial(baseline_limits.judge_ids, self.reach.last_rows)
        if are_ids and self.reach.is_rounded:
            return judge_ids
        correct = self.compared_part(name, self.baseline.read(self.partners[name]))
        problem = shape_problem(correct, expected)
        if not problem and not expected.size:
            return ByPrecision().judge  # There is nothing to judge but the shape.
        noise = None if problem else measure(correct, expected)
        if are_ids and noise is not None and _has_other_choices(noise) and not names_layout(name):
            return judge_ids
        if noise is not None and not (problem := _why_incorrect(name, noise, expected)):
            if not _has_other_choices(noise):
                self.reach.add(name, noise)
            return functools.partial(self._judge, name, noise)
        # In a decode step, one token that went to another expert is all of the tensor.
        has_few = noise is not None and noise.independent_rows < limits.STEADY_ROWS
        is_finite = noise is not None and not noise.tally.nonfinite_mismatches
        if is_inside_experts(name) or (self.reach.has_experts and has_few and is_finite):
            return None
        raise self._refusal(self.partners[name], problem)

    def _judge(self, name: str, noise: Errors, errors: Errors) -> Judgement:
        found = self._within_limits(noise, errors)
        if not found.problem and noise.rel_l2 > limits.MAX_LIMIT and noise.changed_choices is None:
            return Judgement("the baseline is too far off to set a limit", is_doubtful=True)
        if found.problem and self.calls.may_be_in_padding(name, errors):
            return found._replace(is_doubtful=True)
        # Another expert changes a row in any way, and not only its norm.
        # Rounding can shuffle the best few logits, and move one probability alone.
        are_few = limits.are_best_scores(name, errors) or names_probabilities(name)
        # A row may be one channel of all the tokens, which is nearly constant.
        is_channel = errors.may_be_transposed and errors.extremes.centred > 0
        if found.exceeded or (found.problem and (self.reach.has_experts or are_few or is_channel)):
            may_be_luck = self.reach.may_explain(name, errors, noise, self.slack)
            return found._replace(is_doubtful=found.is_doubtful or may_be_luck)
        return found

    def _within_limits(self, noise: Errors, errors: Errors) -> Judgement:
        if _has_other_choices(noise) and errors.changed_choices is not None:
            return baseline_limits.judge_choices(errors, noise, self.slack)
        # The error of one element can change the top of a lone row.
        is_lone = noise.is_coarse and noise.independent_rows == 1
        swap = baseline_limits.FEW_ROWS_LUCK * noise.worst_column.value if is_lone else 0.0
        factor = self.slack * baseline_limits.WORST_FACTOR
        allowed = limits.extremes_for_baseline(noise.extremes, factor, swap)
        found = limits.judge(
            errors, baseline_limits.for_baseline(errors, noise, self.slack), allowed
        )
        found = baseline_limits.judge_tame_rows(errors, noise, found, self.slack)
        return baseline_limits.judge_lost_rows(errors, noise, found)

    def _refusal(self, name: str, problem: str | None) -> ValueError:
        return ValueError(
            f"{self.baseline.label}: the baseline must be a correct run on the same input, "
            f"but in {name!r}: {problem}"
        )


def _has_other_choices(errors: Errors) -> bool:
    return errors.changed_choices is not None and errors.tally.max_abs_error > 0


def _why_incorrect(name: str, errors: Errors, expected: Handle) -> str | None:
    if nonfinite := errors.tally.nonfinite_mismatches:
        # NaNs in the expected dump are for the diff itself to report.
        is_own = nonfinite != norms(expected, expected).nonfinite_mismatches
        return limits.nonfinite_problem(errors.tally) if is_own else None
    if (
        errors.changed_choices is not None
        and errors.changed_choices <= baseline_limits.MAX_CHANGED_CHOICES
    ):
        return None
    is_far = errors.rel_l2 > limits.MAX_LIMIT and not limits.are_few_and_close(name, errors)
    return f"rel L2 is {limits.percent(errors.rel_l2)}" if is_far else None
