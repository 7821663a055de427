"""Telling a caller how far a model's work has got."""

from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

Progress: TypeAlias = Callable[[int, int, str], object]
_Item = TypeVar("_Item")


def tracked(
    items: list[_Item], name: Callable[[_Item], str], progress: Progress | None
) -> Iterator[_Item]:
    for done, item in enumerate(items):
        if progress is not None:
            progress(done, len(items), name(item))
        yield item
