"""Putting the port's values in place of the model's outputs."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.names import is_inside_experts
from tenspan.testing.diffing.residuals import second_output
from tenspan.testing.masks import HUGE_MASK, MILDEST_MASK
from tenspan.testing.replaying.calls import cast
from tenspan.testing.replaying.layouts import Layout, layouts
from tenspan.testing.replaying.reference import Reference
from tenspan.testing.replaying.routing import Routing
from tenspan.testing.replaying.sources import Columns, Pairs, Source

SAME_ROW = 0.98  # Two rows of an expert belong to one token if their cosine is above this.


class Part(NamedTuple):
    columns: Columns
    source: Source
    layout: Layout | None  # It is None if the shapes cannot be reconciled.


class Placed(NamedTuple):
    """The port's values in the model's shape. They count only where `covered`, or everywhere."""

    values: Any
    covered: Any

    def only_covered(self, t: Any) -> Any:
        """Zeros add nothing to an error or a norm, and keep each row's number."""
        return t if self.covered is None else torch.where(self.covered, t, t.new_zeros(()))


@dataclass
class Plan:
    """How to get the port's value for one output. It is made when the model first returns it."""

    shape: tuple[int, ...]
    dtype: str
    parts: list[Part]
    products: int  # The model had multiplied by this many matrices by then.
    routing: Routing | None = None  # The output lists this routing's experts, or their weights.
    is_substituted: bool = True

    @property
    def fits(self) -> bool:
        return all(part.layout is not None for part in self.parts)

    @property
    def label(self) -> str:
        return ", ".join(part.source.label for part in self.parts)

    def placed(self, dump: Dump) -> Placed:
        pieces = [(part, part.source.read(dump)) for part in self.parts]
        values = covered = None
        for (columns, _, layout), piece in pieces:
            assert layout is not None
            if columns is None:
                return Placed(layout.arranged(piece), layout.covered)
            if values is None or covered is None:
                values, covered = piece.new_zeros(self.shape), torch.zeros(self.shape, dtype=bool)
            values[..., slice(*columns)] = layout.arranged(piece)
            covered[..., slice(*columns)] = True if layout.covered is None else layout.covered
        return Placed(values, covered)


# It gets an output's name, the value that was computed, and the port's.
Look = Callable[[str, Any, Placed], object]


class Substitution:
    """`plan` visits the model's own run, and `repeat` those of its twins."""

    def __init__(self, reference: Reference, dump: Dump, pairs: Pairs) -> None:
        self._reference, self._dump = reference, dump
        self._sources: dict[str, list[tuple[Columns, Source]]] = collections.defaultdict(list)
        for point, source in pairs.items():
            self._sources[point.name].append((point.columns, source))
        self.plans: dict[str, Plan] = {}
        self.routings: list[Routing] = []

    def plan(self, look: Look, outputs: dict[str, Any]) -> dict[str, Any]:
        for name, t in outputs.items():
            if name in self._sources and (plan := self._planned(name, t, outputs)) is not None:
                self.plans[name] = plan
        self._note_choices(outputs)
        return self.repeat(look, outputs)

    def repeat(self, look: Look, outputs: dict[str, Any]) -> dict[str, Any]:
        replacements = {}
        for name, t in outputs.items():
            plan = self.plans.get(name)
            if plan is not None and plan.fits and plan.shape == t.shape:
                placed = plan.placed(self._dump)
                look(name, t, placed)
                if plan.is_substituted and (t.is_floating_point() or plan.routing is not None):
                    replacements[name] = _merged(t, placed)
        return replacements

    def _planned(self, name: str, t: Any, outputs: dict[str, Any]) -> Plan | None:
        parts = []
        for columns, source in self._sources[name]:
            ours = t if columns is None else t[..., slice(*columns)]
            choices = [
                Part(columns, each, layout)
                for each in (source, *self._with_residual(name, source, outputs))
                for layout in layouts(ours.shape, self._shape(each), self._reference.batch(name))
            ]
            if len(choices) > 1:
                choices.sort(key=lambda part: self._error(part, ours))
            parts.append(next(iter(choices), Part(columns, source, None)))
        dtype = str(t.dtype).removeprefix("torch.")
        plan = Plan(tuple(t.shape), dtype, parts, self._reference.products)
        if is_inside_experts(name) and not self._has_same_tokens(plan, t):
            return None
        return plan

    def _shape(self, source: Source) -> tuple[int, ...]:
        return source.shape(self._dump.describe(source.name)[0])

    def _with_residual(self, name: str, source: Source, outputs: dict[str, Any]) -> list[Source]:
        second = second_output(source.name)
        if source != Source(source.name) or second not in self._dump.names:
            return []
        own = outputs.get(second_output(name))
        if own is not None and own.shape == outputs[name].shape:
            return []
        shapes = {self._dump.describe(each)[0] for each in (source.name, second)}
        return [source._replace(residual=second)] if len(shapes) == 1 else []

    def _error(self, part: Part, ours: Any) -> float:
        assert part.layout is not None
        theirs = part.layout.arranged(part.source.read(self._dump)).float()
        errors = Placed(theirs, part.layout.covered).only_covered(theirs - ours.float().cpu())
        return float(errors.nan_to_num(0, 0, 0).abs().sum())

    def _has_same_tokens(self, plan: Plan, t: Any) -> bool:
        """An expert has a row for each token that chose it, so one near tie moves all its rows."""
        if not plan.fits or self._shape(plan.parts[0].source)[-2:] != plan.shape[-2:]:
            return False
        theirs = plan.placed(self._dump).values.float()
        return bool((torch.cosine_similarity(theirs, t.float().cpu(), -1) > SAME_ROW).all())

    def _note_choices(self, outputs: dict[str, Any]) -> None:
        """A router returns experts and their weights, in an order that only the two share."""
        if not self.routings:
            return
        routing = self.routings[-1]
        alike = {name: t for name, t in outputs.items() if t.shape == routing.chosen.shape}
        experts = [name for name, t in alike.items() if not t.is_floating_point()]
        if not experts:
            return
        plans = [plan for name in alike if (plan := self.plans.get(name)) and plan.fits]
        is_usable = len(plans) == len(alike)
        if is_usable:
            chosen = self.plans[experts[0]].placed(self._dump).values
            is_usable = bool(((chosen >= 0) & (chosen < routing.scores.shape[-1])).all())
        for plan in plans:
            plan.routing, plan.is_substituted = routing, is_usable


def with_our_masks(theirs: Any, ours: Any) -> Any:
    """Each engine has its own value for what is masked, and they all mean the same."""
    if not (theirs.is_floating_point() and ours.numel() and ours.min() <= -HUGE_MASK):
        return theirs
    return torch.where((ours <= -HUGE_MASK) & (theirs <= MILDEST_MASK), ours, theirs)


def _merged(ours: Any, placed: Placed) -> Any:
    """The strides stay, for code that takes a view. A NaN would only hide later faults."""
    theirs = cast(placed.values, ours.dtype).to(ours.device)
    is_used = None if placed.covered is None else placed.covered.to(ours.device)
    if not theirs.sum(dtype=torch.float32).isfinite():
        is_used = theirs.isfinite() if is_used is None else theirs.isfinite() & is_used
    if is_used is not None:
        theirs = torch.where(is_used, theirs, ours)
    return theirs if theirs.stride() == ours.stride() else torch.empty_like(ours).copy_(theirs)
