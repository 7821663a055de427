"""Cutting a shape into pieces of bounded size, and pipelining the work on them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

_Queued = TypeVar("_Queued")


def pieces(shape: Sequence[int], max_elements: int) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """Each piece's first flat index and its key, in row-major order. Keys keep the rank."""
    size = math.prod(shape)
    if size <= max_elements:
        if size:
            yield 0, ()
        return
    # Cut along the first axis whose single entries fit.
    axis, entry = 0, size // shape[0]
    while entry > max_elements:
        axis += 1
        entry //= shape[axis]
    run = max_elements // entry
    start = 0
    for outer in itertools.product(*map(range, shape[:axis])):
        leading = tuple(slice(index, index + 1) for index in outer)
        for first in range(0, shape[axis], run):
            stop = min(first + run, shape[axis])
            yield start, (*leading, slice(first, stop))
            start += (stop - first) * entry


def one_ahead(work: Iterable[_Queued]) -> Iterator[_Queued]:
    """Gives each item once the next is queued, so the GPU stays busy while the host collects it."""
    waiting: list[_Queued] = []
    for item in work:
        yield from waiting
        waiting = [item]
    yield from waiting
