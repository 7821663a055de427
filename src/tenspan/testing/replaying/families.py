"""Names that differ only in one number, such as a layer's, and the rules that join them."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenspan.testing.replaying.sources import Columns, Point, Source

_NUMBER = re.compile(r"[0-9]+")
_WORD = re.compile(r"[A-Za-z]{2,}")
_MAX_DIGITS = 9


class Family(NamedTuple):
    """The text on each side of the number."""

    before: str
    after: str

    def member(self, number: int) -> str:
        return f"{self.before}{number}{self.after}"


class Rule(NamedTuple):
    """The dump's tensor with the number n is the model's output with the number n + `offset`."""

    theirs: Family
    ours: Family
    offset: int
    their_columns: Columns
    our_columns: Columns

    def point(self, number: int) -> Point:
        return Point(self.ours.member(number + self.offset), self.our_columns)


def families_of(name: str) -> Iterator[tuple[Family, int]]:
    for number in _NUMBER.finditer(name):
        if len(number[0]) <= _MAX_DIGITS:
            yield Family(name[: number.start()], name[number.end() :]), int(number[0])


def grouped(names: Iterable[str]) -> dict[Family, dict[int, str]]:
    """The families that have several members, each with its names by number."""
    found: dict[Family, dict[int, str]] = collections.defaultdict(dict)
    for name in names:
        for family, number in families_of(name):
            found[family].setdefault(number, name)
    return {family: members for family, members in found.items() if len(members) > 1}


def rules_joining(family: Family, number: int, source: Source, point: Point) -> Iterator[Rule]:
    for ours, our_number in families_of(point.name):
        yield Rule(family, ours, our_number - number, source.columns, point.columns)


def likeness(one: Iterable[str], other: Iterable[str]) -> int:
    """How many words two names, each in some pieces, have in common."""
    first, second = (collections.Counter(_WORD.findall(" ".join(name))) for name in (one, other))
    return (first & second).total()


def has_number(name: str) -> bool:
    return _NUMBER.search(name.partition("#")[0].partition(":")[0]) is not None
