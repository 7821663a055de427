"""Going through a pair of tensors as matrices, in bounded scratch.

A row runs along the last axis, and all the other axes count rows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType, complex128, float64
from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access
from tenspan.ops.copy import copy_into
from tenspan.ops.pieces import pieces

MAX_COLUMNS = 1 << 18  # in a stripe
MAX_ROWS = 1 << 15  # in a block
ARRAY_ELEMENTS = 1 << 16  # in a block that NumPy works on


def without_unit_axes(t: Handle) -> Handle:
    """`t` without its axes of length 1, but with at least one axis."""
    if t.ndim and 1 not in t.shape:
        return t
    return t.reshape([length for length in t.shape if length != 1] or [1])


def row_count(t: Handle) -> int:
    return math.prod(t.shape[:-1])


def is_one_block(t: Handle, most_elements: int) -> bool:
    size, width = t.size, t.shape[-1]
    return 0 < size <= most_elements and width <= MAX_COLUMNS and size <= width * MAX_ROWS


def stripes(actual: Handle, expected: Handle) -> Iterator[tuple[int, Handle, Handle]]:
    """Runs of columns, few enough to keep a figure for each, after the number of their first."""
    if expected.shape[-1] <= MAX_COLUMNS:
        yield 0, actual, expected
        return
    for first in range(0, expected.shape[-1], MAX_COLUMNS):
        key = (..., slice(first, first + MAX_COLUMNS))
        yield first, actual._select(key), expected._select(key)


def blocks(
    actual: Handle, expected: Handle, dtypes: Sequence[DType], most_elements: int
) -> Iterator[tuple[int, Handle, Handle]]:
    """A stripe as matrices, each after the number of its first row."""
    shape = expected.shape
    for first, key in pieces(shape[:-1], min(most_elements // shape[-1] or 1, MAX_ROWS)):
        a, e = actual._select(key), expected._select(key)
        yield first, as_matrix(a, dtypes), as_matrix(e, dtypes)


def array_blocks(
    actual: Handle, expected: Handle, real: type[np.floating[Any]]
) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    """The errors and the expected values of a stripe, both 0 where either side is not finite.

    They are of type `real`, or of its complex partner.
    """
    for first, *pair in arrays(actual, expected):
        a, e = (np.asarray(array, np.promote_types(array.dtype, real)) for array in pair)
        if not (finite := np.isfinite(a) & np.isfinite(e)).all():
            a, e = np.where(finite, a, 0), np.where(finite, e, 0)
        yield first, a - e, e


def nonfinite_rows(actual: Handle, expected: Handle) -> Iterator[NDArray[np.intp]]:
    """The numbers of the rows that have a NaN, or an infinity that does not match."""
    for _, ours, theirs in stripes(actual, expected):
        for first, a, e in arrays(ours, theirs):
            is_sound = (np.isfinite(a) & np.isfinite(e)) | (a == e)
            yield first + np.flatnonzero(~is_sound.all(1))


def is_complex(*tensors: Handle) -> bool:
    return any(t.dtype._category == "complex" for t in tensors)


def arrays(actual: Handle, expected: Handle) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    dtype = complex128 if is_complex(actual, expected) else float64
    for first, a, e in blocks(actual, expected, [dtype], ARRAY_ELEMENTS):
        yield first, np.asarray(a), np.asarray(e)


def as_matrix(piece: Handle, dtypes: Sequence[DType]) -> Handle:
    """On the cpu, with dense rows. If it has none of `dtypes`, it is cast to the first."""
    dtype = piece.dtype if piece.dtype in dtypes else dtypes[0]
    has_dense_rows = piece.is_contiguous or (piece.ndim == 2 and piece.strides[1] == 1)
    if piece.dtype is dtype and piece.device.kind == "cpu" and has_dense_rows:
        host_access(piece)
    else:
        stage = empty(piece.shape, dtype)
        copy_into(stage, piece)
        piece = stage
    return piece if piece.ndim == 2 else piece.reshape(-1, piece.shape[-1])
