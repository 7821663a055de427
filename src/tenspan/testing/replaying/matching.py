"""Finding the model's output for each of a dump's tensors: by name, by value, and by trial.

A faulty tensor makes all later ones differ from the model's. Once it is placed and substituted,
they agree again. So surveys alternate with pairing, and a guess is kept if it helps what follows.
"""

import functools
import itertools
import math
import re
import statistics
from collections.abc import Iterator

from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.names import (
    MODEL_OUTPUT,
    Renaming,
    Selection,
    first_output,
    first_use,
)
from tenspan.testing.diffing.residuals import second_output
from tenspan.testing.replaying.families import grouped
from tenspan.testing.replaying.nearest import Nearest
from tenspan.testing.replaying.reference import Reference
from tenspan.testing.replaying.sources import Pairs, Point, Source
from tenspan.testing.replaying.survey import FAR, LIKELY, SURE, Survey, Surveyor, distances

MAX_ROUNDS = 6
MAX_TRIALS = 8  # For one place at which the dump and the model part.
MAX_RUNS = 40
STANDS_OUT = 3  # A distance stands out if it is this many times the median one.
HELPS = 0.7  # A guess helps if it leaves the tensors after it with this share of their distance.
LOOK_AHEAD, NEIGHBOURS = 12, 3
_LOGITS = re.compile(r"logits|result_output|<output>", re.IGNORECASE)


def match(reference: Reference, dump: Dump, renaming: Renaming, selection: Selection) -> Pairs:
    pairs: Pairs = {}
    has_others = False
    for name in dump.names:
        aliases = renaming.aliases(name)
        ours = next((a for a in aliases if first_use(first_output(a)) in reference.parts), None)
        if ours is None:
            has_others |= _has_values(dump, name)
        elif pairs.setdefault(Point(ours), Source(name)).name != name:
            raise ValueError(
                f"the map joins both {pairs[Point(ours)].name!r} and {name!r} to {ours!r}; "
                "narrow a rule, or add one that renames the other"
            )
    if has_others:
        sampled = [name for name in dump.names if _has_values(dump, name)]
        pairs = _Search(reference, dump, sampled, pairs).pairs()
    names = {point: [point.name, *source.names] for point, source in pairs.items()}
    for glob in selection.only.idle(itertools.chain(*names.values())):
        raise ValueError(
            f"--only {glob} matches no tensor that both the dump and the model have; "
            "run without it to see their names"
        )
    return {point: source for point, source in pairs.items() if selection.holds(names[point])}


def _has_values(dump: Dump, name: str) -> bool:
    shape, dtype = dump.describe(name)
    return dtype._category == "float" and bool(shape) and 0 not in shape


