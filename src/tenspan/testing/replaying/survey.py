"""Finding out, from a few elements of each, which of a dump's tensors resemble which outputs.

Everything else that the model computes is looked at too. A port's tensor that is nearer to such a
decoy than to any module's output, as a norm before its weight is, has no partner.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.names import first_output, first_use, is_inside_experts
from tenspan.testing.replaying.layouts import Batch, Shape, layouts
from tenspan.testing.replaying.reference import Reference, has_matrix
from tenspan.testing.replaying.sources import Columns, Pairs, Point, Source
from tenspan.testing.replaying.substitution import Substitution

# A distance is the mean of |a - e| / (|a| + |e|) over the elements, which no outlier can rule.
# It is about 0.72 for unrelated tensors.
SURE, LIKELY, FAR = 0.1, 0.45, 1.0
SAMPLE, GLANCE, WORTH_A_LOOK = 512, 48, 0.56
MIN_ELEMENTS, MIN_LIKELY_ELEMENTS = 4, 32
MAX_FUSED = 18  # A fused tensor is no more than this many times as wide as one of its parts.
MIN_PART = 8


class Output(NamedTuple):
    place: int
    shape: Shape
    batch: Batch
    is_product: bool
    origin: str  # This output first had the tensor. The modules around it may return it too.


@dataclass
class Survey:
    """What one run of the model showed. Distances of `LIKELY` or more are left out."""

    outputs: dict[str, Output] = field(default_factory=dict)
    near: dict[Source, dict[Point, float]] = field(default_factory=dict)
    decoys: dict[Source, float] = field(default_factory=dict)

    def distance(self, point: Point, source: Source) -> float:
        return self.near.get(source, {}).get(point, FAR)

    def nearest(self, source: Source) -> float:
        return min([self.decoys.get(source, FAR), *self.near.get(source, {}).values()])

    def fits(self, point: Point, shape: Shape) -> bool:
        if point.name not in self.outputs:
            return False
        output = self.outputs[point.name]
        ours = Source(point.name, point.columns).shape(output.shape)
        return bool(layouts(ours, shape, output.batch))


class _Group(NamedTuple):
    """Sources of one shape, with their values at the same flat `places`."""

    sources: list[Source]
    places: Any
    values: np.ndarray


class Surveyor:
    """Holds a sample of each of the dump's `names`, and nothing more of them."""

    def __init__(self, reference: Reference, dump: Dump, names: Sequence[str]) -> None:
        self._reference, self._dump = reference, dump
        self._names: dict[Shape, list[str]] = collections.defaultdict(list)
        for name in names:
            self._names[dump.describe(name)[0]].append(name)
        self._groups: dict[tuple[Shape, Columns], _Group] = {}
        self._places: dict[object, list[tuple[Any, Any]]] = {}
        self.runs = 0

    def sample(self, name: str) -> np.ndarray:
        group = self._group(self._dump.describe(name)[0], None)
        return np.asarray(group.values[group.sources.index(Source(name))])

    def run(self, pairs: Pairs, *, with_decoys: bool = True) -> Survey:
        """With the port's values in place of the outputs in `pairs`."""
        self.runs += 1
        survey, substitution = Survey(), Substitution(self._reference, self._dump, pairs)

        origins = WeakIdKeyDictionary()

        def visit(outputs: dict[str, Any]) -> dict[str, Any]:
            replacements = substitution.plan(lambda *_: None, outputs)
            for name, t in outputs.items():
                if t.is_floating_point() and not is_inside_experts(name):
                    origin, version = origins.get(t, (name, None))
                    origin = origin if version == t._version else name
                    self._add_output(survey, name, t, origin)
                    passed_on = replacements.get(name, t)
                    origins[passed_on] = origin, passed_on._version
            return replacements

        add_decoy = functools.partial(self._add_decoy, survey)
        self._reference.run(visit, observer=_Results(add_decoy) if with_decoys else None)
        return survey

    def _add_output(self, survey: Survey, name: str, t: Any, origin: str) -> None:
        module = self._reference.parts.get(first_use(first_output(name)))
        is_product = module is not None and has_matrix(module) and t.ndim > 1
        batch, shape = self._reference.batch(name), tuple(t.shape)
        survey.outputs[name] = Output(len(survey.outputs), shape, batch, is_product, origin)
        for theirs in self._names:
            for ours, columns in [(None, None), *(_parts(shape, theirs) if is_product else ())]:
                part = t if ours is None else t[..., slice(*ours)]
                for source, distance in self._distances(part, theirs, columns, batch):
                    found = survey.near.setdefault(source, {})
                    found[Point(name, ours)] = min(distance, found.get(Point(name, ours), FAR))
        if t.ndim > 1 and shape[-1] == batch.vocabulary:
            self._add_decoy(survey, t.log_softmax(-1))
            self._add_decoy(survey, t.softmax(-1))

    def _add_decoy(self, survey: Survey, t: Any) -> None:
        batch = self._reference.batch("encoder")
        for theirs in self._names:
            for source, distance in self._distances(t, theirs, None, batch):
                survey.decoys[source] = min(distance, survey.decoys.get(source, FAR))

    def _distances(
        self, t: Any, whole: Shape, columns: Columns, batch: Batch
    ) -> Iterator[tuple[Source, float]]:
        theirs = Source("", columns).shape(whole)
        key = t.shape, theirs, batch.real is None or batch.real.numpy().tobytes()
        if key not in self._places:
            self._places[key] = list(_corresponding(tuple(t.shape), theirs, batch))
        for taken, our_places in self._places[key]:
            group = self._group(whole, columns)
            ours = torch.take(t, our_places.to(t.device)).float().cpu().numpy()
            # A glance rules out nearly all of them.
            glance = distances(group.values[:, taken[:GLANCE]], ours[:GLANCE], unknown=0)
            numbers = np.flatnonzero(glance < WORTH_A_LOOK)
            if not len(numbers):
                continue
            found = distances(group.values[numbers][:, taken], ours)
            limit = LIKELY if len(ours) >= MIN_LIKELY_ELEMENTS else SURE
            for number, distance in zip(numbers[found < limit], found[found < limit], strict=True):
                yield group.sources[number], float(distance)

    def _group(self, shape: Shape, columns: Columns) -> _Group:
        if (shape, columns) not in self._groups:
            sources = [Source(name, columns) for name in self._names[shape]]
            places = _sampled_places(sources[0].shape(shape))
            rows = [torch.take(each.read(self._dump), places).float().numpy() for each in sources]
            if columns is None:
                order = {name: number for number, name in enumerate(self._dump.names)}
                for number, (first, second) in enumerate(itertools.pairwise(sources.copy())):
                    if order[second.name] == order[first.name] + 1:
                        sources.append(first._replace(residual=second.name))
                        rows.append(rows[number] + rows[number + 1])
            self._groups[shape, columns] = _Group(sources, places, np.stack(rows))
        return self._groups[shape, columns]


