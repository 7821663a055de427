"""Raw dumps: elements in row-major order and this machine's byte order, with no header."""

import math
import operator
from typing import IO, Any

from tenspan._core.dtype import DType
from tenspan.io.entry import Entry, byte_count, checked_shape
from tenspan.io.opened import OpenFile
from tenspan.io.recognise import refuse_known_contents
from tenspan.io.writing import Outgoing

SUFFIXES = (".bin", ".raw")  # for `save`: `load` takes a raw dump by any name


def as_shape(shape: Any) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    if lengths.count(-1) > 1 or any(length < -1 for length in lengths):
        raise ValueError(f"shape={lengths} must hold lengths from 0 up, and at most one -1")
    return lengths


def fits_exactly(file: OpenFile, dtype: DType | None, shape: tuple[int, ...] | None) -> bool:
    """Whether the caller has accounted for every byte, which leaves no room for a header."""
    if dtype is None or shape is None or -1 in shape:
        return False
    return byte_count(shape, dtype.bits) == file.size


def open_raw(file: OpenFile, dtype: DType, shape: tuple[int, ...] | None) -> Entry:
    wanted = (-1,) if shape is None else shape
    if not fits_exactly(file, dtype, wanted):
        refuse_known_contents(file)
    rest = max(-math.prod(wanted), 1)
    found = tuple(file.size * 8 // dtype.bits // rest if n == -1 else n for n in wanted)
    if not fits_exactly(file, dtype, found):
        if shape is None:
            raise file.bad(f"its {file.size} bytes are not a whole number of {dtype} elements")
        needed = f"{byte_count(found, dtype.bits)} bytes" if -1 not in shape else "whole rows"
        raise file.bad(f"it has {file.size} bytes, but shape {shape} of {dtype} takes {needed}")
    return Entry(file, checked_shape(found, file, None), dtype, 0)


def write_raw(out: IO[bytes], tensor: Outgoing) -> None:
    tensor.write(out)