class _Search:
    def __init__(self, reference: Reference, dump: Dump, names: list[str], named: Pairs) -> None:
        self._surveyor, self._named = Surveyor(reference, dump, names), named
        self._shapes = {name: dump.describe(name)[0] for name in names}
        self._order = {name: number for number, name in enumerate(dump.names)}
        self._is_ordered = not dump.lost_its_order()
        self._families = grouped(names)
        self._tried: set[str] = set()

    def pairs(self) -> Pairs:
        survey = self._surveyor.run(self._named)
        if by_chance := self._named_by_chance(survey):
            self._named = {p: s for p, s in self._named.items() if p not in by_chance}
            survey = self._surveyor.run(self._named)
        pairs, survey = self._settled(self._named, survey)
        while self._surveyor.runs < MAX_RUNS and (guess := self._helpful(pairs, survey)):
            pairs, survey = self._settled(guess, self._surveyor.run(guess))
        return self._with_last(
            self._with_output(self._without_lookalikes(pairs, survey), survey), survey
        )

    def _named_by_chance(self, survey: Survey) -> list[Point]:
        """Among names of the port's own, one such as "norm" may mean another tensor."""
        if 2 * len(self._named) > len(self._shapes):
            return []
        return [
            point
            for point, source in self._named.items()
            if point.name == source.name
            and second_output(source.name) not in self._order
            and survey.nearest(source) < SURE / 10
            and survey.distance(point, source) > SURE
        ]

    def _settled(self, pairs: Pairs, survey: Survey) -> tuple[Pairs, Survey]:
        """`pairs`, with all that surveys then find. Only a sure match is substituted at first."""
        for _ in range(MAX_ROUNDS):
            found = self._suggested(survey, pairs, SURE)
            found = self._suggested(survey, pairs, LIKELY) if found == pairs else found
            if found == pairs:
                break
            pairs, survey = found, self._surveyor.run(found)
        return pairs, survey

    def _suggested(self, survey: Survey, pairs: Pairs, limit: float) -> Pairs:
        nearest = Nearest(survey, self._shapes, pairs)
        nearest.add_sums()
        nearest.add_families(self._families)
        nearest.add_singles(limit)
        if limit == SURE:
            return nearest.pairs
        # A loose match may be only the echo of an earlier one, so they are taken one at a time.
        new = [point for point in nearest.pairs if point not in pairs]
        first = sorted(new, key=lambda point: survey.outputs[point.name].place)
        count = max(len(first) // 2, 1) if len(first) > MAX_ROUNDS else 1
        return pairs | {point: nearest.pairs[point] for point in first[:count]}

    def _in_order(self, pairs: Pairs, survey: Survey) -> list[tuple[Point, Source]]:
        found = [(p, s) for p, s in pairs.items() if p.name in survey.outputs]
        return sorted(found, key=lambda item: survey.outputs[item[0].name].place)

    def _usual(self, pairs: Pairs, survey: Survey) -> float:
        found = [survey.distance(*pair) for pair in self._in_order(pairs, survey)]
        near = [distance for distance in found if 0 < distance < SURE]
        return max(statistics.median(near) if near else 0.0, 1e-4)

    def _strays(self, pairs: Pairs, survey: Survey) -> list[str]:
        """The tensors that have no partner, and that nothing in the model resembles."""
        paired = {name for source in pairs.values() for name in source.names}
        limit = min(STANDS_OUT * self._usual(pairs, survey), SURE)
        return [n for n in self._shapes if n not in paired and survey.nearest(Source(n)) > limit]

    def _helpful(self, pairs: Pairs, survey: Survey) -> Pairs | None:
        """`pairs`, with a guess for the first stray tensors that may have led later ones astray."""
        for later, guesses in self._guesses(pairs, survey):
            before = _total(survey, later)
            best, least = None, HELPS * before
            for guess in itertools.islice(guesses, MAX_TRIALS):
                if self._surveyor.runs >= MAX_RUNS:
                    break
                total = _total(self._surveyor.run(pairs | guess, with_decoys=False), later)
                if total < least - 1e-9:
                    best, least = guess, total
                if least < before / LOOK_AHEAD:
                    break
            if best is not None:
                return pairs | best
        return None

    def _guesses(
        self, pairs: Pairs, survey: Survey
    ) -> Iterator[tuple[list[Source], Iterator[Pairs]]]:
        """For each place where things go wrong, the tensors to watch and the guesses to try."""
        strays, limit = self._strays(pairs, survey), STANDS_OUT * self._usual(pairs, survey)
        yield from self._residual_streams(pairs, survey, strays)
        if not self._is_ordered:
            return
        placed = {s.name: p for p, s in pairs.items() if p.name in survey.outputs}
        paired = {name for source in pairs.values() for name in source.names}
        start, gap = -1, []
        for name in [*self._order, None]:
            point = placed.get(name) if name is not None else None
            if name is not None and point is None:
                # A tensor without its bias equals a decoy, but is near its output too.
                is_near = Source(name) in survey.near and name not in paired
                gap += [name] * (name in strays or is_near)
                continue
            stop = len(survey.outputs) if point is None else survey.outputs[point.name].place
            is_off = point is None or survey.distance(point, pairs[point]) > limit
            if gap and is_off and gap[0] not in self._tried:
                self._tried.add(gap[0])
                later = [n for n in self._shapes if self._order[n] > self._order[gap[0]]]
                watched = [name] if name is not None else later[:LOOK_AHEAD]
                if watched:
                    between = [*survey.outputs][start + 1 : stop]
                    yield [*map(Source, watched)], self._between(pairs, survey, gap, between)
            start, gap = stop, []

    def _between(
        self, pairs: Pairs, survey: Survey, gap: list[str], outputs: list[str]
    ) -> Iterator[Pairs]:
        taken = {point.name for point in pairs}
        for name in gap[:3]:
            fitting = [
                o for o in outputs if o not in taken and survey.fits(Point(o), self._shapes[name])
            ]
            # A layer's output is dumped more often than its parts, and repairs more.
            fitting = sorted(fitting[:LOOK_AHEAD], key=lambda output: output.count("."))
            for output in fitting:
                yield {Point(output): Source(name)}

    def _residual_streams(
        self, pairs: Pairs, survey: Survey, strays: list[str]
    ) -> Iterator[tuple[list[Source], Iterator[Pairs]]]:
        """After a gross fault in the first layer, no layer's output resembles the model's."""
        layers = {f: m for f, m in grouped(survey.outputs).items() if not f.after}
        for family, ours in sorted(layers.items(), key=lambda item: len(item[0].before))[:2]:
            if family.before in self._tried or any(Point(name) in pairs for name in ours.values()):
                continue
            self._tried.add(family.before)
            candidates = [
                [members[number] for number in sorted(members)][-len(ours) :]
                for members in self._families.values()
                if 0 <= len(members) - len(ours) <= 1
                and sum(name in strays for name in members.values()) >= len(ours) - 1
            ]
            points = [Point(ours[number]) for number in sorted(ours)]
            for names in sorted(candidates, key=self._unsteadiness)[:3]:
                guess = dict(zip(points, map(Source, names), strict=True))
                if all(survey.fits(p, self._shapes[s.name]) for p, s in guess.items()):
                    yield [*guess.values()][1:], iter([guess])

    def _unsteadiness(self, names: list[str]) -> float:
        """A residual stream changes little from one layer to the next."""
        alike = [
            pair for pair in itertools.pairwise(names) if len({*map(self._shapes.get, pair)}) == 1
        ]
        sample = self._surveyor.sample
        found = [float(distances(sample(one), sample(other))) for one, other in alike]
        return statistics.median(found) if found else FAR

    def _without_lookalikes(self, pairs: Pairs, survey: Survey) -> Pairs:
        """A tensor that is only like its partner harms what follows. A faulty one does not."""
        ordered, limit = self._in_order(pairs, survey), STANDS_OUT * self._usual(pairs, survey)
        # A name may mean something else in the port, as vLLM's act_fn includes the gating.
        doubtful = [
            (point, source)
            for point, source in ordered
            if survey.distance(point, source) > limit
            and (point not in self._named or self._is_decoy(source, survey.distance(point, source)))
        ]
        off = {source.name for _, source in doubtful}
        groups = [[*members.values()] for members in self._families.values()]
        groups = [names for names in groups if 2 * len(off.intersection(names)) > len(names)]
        in_families = {name for members in self._families.values() for name in members.values()}
        groups += [
            [source.name]
            for point, source in doubtful
            if source.name not in in_families and survey.distance(point, source) >= SURE
        ]
        for names in groups[:MAX_TRIALS]:
            places = [n for n, (_, source) in enumerate(ordered) if source.name in names]
            later = {source for n in places for _, source in ordered[n + 1 : n + 1 + NEIGHBOURS]}
            watched = [source for source in later if source.name not in names]
            rest = {point: source for point, source in pairs.items() if source.name not in names}
            if watched:
                without = self._surveyor.run(rest, with_decoys=False)
                if _total(without, watched) < HELPS * _total(survey, watched):
                    pairs, survey = rest, without
        return pairs

    def _is_decoy(self, source: Source, distance: float) -> bool:
        return distance > SURE and self._plain.decoys.get(source, FAR) < SURE

    @functools.cached_property
    def _plain(self) -> Survey:
        """A wrong substitution would keep the model from computing the decoy."""
        return self._surveyor.run({})

    def _with_output(self, pairs: Pairs, survey: Survey) -> Pairs:
        """Nothing follows the port's last tensor, so only its shape and name can place it."""
        if MODEL_OUTPUT not in survey.outputs or Point(MODEL_OUTPUT) in pairs:
            return pairs
        output = Point(MODEL_OUTPUT)
        last = max((self._order[source.name] for source in pairs.values()), default=-1)
        fitting = [name for name, shape in self._shapes.items() if survey.fits(output, shape)]
        for point, source in pairs.items():
            # A port that leaves out a soft cap or a scale returns what the last layer does.
            is_logits = source.name in fitting and _LOGITS.search(source.name)
            differs = survey.distance(output, source) > survey.distance(point, source) + 1e-6
            if is_logits and differs and self._order[source.name] == last:
                return {p: s for p, s in pairs.items() if p != point} | {output: source}
        strays = [name for name in self._lone_strays(pairs, survey) if name in fitting]
        ours = survey.outputs[MODEL_OUTPUT]
        has_logits = any(source.name in fitting for source in pairs.values())
        lacks_logits = ours.shape[-1:] == (ours.batch.vocabulary,) and not has_logits
        tail = [name for name in strays if self._order[name] > last or lacks_logits]
        if not pairs or not tail:
            return pairs
        head = next(
            (name for name, each in reversed(survey.outputs.items()) if each.is_product), ""
        )
        if has_logits or not head or not self._is_output(pairs, head, tail[0]):
            return pairs | {output: Source(tail[-1])}
        return pairs | dict(zip([Point(head), output], map(Source, tail), strict=False))

    def _lone_strays(self, pairs: Pairs, survey: Survey) -> list[str]:
        others = {source.name for source in self._named.values()}
        for members in self._families.values():
            if len({*map(self._shapes.get, members.values())}) == 1 and len(members) > 2:
                others.update(members.values())  # These are one for each layer.
        return [name for name in self._strays(pairs, survey) if name not in others]

    def _with_last(self, pairs: Pairs, survey: Survey) -> Pairs:
        """A dump that stops before the logits may end with the output of the next module."""
        ordered = self._in_order(pairs, survey)
        if not ordered or not self._is_ordered:
            return pairs
        last = max(self._order[source.name] for _, source in ordered)
        before = survey.outputs[ordered[-1][0].name]
        later = (item for item in survey.outputs.items() if item[1].place > before.place)
        following = next((item for item in later if item[1].origin != before.origin), None)
        tail = [name for name in self._lone_strays(pairs, survey) if self._order[name] > last]
        if following is None or len(tail) != 1:
            return pairs
        point, shape = Point(following[0]), self._shapes[tail[0]]
        is_whole = math.prod(shape) == math.prod(following[1].shape)
        return pairs | {point: Source(tail[0])} if is_whole and survey.fits(point, shape) else pairs

    def _is_output(self, pairs: Pairs, head: str, name: str) -> bool:
        """Whether the model returns what its `head` does."""
        survey = self._surveyor.run(pairs | {Point(head): Source(name)}, with_decoys=False)
        return survey.distance(Point(MODEL_OUTPUT), Source(name)) < 1e-6


def _total(survey: Survey, sources: list[Source]) -> float:
    """Decoys do not count, since a trial runs without them. Nor does a substituted value."""

    def nearest(source: Source) -> float:
        near = survey.near.get(source, {}).items()
        first = (d for point, d in near if survey.outputs[point.name].origin == point.name)
        return min(first, default=LIKELY)

    return sum(map(nearest, sources))
