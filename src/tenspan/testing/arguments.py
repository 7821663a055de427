"""Checking the numbers that users and files supply."""

import math
import numbers
import sys

from tenspan.io.opened import quoted


def as_integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {quoted(value)}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {quoted(int(value))}")
    return int(value)


def as_optional_integer(name: str, value: object, least: int | None = None) -> int | None:
    return None if value is None else as_integer(name, value, least)


def as_real(name: str, value: object, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {quoted(value)}")
    # An int may be too large for a float.
    number = (
        math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
    )
    if not (0 <= number <= most and math.isfinite(number)):
        allowed = "finite and 0 or more" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number
