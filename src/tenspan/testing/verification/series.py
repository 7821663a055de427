"""The figures of values that lie in many arrays, found without joining them all."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

PIECE_LENGTH = 4096
MAX_SORTED = 1 << 17  # they take less memory than a batch of rows
_PIVOTS = 128


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """In float64."""
    return np.concatenate([np.empty(0), *parts])


def in_pieces(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Their values in order, `PIECE_LENGTH` at a time."""
    held: list[np.ndarray] = []
    room = PIECE_LENGTH
    for array in arrays:
        while (length := len(array)) >= room:
            yield joined([*held, array[:room]]) if held else array[:room]
            array, held, room = array[room:], [], PIECE_LENGTH
        if length:
            held.append(array)
            room -= length
    if held:
        yield joined(held)


@dataclass(slots=True)
class Sum:
    count: int = 0
    total: float = 0.0

    def add(self, values: np.ndarray) -> None:
        self.count += len(values)
        self.total += float(values.sum())

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.count + other.count, self.total + other.total)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


class Summary(Sum):
    """Of errors, which are never -inf. `largest` is NaN if any is."""

    def __init__(self, pieces: Iterable[np.ndarray]) -> None:
        super().__init__()
        largest = -math.inf
        for piece in pieces:
            self.add(piece)
            largest = float(piece.max(initial=largest))
        self.largest = largest if self.count else None

    def is_within(self, limit: float = math.inf) -> bool:
        """Whether every value is finite, and at most `limit`."""
        return self.largest is None or (math.isfinite(self.largest) and self.largest <= limit)


def ranked(
    pieces: Callable[[], Iterator[np.ndarray]], count: int, ranks: Sequence[int]
) -> list[float]:
    """The values that sorting would put at `ranks`, of the `count` in `pieces()`. None is NaN.

    Too many to sort are counted against a sample of them, which leaves few that could be each.
    """
    if count <= MAX_SORTED:
        ordered, start = np.empty(count), 0
        for piece in pieces():
            ordered[start : start + len(piece)] = piece
            start += len(piece)
        ordered.sort()
        return [ordered.item(rank) for rank in ranks]
    sample = next(in_pieces(piece[:: count // _PIVOTS + 1].copy() for piece in pieces()))
    pivots = np.unique([-np.inf, *sample, np.inf])
    below, up_to = np.zeros((2, len(pivots)), np.int64)
    for piece in map(np.sort, pieces()):
        below += piece.searchsorted(pivots, "left")
        up_to += piece.searchsorted(pivots, "right")

    def value_at(rank: int) -> float:
        place = up_to.searchsorted(rank, "right")
        if below[place] <= rank:
            return float(pivots[place])
        low, high, before = pivots[place - 1], pivots[place], up_to[place - 1]

        def between() -> Iterator[np.ndarray]:
            return in_pieces(piece[(low < piece) & (piece < high)] for piece in pieces())

        return ranked(between, below[place] - before, [rank - before])[0]

    return [value_at(rank) for rank in ranks]
