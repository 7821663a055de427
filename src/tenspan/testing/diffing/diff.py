"""`diff`: its options, and the dumps and the rule that they name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tenspan._core.dtype import float32
from tenspan.ops.comparison.tolerances import choose_tolerance
from tenspan.testing.diffing import notes
from tenspan.testing.diffing.baseline import ByBaseline
from tenspan.testing.diffing.calls import Calls
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.flukes import Reach
from tenspan.testing.diffing.limits import as_precision, as_slack
from tenspan.testing.diffing.names import Renaming, Selection
from tenspan.testing.diffing.pairing import NameMatcher
from tenspan.testing.diffing.result import Diff
from tenspan.testing.diffing.rules import ByElement, ByPrecision, Rule
from tenspan.testing.diffing.walks import BaselineWalk, PrecisionWalk, Walk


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
    others = [(candidate, pairing.partners), (correct, pairing.in_baseline)]
    calls = Calls(reference, [(dump, names) for dump, names in others if dump is not None])
    walk: Walk[Any]
    if correct is not None:
        rule = ByBaseline(correct, pairing.in_baseline, float(slack), calls, Reach(reference.names))
        walk = BaselineWalk(reference, candidate, rule, pairing, calls)
        if precision is not None:
            remarks.append("the baseline sets the limits, so the precision is not used")
    elif isinstance(rule, ByPrecision):
        walk = PrecisionWalk(reference, candidate, rule, pairing, calls)
    else:
        walk = Walk(reference, candidate, rule, pairing, calls)

    for done, (name, partner) in enumerate(pairing.partners.items()):
        if progress is not None:
            progress(done, len(pairing.partners), name)
        walk.compare(name, partner)
    return walk.result(remarks)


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
