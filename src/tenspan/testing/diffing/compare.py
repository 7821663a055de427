"""`diff`: going through two dumps, a pair of tensors at a time."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tenspan._core.handle import Handle
from tenspan.testing.diffing import advice, limits
from tenspan.testing.diffing.judge import judge
from tenspan.testing.diffing.limits import Figures
from tenspan.testing.diffing.margins import Squared, norms, squared_together
from tenspan.testing.diffing.names import Globs, Renaming, likely_order, one_or_several
from tenspan.testing.diffing.result import Diff, TensorDiff, percent
from tenspan.testing.diffing.source import Dump
from tenspan.testing.diffing.standard import Standard, standard_for

MAX_AT_ONCE = 32  # small pairs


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
    progress: Callable[[int, int, str], object] | None = None,
) -> Diff:
    """Finds the first tensor of `actual` that is further from `expected` than rounding explains.

    Each is a path that `load` opens (with `dtype` and `shape`), a mapping such as a `Trace`, or one
    tensor. The relative L2 error of the whole, the worst row and the worst column are held to
    4, 8 and 32 × the eps of the coarser dtype or of `precision`, or to twice the errors of
    `baseline`, an honest run on the same input. `slack` multiplies those limits. `atol` or `rtol`
    judges every element instead. The result is a `Diff`.

    `map` joins names by rules such as `"l_out-{n}=h.{n}"`, and `only` selects them by globs.
    `progress(done, total, name)` is called before each pair.
    """
    standard = standard_for(atol, rtol, precision, slack, baseline is not None)
    renaming, globs = Renaming(map), Globs(one_or_several(only))
    reference = Dump(expected, "expected", dtype, shape)
    candidate = Dump(actual, "actual", dtype, shape)
    honest = None if baseline is None else Dump(baseline, "baseline", dtype, shape)

    partners = _partners(reference, candidate, renaming, globs)
    order, notes = _execution_order(reference, candidate, partners)
    honest_names = {} if honest is None else _covering(honest, reference, order, renaming, globs)
    tensors: list[TensorDiff] = []
    all_ok = True
    ready: deque[tuple[Handle, Handle, Squared | None]] = deque()  # this pair and the next few
    for done, name in enumerate(order):
        if progress is not None:
            progress(done, len(order), name)
        wanted = ready[0][1] if ready else reference.read(name)
        if honest is not None:
            figures = _honest_figures(honest, honest_names[name], wanted)
            standard = dataclasses.replace(standard, honest=figures)
        partner = partners[name]
        if not ready:
            later = _at_hand(candidate, reference, order[done + 1 : done + MAX_AT_ONCE], partners)
            ready += _with_squares([(candidate.read(partner), wanted), *later], standard)
        found = judge(name, partner, *ready.popleft(), standard, with_hint=all_ok)
        del wanted  # before the next is read
        tensors.append(found)
        all_ok = all_ok and found.ok

    unmatched = list(_unmatched(reference, candidate, partners, renaming, globs))
    if unmatched:
        notes.append("--map joins names that differ, and --only leaves out those of one dump alone")
    elif not tensors:
        notes.append(
            f"--only {' '.join(globs)} matches no name" if globs else "the dumps are empty"
        )
    if tensors or unmatched:
        unmatched += _idle_globs(globs, (*reference.names, *candidate.names), renaming)
    if honest is None and standard == Standard():
        notes += advice.coarser_precision(tensors)
    notes += advice.narrow_miss(tensors)
    notes += advice.drowned(tensors)
    if honest is not None and precision is not None:
        notes.append("the baseline sets the limits, so the precision is not used")
    if honest is not None and (baseline is actual or honest.label == candidate.label):
        notes.append("the baseline is the actual dump itself, so its errors are not being judged")
    words = standard.in_words(None if honest is None else honest.label)
    return Diff(reference.label, candidate.label, words, (*tensors, *unmatched), tuple(notes))


def _at_hand(
    candidate: Dump, reference: Dump, names: Iterable[str], partners: Mapping[str, str]
) -> Iterator[tuple[Handle, Handle]]:
    """The leading pairs that take no more reading, and so no more memory."""
    for name in names:
        expected = reference.at_hand(name)
        if expected is None or (actual := candidate.at_hand(partners[name])) is None:
            return
        yield actual, expected


def _with_squares(
    pairs: list[tuple[Handle, Handle]], standard: Standard
) -> list[tuple[Handle, Handle, Squared | None]]:
    # Under a tolerance, only the pairs that turn out to differ need them.
    found = [None] * len(pairs) if standard.tolerance else squared_together(pairs)
    return [(*pair, squared) for pair, squared in zip(pairs, found, strict=True)]


def _partners(reference: Dump, other: Dump, renaming: Renaming, globs: Globs) -> dict[str, str]:
    if reference.is_lone or other.is_lone:
        # A file's name need not be its tensor's, so it pairs with whatever one tensor is left.
        ours, theirs = (
            [name for name in dump.names if dump.is_lone or globs.select([name])]
            for dump in (reference, other)
        )
        if len(ours) == len(theirs) == 1 and globs.select(ours + theirs):
            return {ours[0]: theirs[0]}
    return renaming.partners(reference.names, other.names, globs)


def _execution_order(
    reference: Dump, candidate: Dump, partners: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The paired names, and a note if the order is not the expected dump's."""
    if not reference.lost_its_order():
        return [name for name in reference.names if name in partners], []
    if not candidate.lost_its_order():
        return list(partners), [f"{reference.label} is sorted by name, so the order is actual's"]
    note = "both dumps are sorted by name, so the order is a guess; tenspan.save keeps the true one"
    return likely_order(partners), [note]


