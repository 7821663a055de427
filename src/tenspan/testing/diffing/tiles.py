"""Going through a pair of tensors as matrices, in bounded scratch memory.

A row runs along the last axis, and all the other axes count rows. Very long rows are cut into
stripes of columns, and a stripe is cut into tiles of rows.
"""

import math
from collections.abc import Iterator

import numpy as np

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType, complex128, float32, float64
from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access
from tenspan.ops.copy import copy_into
from tenspan.ops.pieces import pieces
from tenspan.testing.masks import MaskRange

MAX_COLUMNS = 1 << 18  # A stripe has at most this many.
MAX_ROWS = 1 << 15  # A tile has at most this many.
ARRAY_ELEMENTS = 1 << 16  # NumPy makes several temporaries of a tile, so its tiles are small.
MAX_MASK_ERROR = 0.02  # A mask may be off by this share, for bfloat16's rounding and its score.


def without_unit_axes(t: Handle) -> Handle:
    """`t` without its axes of length 1, but with at least one axis."""
    return t.reshape([length for length in t.shape if length != 1] or [1])


def row_count(t: Handle) -> int:
    return math.prod(t.shape[:-1])


def is_complex(*tensors: Handle) -> bool:
    return any(t.dtype._category == "complex" for t in tensors)


def fit_float32(*tensors: Handle) -> bool:
    """Whether float32 holds every value. If so, a double holds every square."""
    return all(t.dtype is float32 or t.dtype.bits <= 16 for t in tensors)


def stripes(actual: Handle, expected: Handle) -> Iterator[tuple[int, Handle, Handle]]:
    """The number of each stripe's first column, and its two sides."""
    for first in range(0, expected.shape[-1], MAX_COLUMNS):
        key = (..., slice(first, first + MAX_COLUMNS))
        yield first, actual._select(key), expected._select(key)


def tiles(
    actual: Handle, expected: Handle, dtype: DType, max_elements: int
) -> Iterator[tuple[slice, Handle, Handle]]:
    """Each tile's rows, and its two sides as cpu matrices of `dtype` with dense rows."""
    shape = expected.shape
    for first, key in pieces(shape[:-1], min(max_elements // shape[-1] or 1, MAX_ROWS)):
        a, e = (_as_matrix(t._select(key), dtype) for t in (actual, expected))
        yield slice(first, first + len(e)), a, e


def array_tiles(actual: Handle, expected: Handle) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """`tiles`, as NumPy arrays of float64 or complex128."""
    dtype = complex128 if is_complex(actual, expected) else float64
    for rows, a, e in tiles(actual, expected, dtype, ARRAY_ELEMENTS):
        yield rows, np.asarray(a), np.asarray(e)


def error_tiles(
    actual: Handle, expected: Handle, real: type[np.floating], masks: MaskRange | None = None
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Each tile's rows, errors and expected values, with zeros where either side is not finite.

    So are any `masks`. The arrays are of type `real`, or of its complex partner.
    """
    for rows, *pair in array_tiles(actual, expected):
        a, e = (np.asarray(array, np.promote_types(array.dtype, real)) for array in pair)
        if masks is not None:
            a, e = without_masks(a, e, masks)
        elif not (finite := np.isfinite(a) & np.isfinite(e)).all():
            a, e = np.where(finite, a, 0), np.where(finite, e, 0)
        yield rows, a - e, e


def without_masks(
    a: np.ndarray, e: np.ndarray, masks: MaskRange | None
) -> tuple[np.ndarray, np.ndarray]:
    """Two float64 tiles, with zeros for the pairs that are masks or not finite.

    A pair stays if it is a mask on one side only, or if the two masks differ.
    """
    stays = np.isfinite(a) & np.isfinite(e)
    if masks is not None:
        stays &= ~(masks.holds(e) & (abs(a - e) <= MAX_MASK_ERROR * abs(e)))
        # A stray mask of float64's lowest value would overflow when it is squared.
        a, e = a.clip(-1e100, 1e100), e.clip(-1e100, 1e100)
    return np.where(stays, a, 0), np.where(stays, e, 0)


def _as_matrix(piece: Handle, dtype: DType) -> Handle:
    has_dense_rows = piece.is_contiguous or (piece.ndim == 2 and piece.strides[1] == 1)
    if piece.dtype is dtype and piece.device.kind == "cpu" and has_dense_rows:
        host_access(piece)
    else:
        stage = empty(piece.shape, dtype)
        copy_into(stage, piece)
        piece = stage
    return piece if piece.ndim == 2 else piece.reshape(-1, piece.shape[-1])
