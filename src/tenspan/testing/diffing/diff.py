"""`diff`: going through two dumps, a pair of tensors at a time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tenspan._core.dtype import float32
from tenspan._core.handle import Handle
from tenspan.ops.comparison.tolerances import choose_tolerance
from tenspan.testing.diffing import flukes, notes
from tenspan.testing.diffing.calls import Calls
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.growth import Growth, sharpest_jump
from tenspan.testing.diffing.judging import Pair, judge_pair
from tenspan.testing.diffing.limits import as_precision, as_slack
from tenspan.testing.diffing.names import Renaming, Selection
from tenspan.testing.diffing.pairing import NameMatcher, Pairing
from tenspan.testing.diffing.residuals import nearer_sum, second_output
from tenspan.testing.diffing.result import Diff
from tenspan.testing.diffing.rules import ByBaseline, ByElement, ByPrecision, Rule


def diff(
    expected: object,
    actual: object,
    *,
    baseline: object = None,
    precision: object = None,
    slack: float = 1,
    atol: float | None = None,
    rtol: float | None = None,
    map: str | Iterable[str] | Mapping[str, str] | None = None,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    dtype: object = None,
    shape: object = None,
    allow_pickle: bool = False,
    progress: Callable[[int, int, str], object] | None = None,
) -> Diff:
    """Finds the first tensor of `actual` that is further from `expected` than rounding explains.

    Each is a path that `load` opens (with `dtype`, `shape` and `allow_pickle`), a mapping such as a
    `Trace`, or one tensor. The result is a `Diff`.

    A tensor passes if the relative L2 errors of the whole, the worst row and the worst column are
    within 4, 8 and 32 × the rounding of the coarser dtype or of `precision`, and no lone element or
    top token is far off. It fails on what rounding cannot explain: a NaN, another shape, a missing
    name, or a jump in the error that has a pattern. Otherwise the verdict is inconclusive, and
    `replay` can settle it.

    `baseline`, a correct run on the same input, sets the limits by its own errors. A tensor beyond
    them fails, unless so few rows are so little off that luck explains it. `atol` or `rtol` judges
    every element, and each tensor then passes or fails. `slack` multiplies the limits. `map` joins
    names by rules such as `"l_out-{n}=h.{n}"`, and the globs of `only` and `exclude` select them.
    `progress(done, total, name)` is called before each pair.
    """
    rule = _rule_from_options(atol, rtol, precision, slack, has_baseline=baseline is not None)
    matcher = NameMatcher(Renaming(map), Selection.of(only, exclude))
    reference = Dump(expected, "expected", dtype, shape, allow_pickle)
    candidate = Dump(actual, "actual", dtype, shape, allow_pickle)
    correct = None if baseline is None else Dump(baseline, "baseline", dtype, shape, allow_pickle)
    pairing = matcher.pair(reference, candidate, correct)
    remarks = [*pairing.notes, *notes.about_dumps(reference, candidate, correct, pairing.partners)]
    calls = Calls(reference, candidate, *([] if correct is None else [correct]))
    if correct is not None:
        reach = flukes.Reach(reference.names)
        rule = ByBaseline(correct, pairing.in_baseline, float(slack), calls, reach)
        if precision is not None:
            remarks.append("the baseline sets the limits, so the precision is not used")

    walk = _Walk(reference, candidate, rule, pairing, calls)
    for done, (name, partner) in enumerate(pairing.partners.items()):
        if progress is not None:
            progress(done, len(pairing.partners), name)
        walk.compare(name, partner)
    return walk.result(remarks)


class _Walk:
    """What a diff keeps from one pair to the next. It holds no tensor."""

    def __init__(
        self, expected: Dump, actual: Dump, rule: Rule, pairing: Pairing, calls: Calls
    ) -> None:
        self._expected, self._actual, self._rule = expected, actual, rule
        self._unmatched, self._spare = pairing.unmatched, dict.fromkeys(pairing.spare)
        self._tensors: list[TensorDiff] = []
        self._calls, self._growth = calls, Growth(calls)
        self._all_ok, self._has_fault = True, False
        self._summed: list[str] = []
        self._without_limits: list[str] = []
        is_default = rule == ByPrecision() and not pairing.unmatched
        self._precisions = notes.PRECISIONS if is_default else ()

    def compare(self, name: str, partner: str) -> None:
        if isinstance(self._rule, ByBaseline) and self._calls.is_after_other_tokens(name):
            return  # A baseline of other tokens sets no limits.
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
        tensor = self._hinted(pair) if self._rule.is_decisive else self._growth.weigh(pair)
        self._tensors.append(tensor)
        self._all_ok &= tensor.ok
        self._precisions = notes.passing_precisions(self._precisions, tensor, pair.errors)

    def _hinted(self, pair: Pair) -> TensorDiff:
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
        tensors, unmatched = self._tensors, self._unmatched
        if isinstance(self._rule, ByBaseline):
            tensors = flukes.settled(tensors)
            padded = [t.name for t in tensors if self._calls.padding(t.name) is not None]
            remarks += notes.about_padding(padded)
        remarks += notes.about_residuals(self._summed)
        remarks += notes.about_spare_outputs(list(self._spare))
        remarks += notes.about_experts(self._without_limits)
        if not self._all_ok:
            remarks += notes.coarser_precision(self._precisions)
        if self._rule.is_decisive:
            # An expert that ran in only one of the dumps cannot leave the verdict open.
            remarks += notes.about_idle_experts([t.name for t in unmatched if t.is_doubtful])
            unmatched = [tensor for tensor in unmatched if not tensor.is_doubtful]
        found = Diff(
            self._expected.label,
            self._actual.label,
            self._rule.describe(),
            (*tensors, *unmatched),
            tuple(remarks),
            unmatched=tuple(self._spare),
        )
        if not self._rule.is_decisive:
            return self._with_doubts(found)
        if not isinstance(self._rule, ByBaseline):
            return found
        if self._calls.first_unlike == 0 and found.ok:
            doubt = "the dumps are not all of one input, which may have widened the limits"
            return replace(found, doubt=doubt, remedy="record all three with the same input")
        found = _with_later_excused(found, self._calls)
        doubt = "a few rows are beyond the baseline's limits, as a correct port's sometimes are"
        return found if found.doubt else self._with_suspect(found, doubt)

    def _with_doubts(self, found: Diff) -> Diff:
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
        return self._with_suspect(found, doubt)

    def _with_suspect(self, found: Diff, doubt: str) -> Diff:
        suspect = sharpest_jump(found.tensors)
        if found.verdict == "inconclusive":
            return replace(
                found,
                doubt=doubt,
                remedy=notes.replay_command(self._actual),
                suspect=None if suspect is None else suspect.name,
            )
        names = [tensor.name for tensor in found.tensors]
        if (
            suspect is not None
            and found.bad
            and names.index(suspect.name) < names.index(found.bad[0])
        ):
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
    if found.bad or not calls.first_unlike:
        return found
    return replace(
        found,
        doubt=f"from call {calls.first_unlike + 1} on, the dumps may continue other tokens or "
        "beams, as a near tie makes a correct port do",
        remedy="give both models the same tokens at each step, or settle a greedy one with replay",
    )


def _rule_from_options(
    atol: float | None, rtol: float | None, precision: object, slack: float, *, has_baseline: bool
) -> Rule:
    """Checks the options before any file is opened. A baseline later replaces the rule."""
    slack = as_slack(slack)
    if atol is None and rtol is None:
        return ByPrecision(None if precision is None else as_precision(precision), slack)
    if has_baseline or precision is not None or slack != 1:
        raise ValueError(
            "atol and rtol replace the limits that baseline, precision and slack set; drop one kind"
        )
    return ByElement(choose_tolerance(float32, float32, atol, rtol))
