"""Going through two dumps, a pair of tensors at a time, to one verdict."""

from dataclasses import replace
from typing import Generic, TypeVar

from tenspan._core.handle import Handle
from tenspan.testing.diffing import flukes, notes
from tenspan.testing.diffing.baseline import ByBaseline
from tenspan.testing.diffing.calls import Calls
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.growth import Growth, sharpest_jump
from tenspan.testing.diffing.judging import Pair, has_other_ids, judge_pair
from tenspan.testing.diffing.pairing import Pairing
from tenspan.testing.diffing.residuals import nearer_sum, second_output
from tenspan.testing.diffing.result import Diff
from tenspan.testing.diffing.rules import ByPrecision, Rule

_Rule = TypeVar("_Rule", bound=Rule)


class Walk(Generic[_Rule]):
    """What a diff keeps from one pair to the next. It holds no tensor."""

    def __init__(
        self, expected: Dump, actual: Dump, rule: _Rule, pairing: Pairing, calls: Calls
    ) -> None:
        self._expected, self._actual, self._rule, self._calls = expected, actual, rule, calls
        self._unmatched, self._spare = pairing.unmatched, dict.fromkeys(pairing.spare)
        self._tensors: list[TensorDiff] = []
        self._all_ok, self._has_fault = True, False
        self._summed: list[str] = []
        self._without_limits: list[str] = []

    def compare(self, name: str, partner: str) -> None:
        expected = self._rule.compared_part(name, self._expected.read(name))
        judge = self._rule.judge_for(name, expected)
        if judge is None:
            self._without_limits.append(name)
            return
        actual = self._rule.compared_part(name, self._actual.read(partner))
        if self._spare:
            actual = self._whole(name, self._actual, partner, actual, expected)
            expected = self._whole(name, self._expected, name, expected, actual)
        pair = judge_pair(name, partner, actual, expected, judge, self._rule.tolerance)
        tensor = self._weighed(pair)
        if tensor.ok and self._rule.tolerance is None and has_other_ids(pair):
            tensor = replace(tensor, problem="the ids are not all equal", is_doubtful=True)
        self._tensors.append(tensor)
        self._all_ok &= tensor.ok

    def _weighed(self, pair: Pair) -> TensorDiff:
        """A hint is slow, so only a tensor that may be the first bad one gets it."""
        is_onset = self._all_ok or (self._tensors[-1].ok and not self._has_fault)
        self._has_fault |= pair.tensor.verdict == "fail"
        return pair.hinted() if is_onset else pair.tensor

    def _whole(self, name: str, dump: Dump, own: str, t: Handle, other: Handle) -> Handle:
        """`own` is the dump's name for the expected `name`."""
        second = second_output(own)
        if second not in self._spare or second not in dump.names:
            return t
        whole = nearer_sum(t, self._rule.compared_part(name, dump.read(second)), other)
        if whole is None:
            return t
        del self._spare[second]
        self._summed.append(f"{own} + {second}")
        return whole

    def result(self, remarks: list[str]) -> Diff:
        # An expert that ran in only one of the dumps cannot leave the verdict open.
        idle = notes.about_idle_experts([t.name for t in self._unmatched if t.is_doubtful])
        return self._found([t for t in self._unmatched if not t.is_doubtful], remarks, [*idle])

    def _found(self, unmatched: list[TensorDiff], first: list[str], last: list[str]) -> Diff:
        """The walk's own notes go between the `first` and the `last`."""
        remarks = [
            *notes.about_residuals(self._summed),
            *notes.about_spare_outputs(list(self._spare)),
            *notes.about_experts(self._without_limits),
        ]
        return Diff(
            self._expected.label,
            self._actual.label,
            self._rule.describe(),
            (*self._tensors, *unmatched),
            (*first, *remarks, *last),
            unmatched=tuple(self._spare),
        )


