"""Which tensors of two dumps are compared, in which order, and which are left over."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.names import (
    MODEL_OUTPUT,
    Globs,
    Renaming,
    is_model_output,
    likely_order,
)


class Pairing(NamedTuple):
    partners: dict[str, str]  # These map expected names to actual ones, in execution order.
    in_baseline: dict[str, str]  # These map expected names to the baseline's.
    unmatched: list[TensorDiff]
    notes: list[str]


@dataclass(frozen=True)
class NameMatcher:
    """Pairs tensors by their names, under the options `map` and `only`."""

    renaming: Renaming
    globs: Globs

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
        if baseline is not None:
            _require_names(baseline, order, in_baseline)

        if unmatched:
            notes.append(
                "--map joins names that differ, and --only leaves out those of one dump alone"
            )
        elif not order:
            only = " ".join(self.globs)
            notes.append(f"--only {only} matches no name" if only else "the dumps are empty")
        if order or unmatched:
            unmatched += self._idle_globs([*expected.names, *actual.names])
        return Pairing({name: partners[name] for name in order}, in_baseline, unmatched, notes)

    def _excused_from_output(self, *dumps: Dump | None) -> Dump | None:
        """An engine's own dump need not have the model's output, and an older trace has none."""
        if MODEL_OUTPUT in self.globs:
            return None
        return next((d for d in dumps if d and not any(map(is_model_output, d.names))), None)

    def _partners(self, expected: Dump, other: Dump) -> dict[str, str]:
        if expected.is_lone or other.is_lone:
            # A file's name need not be its tensor's, so it pairs with whatever one tensor is left.
            ours, theirs = (
                [name for name in dump.names if dump.is_lone or self.globs.select([name])]
                for dump in (expected, other)
            )
            ours, theirs = (
                [n for n in each if n != MODEL_OUTPUT] or each for each in (ours, theirs)
            )
            if len(ours) == len(theirs) == 1 and self.globs.select(ours + theirs):
                return {ours[0]: theirs[0]}
        return self.renaming.partners(expected.names, other.names, self.globs)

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
        return self.globs.select(self.renaming.aliases(name))

    def _idle_globs(self, names: Iterable[str]) -> Iterator[TensorDiff]:
        """A mistyped glob among good ones would leave its tensors unchecked."""
        aliases = (alias for name in names for alias in self.renaming.aliases(name))
        for glob in self.globs.idle(aliases):
            yield TensorDiff(glob, problem="missing from both dumps, though --only asks for it")


def _require_names(baseline: Dump, needed: Iterable[str], partners: Mapping[str, str]) -> None:
    for name in needed:
        if name not in partners:
            raise ValueError(
                f"{baseline.label}: the baseline lacks {name!r}; record it like the other two "
                "dumps, or leave that name out with --only"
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