def _covering(
    honest: Dump, reference: Dump, needed: Iterable[str], renaming: Renaming, globs: Globs
) -> dict[str, str]:
    partners = _partners(reference, honest, renaming, globs)
    for name in needed:
        if name not in partners:
            raise ValueError(
                f"{honest.label}: the baseline lacks {name!r}; record it like the other two dumps, "
                "or leave that name out with --only"
            )
    return partners


def _honest_figures(honest: Dump, name: str, expected: Handle) -> Figures:
    pair = honest.read(name), expected
    found = judge(name, name, *pair, squared_together([pair])[0], Standard(), with_hint=False)
    figures = found._figures
    if figures is None:
        cause = found.problem
    elif found.nonfinite_mismatches:
        # NaNs in the expected dump are for the diff itself to report.
        own = norms(expected, expected).nonfinite_mismatches
        cause = None if own == found.nonfinite_mismatches else found.problem
    else:
        cause = f"rel L2 is {percent(figures.rel_l2)}" if figures.rel_l2 > limits.LOOSEST else None
    if cause:
        raise ValueError(
            f"{honest.label}: the baseline must be an honest run on the same input, "
            f"but in {name!r}: {cause}"
        )
    return figures or Figures(0, 0, 0)


def _unmatched(
    reference: Dump,
    candidate: Dump,
    partners: Mapping[str, str],
    renaming: Renaming,
    globs: Globs,
) -> Iterator[TensorDiff]:
    paired = set(partners.values())
    for name in reference.names:
        if name not in partners and globs.select(renaming.aliases(name)):
            yield TensorDiff(name, problem="missing from the actual dump")
    for name in candidate.names:
        if name not in paired and globs.select(renaming.aliases(name)):
            yield TensorDiff(name, name, problem="missing from the expected dump")


def _idle_globs(globs: Globs, names: Sequence[str], renaming: Renaming) -> Iterator[TensorDiff]:
    """A mistyped glob among good ones would leave its tensors unchecked."""
    for glob in globs.idle(alias for name in names for alias in renaming.aliases(name)):
        yield TensorDiff(glob, problem="missing from both dumps, though --only asks for it")