class PrecisionWalk(Walk[ByPrecision]):
    """The limits only say what rounding surely explains, so `Growth` weighs the rest."""

    def __init__(
        self, expected: Dump, actual: Dump, rule: ByPrecision, pairing: Pairing, calls: Calls
    ) -> None:
        super().__init__(expected, actual, rule, pairing, calls)
        self._growth = Growth(calls)
        is_default = rule == ByPrecision() and not pairing.unmatched
        self._precisions = notes.PRECISIONS if is_default else ()

    def _weighed(self, pair: Pair) -> TensorDiff:
        tensor = self._growth.weigh(pair)
        self._precisions = notes.passing_precisions(self._precisions, tensor, pair.errors)
        return tensor

    def result(self, remarks: list[str]) -> Diff:
        coarser = [] if self._all_ok else [*notes.coarser_precision(self._precisions)]
        found = self._found(self._unmatched, remarks, coarser)
        has_other_tokens = not found.ok and self._calls.first_unlike == 0
        if self._growth.is_unrelated or has_other_tokens:
            tensors = (t if t.ok else replace(t, is_doubtful=True) for t in found.tensors)
            return replace(
                found,
                tensors=tuple(tensors),
                doubt="one dump is of another input than the other"
                if has_other_tokens
                else "the dumps differ from their first tensor on, as those of another model or "
                "another input do",
                remedy="record both dumps with the same weights and the same input",
            )
        if any(self._calls.is_after_other_tokens(t.name) for t in found.tensors if not t.ok):
            found = _with_later_excused(found, self._calls)
            if found.doubt:
                return found
        doubt = "the errors are beyond plain rounding, but a correct port's can grow so too"
        return _with_suspect(found, doubt, self._actual)


class BaselineWalk(Walk[ByBaseline]):
    """A baseline is one sample of rounding, so `flukes` weighs what is beyond its limits."""

    def compare(self, name: str, partner: str) -> None:
        # A baseline of other tokens sets no limits.
        if not self._calls.is_after_other_tokens(name):
            super().compare(name, partner)

    def result(self, remarks: list[str]) -> Diff:
        reach, slack = self._rule.reach, self._rule.slack
        self._tensors = flukes.settled(self._tensors, reach, slack, self._calls.may_hide_padding)
        padded = [t.name for t in self._tensors if self._calls.padding(t.name) is not None]
        found = super().result([*remarks, *notes.about_padding(padded)])
        if self._calls.first_unlike == 0 and found.ok:
            doubt = "the dumps are not all of one input, which may have widened the limits"
            return replace(found, doubt=doubt, remedy="record all three with the same input")
        found = _with_later_excused(found, self._calls)
        doubt = "a few rows are beyond the baseline's limits, as a correct port's sometimes are"
        if any(t.is_doubtful and self._calls.may_hide_padding(t.name) for t in self._tensors):
            doubt = "some rows are beyond the baseline's limits, but they may be padding"
        return found if found.doubt else _with_suspect(found, doubt, self._actual)


def _with_suspect(found: Diff, doubt: str, actual: Dump) -> Diff:
    suspect = sharpest_jump(found.tensors)
    if found.verdict == "inconclusive":
        return replace(
            found,
            doubt=doubt,
            remedy=notes.replay_command(actual),
            suspect=None if suspect is None else suspect.name,
        )
    names = [tensor.name for tensor in found.tensors]
    if suspect is not None and found.bad and names.index(suspect.name) < names.index(found.bad[0]):
        earlier = f"the error jumps earlier, at {suspect.name}, so look there too"
        return replace(found, notes=(*found.notes, earlier))
    return found


def _with_later_excused(found: Diff, calls: Calls) -> Diff:
    """A near tie may give a correct port other tokens to go on from, but it gives no NaN."""

    def is_excused(t: TensorDiff) -> bool:
        is_alike = t.expected_shape == t.actual_shape and not t.nonfinite_mismatches
        return not t.ok and is_alike and calls.is_after_other_tokens(t.name)

    tensors = (replace(t, is_doubtful=True) if is_excused(t) else t for t in found.tensors)
    found = replace(found, tensors=tuple(tensors))
    if found.bad or calls.other_tokens_start is None:
        return found
    return replace(
        found,
        doubt=f"from {calls.other_tokens_start} on, the dumps may continue other tokens or "
        "beams, as a near tie makes a correct port do",
        remedy="give both models the same tokens at each step, or settle a greedy one with replay",
    )
