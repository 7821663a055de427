"""`diff`: going through two dumps, a pair of tensors at a time."""

import math
from collections.abc import Callable, Iterable, Mapping

from tenspan._core.dtype import float32
from tenspan.ops.comparison.tolerances import choose_tolerance
from tenspan.testing.diffing import notes
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.judging import judge_pair
from tenspan.testing.diffing.limits import as_precision
from tenspan.testing.diffing.names import Globs, Renaming, one_or_several
from tenspan.testing.diffing.pairing import NameMatcher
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
    dtype: object = None,
    shape: object = None,
    allow_pickle: bool = False,
    progress: Callable[[int, int, str], object] | None = None,
) -> Diff:
    """Finds the first tensor of `actual` that is further from `expected` than rounding explains.

    Each is a path that `load` opens (with `dtype`, `shape` and `allow_pickle`), a mapping such as a
    `Trace`, or one tensor.
    The relative L2 error of the whole, the worst row and the worst column are held to
    4, 8 and 32 × the eps of the coarser dtype or of `precision`, or to twice the errors of
    `baseline`, a correct run on the same input. A lone element that is far off also fails, and so
    does a top token that changes in most rows. `slack` multiplies those limits. `atol` or `rtol`
    judges every element instead. The result is a `Diff`.

    `map` joins names by rules such as `"l_out-{n}=h.{n}"`, and `only` selects them by globs.
    `progress(done, total, name)` is called before each pair.
    """
    rule = _rule_from_options(atol, rtol, precision, slack, has_baseline=baseline is not None)
    matcher = NameMatcher(Renaming(map), Globs(one_or_several(only)))
    reference = Dump(expected, "expected", dtype, shape, allow_pickle)
    candidate = Dump(actual, "actual", dtype, shape, allow_pickle)
    correct = None if baseline is None else Dump(baseline, "baseline", dtype, shape, allow_pickle)
    partners, in_baseline, unmatched, remarks = matcher.pair(reference, candidate, correct)
    remarks += notes.about_dumps(reference, candidate, correct, partners)
    if correct is not None:
        rule = ByBaseline(correct, in_baseline, float(slack))
        if precision is not None:
            remarks.append("the baseline sets the limits, so the precision is not used")

    tensors: list[TensorDiff] = []
    all_ok = True
    precisions = notes.PRECISIONS if rule == ByPrecision() and not unmatched else ()
    for name, partner in partners.items():
        if progress is not None:
            progress(len(tensors), len(partners), name)
        # No variable keeps a tensor, so each pair is freed before the next one is read.
        tensor, errors = judge_pair(
            name, partner, candidate.read, reference.read(name), rule, with_hint=all_ok
        )
        tensors.append(tensor)
        all_ok = all_ok and tensor.ok
        precisions = notes.passing_precisions(precisions, tensor, errors)

    if not all_ok:
        remarks += notes.coarser_precision(precisions)
    remarks += notes.narrow_miss(tensors)
    return Diff(
        reference.label, candidate.label, rule.describe(), (*tensors, *unmatched), tuple(remarks)
    )


def _rule_from_options(
    atol: float | None, rtol: float | None, precision: object, slack: float, *, has_baseline: bool
) -> Rule:
    """Checks the options before any file is opened. A baseline later replaces the rule."""
    if not 0 < slack < math.inf:
        raise ValueError(f"slack is {slack}; it multiplies the limits, so pass a number above 0")
    if atol is None and rtol is None:
        return ByPrecision(None if precision is None else as_precision(precision), float(slack))
    if has_baseline or precision is not None or slack != 1:
        raise ValueError(
            "atol and rtol replace the limits that baseline, precision and slack set; drop one kind"
        )
    return ByElement(choose_tolerance(float32, float32, atol, rtol))
