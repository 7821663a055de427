from collections.abc import Callable

def gather(
    ranges: list[tuple[int, int, int, int, int, int]],
    uncached: bool,
    other_work: Callable[[], object],
) -> bool: ...