class _Results(TorchFunctionMode):  # type: ignore[misc]
    """Shows every float tensor that torch returns."""

    def __init__(self, look: Any) -> None:
        super().__init__()
        self._look = look

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            is_float = type(result) is torch.Tensor and result.is_floating_point()
            if is_float and result.layout == torch.strided and not result.is_meta:
                for t in (result, *_steps_within(func, args, kwargs or {}, result)):
                    self._look(t)
        return result


def _steps_within(func: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> Iterator[Any]:
    """An engine's graph may have a node for what torch does within one call."""
    if func is functional.linear and (bias := (*args, None)[2]) is not None:
        yield result - bias
    elif func is torch.addmm:
        yield result - args[0]
    elif func in (functional.layer_norm, functional.rms_norm) and len(args) == 2:
        yield (plain := func(args[0].float(), args[1], eps=kwargs.get("eps")))
        if kwargs.get("weight") is not None:
            yield plain * kwargs["weight"]


def distances(theirs: np.ndarray, ours: np.ndarray, unknown: float = FAR) -> np.ndarray:
    """For each row of `theirs`. Elements that are zero on both sides say nothing."""
    with np.errstate(all="ignore"):
        sizes = abs(theirs) + abs(ours)
        each = np.fmin(abs(theirs - ours) / sizes, FAR)
        is_live = (sizes != 0) & ~(np.isinf(ours) & (theirs == ours))
        counts = is_live.sum(-1)
        return np.where(counts >= MIN_ELEMENTS, (each * is_live).sum(-1) / counts, unknown)


@functools.cache
def _sampled_places(shape: Shape) -> Any:
    size = math.prod(shape)
    return torch.from_numpy(np.random.default_rng(0).choice(size, min(size, SAMPLE), replace=False))


def _corresponding(ours: Shape, theirs: Shape, batch: Batch) -> Iterator[tuple[Any, Any]]:
    """For each layout, which of the sampled elements the model has, and at which flat places."""
    for layout in layouts(ours, theirs, batch):
        places = _sampled_places(theirs)
        numbers = torch.zeros(math.prod(theirs), dtype=torch.int16)
        numbers[places] = torch.arange(1, len(places) + 1, dtype=torch.int16)
        arranged = layout.arranged(numbers.view(theirs))
        arranged = (arranged if layout.covered is None else arranged * layout.covered).reshape(-1)
        our_places = arranged.nonzero()[:, 0]
        taken, order = arranged[our_places].sort()
        yield taken.numpy() - 1, our_places[order]


def _parts(ours: Shape, theirs: Shape) -> Iterator[tuple[Columns, Columns]]:
    """One side may fuse Q, K and V, or the gate with the up projection. K is as wide as V."""
    if len(theirs) < 2:
        return
    narrow, wide = sorted((ours[-1], theirs[-1]))
    if MIN_PART <= narrow < wide <= MAX_FUSED * narrow:
        for start in {0, wide - narrow, max(wide - 2 * narrow, 0)}:
            columns = start, start + narrow
            yield (columns, None) if ours[-1] == wide else (None, columns)
