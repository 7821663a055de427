"""The pairs that one survey suggests: by the patterns in names, and then by value alone."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping

from tenspan.testing.diffing.names import first_output, is_model_output
from tenspan.testing.replaying.families import (
    Family,
    Rule,
    families_of,
    has_number,
    likeness,
    rules_joining,
)
from tenspan.testing.replaying.layouts import Shape
from tenspan.testing.replaying.sources import Pairs, Point, Source
from tenspan.testing.replaying.survey import FAR, LIKELY, SURE, Survey

DECOY_MARGIN = 1.25  # A module's output is also a decoy, so a decoy must be clearly nearer to win.
SAME = 1e-6  # Outputs whose distances differ by less are one tensor under several names.
MIN_FITTING = 0.8  # A rule must find an output of the right shape for this share of its family.
MIN_GAIN = 2  # A sum counts only if it is this many times nearer than either of its terms.


class Nearest:
    """Adds to `pairs`, and never changes one that is there."""

    def __init__(self, survey: Survey, shapes: Mapping[str, Shape], pairs: Pairs) -> None:
        self._survey, self._shapes = survey, shapes
        self.pairs = dict(pairs)
        self._taken_points = _Taken(pairs)
        self._taken_sources = _Taken(
            [Point(name, source.columns) for source in pairs.values() for name in source.names]
        )
        self._sources: dict[str, list[Source]] = collections.defaultdict(list)
        for source in survey.near:
            self._sources[source.name].append(source)
        self._of_ruled_families: set[str] = set()
        self._holders = {self._origin(point): (point, source) for point, source in pairs.items()}

    def add(self, point: Point, source: Source) -> bool:
        theirs = [Point(name, source.columns) for name in source.names]
        if point in self._taken_points or any(each in self._taken_sources for each in theirs):
            return False
        self.pairs[point] = source
        self._holders[self._origin(point)] = point, source
        self._taken_points.add(point)
        for each in theirs:
            self._taken_sources.add(each)
        return True

    def _origin(self, point: Point) -> Point:
        output = self._survey.outputs.get(point.name)
        return point if output is None else point._replace(name=output.origin)

    def _is_second_best(self, point: Point, source: Source) -> bool:
        """Whether a nearer tensor is paired with this output already, under another name."""
        holder = self._holders.get(self._origin(point))
        nearest = FAR if holder is None else self._survey.distance(*holder)
        return self._survey.distance(point, source) > DECOY_MARGIN * nearest + SAME

    def best(self, source: Source) -> list[Point]:
        """The output that is nearest, under all its names in the order of the run."""
        near = self._survey.near.get(source, {})
        least = min(near.values(), default=FAR)
        if least > DECOY_MARGIN * self._survey.decoys.get(source, FAR) + SAME:
            return []
        return [point for point, distance in near.items() if distance < least + SAME]

    def add_sums(self) -> None:
        """A layer's update and its residual, where the dump lacks their sum."""
        whole = [source for source in self._survey.near if source == Source(source.name)]
        has_partner = {p for s in whole if self._survey.nearest(s) < SURE for p in self.best(s)}
        for source in [source for source in self._survey.near if source.residual]:
            for point in self.best(source)[-1:]:
                distance = self._survey.distance(point, source)
                alone = min(self._survey.distance(point, Source(name)) for name in source.names)
                if distance < min(SURE, alone / MIN_GAIN) and point not in has_partner:
                    self._add_sums_like(self._preferred(source, self.best(source)), source)

    def _add_sums_like(self, point: Point, source: Source) -> None:
        """The sum, and those whose names differ from it only in their number."""
        if not self.add(point, source):
            return
        each = (next(families_of(name), None) for name in (point.name, *source.names))
        if len(found := [*filter(None, each)]) < 3:
            return
        for step in range(-found[0][1], len(self._shapes)):
            ours, update, residual = (family.member(number + step) for family, number in found)
            shape = self._shapes.get(update)
            if (
                shape
                and shape == self._shapes.get(residual)
                and self._survey.fits(Point(ours), shape)
            ):
                self.add(Point(ours), Source(update, residual=residual))

    def add_families(self, families: Mapping[Family, Mapping[int, str]]) -> None:
        """Most of a family decides for all of it, so a faulty member is placed with the rest."""
        found = [each for item in families.items() for each in self._rules(*item)]
        for _, rule in sorted(found, key=lambda each: each[0]):
            members = families[rule.theirs].items()
            pairs = [(rule.point(n), Source(name, rule.their_columns)) for n, name in members]
            if 2 * sum(itertools.starmap(self._is_second_best, pairs)) > len(pairs):
                continue
            for point, source in pairs:
                fits = self._survey.fits(point, source.shape(self._shapes[source.name]))
                if fits and not self._is_a_later_output(point, source):
                    self.add(point, source)

    def _is_a_later_output(self, point: Point, source: Source) -> bool:
        """The last of transformers' hidden states is not the last layer's, but the final norm's."""
        best, outputs = self.best(source), self._survey.outputs
        if not best or has_number(best[0].name) or self._survey.distance(best[0], source) >= SURE:
            return False
        is_far = self._survey.distance(point, source) > MIN_GAIN * self._survey.nearest(source)
        return is_far and outputs[best[0].name].place > outputs[point.name].place

    def _rules(self, family: Family, members: Mapping[int, str]) -> Iterator[tuple[float, Rule]]:
        """Those that most of the evidence supports, each with its mean distance."""
        votes: dict[Rule, list[float]] = collections.defaultdict(list)
        evidence = 0.0
        for number, name in members.items():
            sources = [each for each in self._sources[name] if not each.residual]
            evidence += _weight(min(map(self._survey.nearest, [Source(name), *sources])))
            for source in sources:
                for point in self.best(source):
                    for rule in rules_joining(family, number, source, point):
                        votes[rule].append(self._survey.distance(point, source))
        support = {rule: sum(map(_weight, found)) for rule, found in votes.items()}
        winners = [
            rule
            for rule in votes
            if support[rule] > evidence / 2 and self._fitting(rule, members) >= MIN_FITTING
        ]
        # Of the names for one tensor, the module that returns it last holds all that led to it.
        winners.sort(key=lambda rule: (round(support[rule], 4), likeness(family, rule.ours)))
        for rule in reversed(winners):
            self._of_ruled_families.update(members.values())
            yield round(sum(votes[rule]) / len(votes[rule]), 4) - len(votes[rule]), rule
        if not winners and 2 * sum(map(self.is_explained, members.values())) > len(members) > 2:
            alike = len({self._shapes[name] for name in members.values()}) <= 2
            if alike and self._is_one_per_layer(members):
                self._of_ruled_families.update(members.values())

    def _is_one_per_layer(self, members: Mapping[int, str]) -> bool:
        numbers = sorted(members)
        return numbers[-1] - numbers[0] == len(numbers) - 1 and not any(
            self._survey.nearest(Source(name)) < SURE / 10 and self.best(Source(name))
            for name in members.values()
        )

    def _fitting(self, rule: Rule, members: Mapping[int, str]) -> float:
        shapes = {
            n: Source("", rule.their_columns).shape(self._shapes[m]) for n, m in members.items()
        }
        fitting = sum(self._survey.fits(rule.point(n), shape) for n, shape in shapes.items())
        # Hidden states are often numbered from the embedding on, which is one more than the layers.
        return 1.0 if fitting == len(members) - 1 > 1 else fitting / len(members)

    def is_explained(self, name: str) -> bool:
        """Whether the model computes this tensor, though no module returns it."""
        return self._survey.decoys.get(Source(name), FAR) < LIKELY and not self.best(Source(name))

    def add_singles(self, limit: float) -> None:
        """Tensors with equal values take the names for that value in order."""
        claims: dict[tuple[Point, ...], list[Source]] = collections.defaultdict(list)
        for source in self._survey.near:
            points = self.best(source)
            bound = SURE if source.name in self._of_ruled_families else limit
            is_free = not source.residual and Point(*source[:2]) not in self._taken_sources
            if is_free and points and self._survey.distance(points[0], source) < bound:
                claims[tuple(points)].append(source)
        order = {name: number for number, name in enumerate(self._shapes)}
        # A whole tensor comes before its parts, and a near one before a far one.
        for aliases, sources in sorted(claims.items(), key=lambda claim: self._rank(*claim)):
            least = min(map(self._survey.nearest, sources))
            sources = [s for s in sources if self._survey.nearest(s) <= DECOY_MARGIN * least + SAME]
            sources.sort(key=lambda source: order[source.name])
            free = [point for point in aliases if point not in self._taken_points]
            if (holder := self._holders.get(self._origin(aliases[0]))) and holder[0] in aliases:
                place = aliases.index(holder[0])
                is_later = order[sources[0].name] > order.get(holder[1].name, -1)
                free = [point for point in free if (aliases.index(point) > place) == is_later]
            if len(sources) == 1 and free:
                free = [self._preferred(sources[0], free)]
            for point, source in zip(free, sources, strict=False):
                if not self._is_second_best(point, source):
                    self.add(point, source)

    def _rank(self, points: tuple[Point, ...], sources: list[Source]) -> tuple[bool, float]:
        is_part = points[0].columns is not None or all(source.columns for source in sources)
        return is_part, min(self._survey.distance(points[0], source) for source in sources)

    @staticmethod
    def _preferred(source: Source, aliases: list[Point]) -> Point:
        """A layer's name says more than the model's, which may return the same tensor."""
        main = [point for point in aliases if first_output(point.name) == point.name] or aliases
        main = [point for point in main if not is_model_output(point.name)] or main
        most = max(likeness([source.name], [point.name]) for point in main)
        main = [point for point in main if likeness([source.name], [point.name]) == most]
        return next((point for point in reversed(main) if has_number(point.name)), main[0])


class _Taken:
    """Tensors, or ranges of their columns, that are in a pair already."""

    def __init__(self, points: Collection[Point]) -> None:
        self._columns: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        for point in points:
            self.add(point)

    def add(self, point: Point) -> None:
        self._columns[point.name].append(point.columns or (0, float("inf")))

    def __contains__(self, point: Point) -> bool:
        start, stop = point.columns or (0, float("inf"))
        return any(start < end and begin < stop for begin, end in self._columns.get(point.name, ()))


def _weight(distance: float) -> float:
    return 0.0 if distance >= LIKELY else 1.0 if distance < SURE else SURE / distance / 2
