"""Counting memory that is mapped outside a pool's cache against that pool."""

from collections.abc import Callable
from typing import TypeVar

from tenspan._core.pool import BlockPool

_T = TypeVar("_T")


def obtain_counted(pool: BlockPool, size: int, obtain: Callable[[], _T | None]) -> _T | None:
    """What `obtain` gives, with `size` bytes now held; None if a trim makes no room."""

    def attempt() -> _T | None:
        if size >= 2**62 or not pool._reserve(size):
            return None
        result = None
        try:
            result = obtain()
        finally:
            if result is None:
                pool._unreserve(size)
        return result

    if (result := attempt()) is None:
        pool._reclaim(size)
        result = attempt()
    return result
