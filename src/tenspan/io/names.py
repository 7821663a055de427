"""The conventions for the names in a dump."""

import re


def numbered(name: str, use: int) -> str:
    return name if use == 1 else f"{name}#{use}"


def by_value(name: str) -> str:
    """A key that sorts `h.2` before `h.10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
