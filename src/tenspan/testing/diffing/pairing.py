"""Which tensors of two dumps are compared, in which order, and which are left over."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.names import (
    MODEL_OUTPUT,
    Renaming,
    Selection,
    first_output,
    is_inside_experts,
    is_model_output,
    likely_order,
)

_PARAMETERS = ("weight", "bias", "scale", "scale_inv")  # A checkpoint has these for every expert.


class Pairing(NamedTuple):
    partners: dict[str, str]  # These map expected names to actual ones, in execution order.
    in_baseline: dict[str, str]  # These map expected names to the baseline's.
    unmatched: list[TensorDiff]
    spare: list[str]  # These are a module's further outputs, which only one of the dumps has.
    notes: list[str]


@dataclass(frozen=True)
class NameMatcher:
    """Pairs tensors by their names, under the options `map`, `only` and `exclude`."""

    renaming: Renaming
    selection: Selection

    def pair(self, expected: Dump, actual: Dump, baseline: Dump | None) -> Pairing:
        partners = self._partners(expected, actual)
        order, notes = _execution_order(expected, actual, partners)
        unmatched = list(self._unmatched(expected, actual, partners))
        in_baseline = partners if baseline is None else self._partners(expected, baseline)

        unpaired = {tensor.name for tensor in unmatched} | (partners.keys() - in_baseline.keys())
        outputs = set(filter(is_model_output, unpaired))
        if outputs and (dump := self._excused_from_output(expected, actual, baseline)):
            notes.append(f"{dump.label} has no {MODEL_OUTPUT}, so that entry was not compared")
            order = [name for name in order if name not in outputs]
            unmatched = [tensor for tensor in unmatched if tensor.name not in outputs]
        # Eager attention also returns its weights, and fused attention does not.
        paired = {*partners, *partners.values()}
        spare = {t.name: t for t in unmatched if _is_further_output(t.name, paired)}
        unmatched = [tensor for tensor in unmatched if tensor.name not in spare]
        if any(map(is_inside_experts, order)):
            # An expert that no token chose does not run.
            unmatched = [replace(t, is_doubtful=_may_not_run(t.name)) for t in unmatched]
        if baseline is not None:
            _require_names(baseline, order, in_baseline)

        if unmatched:
            notes.append(
                "--map joins names that differ, and --exclude leaves out those of one dump alone"
            )
        elif not order:
            notes.append(self._why_nothing())
        if order or unmatched:
            unmatched += self._idle_globs([*expected.names, *actual.names])
        partners = {name: partners[name] for name in order}
        return Pairing(partners, in_baseline, unmatched, list(spare), notes)

    def _why_nothing(self) -> str:
        only, exclude = self.selection
        if exclude:
            return f"--exclude {' '.join(exclude)} leaves no name"
        return f"--only {' '.join(only)} matches no name" if only else "the dumps are empty"

    def _excused_from_output(self, *dumps: Dump | None) -> Dump | None:
        """An engine's own dump need not have the model's output, and an older trace has none."""
        if MODEL_OUTPUT in self.selection.only:
            return None
        return next((d for d in dumps if d and not any(map(is_model_output, d.names))), None)

    def _partners(self, expected: Dump, other: Dump) -> dict[str, str]:
        if expected.is_lone or other.is_lone:
            # A file's name need not be its tensor's, so it pairs with whatever one tensor is left.
            ours, theirs = (
                [name for name in dump.names if dump.is_lone or self.selection.holds([name])]
                for dump in (expected, other)
            )
            ours, theirs = (
                [n for n in each if n != MODEL_OUTPUT] or each for each in (ours, theirs)
            )
            if len(ours) == len(theirs) == 1 and self.selection.holds(ours + theirs):
                return {ours[0]: theirs[0]}
        return self.renaming.partners(expected.names, other.names, self.selection)

    def _unmatched(
        self, expected: Dump, actual: Dump, partners: Mapping[str, str]
    ) -> Iterator[TensorDiff]:
        paired = set(partners.values())
        for name in expected.names:
            if name not in partners and self._is_selected(name):
                yield TensorDiff(name, problem="missing from the actual dump")
        for name in actual.names:
            if name not in paired and self._is_selected(name):
                yield TensorDiff(name, name, problem="missing from the expected dump")

    def _is_selected(self, name: str) -> bool:
        return self.selection.holds(self.renaming.aliases(name))

    def _idle_globs(self, names: Iterable[str]) -> Iterator[TensorDiff]:
        """A mistyped glob among good ones would leave its tensors unchecked."""
        aliases = (alias for name in names for alias in self.renaming.aliases(name))
        for glob in self.selection.only.idle(aliases):
            yield TensorDiff(glob, problem="missing from both dumps, though --only asks for it")


def _is_further_output(name: str, paired: Collection[str]) -> bool:
    return first_output(name) != name and first_output(name) in paired


def _may_not_run(name: str) -> bool:
    return is_inside_experts(name) and not name.endswith(_PARAMETERS)


def _require_names(baseline: Dump, needed: Iterable[str], partners: Mapping[str, str]) -> None:
    for name in needed:
        if name not in partners and not _may_not_run(name):
            raise ValueError(
                f"{baseline.label}: the baseline lacks {name!r}; record it like the other two "
                "dumps, or leave that name out with --exclude"
            )


def _execution_order(
    expected: Dump, actual: Dump, partners: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The paired names, and a note if the order is not the expected dump's."""
    if not expected.lost_its_order():
        return [name for name in expected.names if name in partners], []
    if not actual.lost_its_order():
        return list(partners), [f"{expected.label} is sorted by name, so the order is actual's"]
    note = "both dumps are sorted by name, so the order is a guess; tenspan.save keeps the true one"
    return likely_order(partners), [note]
