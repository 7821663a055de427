"""Measuring the errors of a pair of tensors, as a whole and by row and column.

Nothing here applies a limit.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tenspan._core.dtype import DType, float32, float64
from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.ops.comparison.elements import tally_elements
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.cpu.square_sums import square_sums
from tenspan.ops.tally import Tally
from tenspan.testing.diffing import tiles
from tenspan.testing.diffing.extremes import Extremes, Sizes, differ_in_offsets, find_extremes
from tenspan.testing.masks import MILDEST_MASK, MaskRange, find_masks

TILE_BYTES = 8 << 20
MAX_CHOICES = 32  # A row of integers that is no longer may list a token's experts.
OUTLIER_RATIO = 12  # An outlier's relative error is over this many times the worst row's.

# For each tile of a stripe, a scan gives its rows, their sums of squares and its columns' sums.
# Sums have two rows: the squared errors, and the squared expected values.
_Tiles = Iterator[tuple[slice, np.ndarray, np.ndarray]]
_Scan = Callable[[Handle, Handle], _Tiles]


class RelativeErrors(NamedTuple):
    """Relative L2 errors, or limits on them: `rel_l2`, `worst_row` and `worst_column`."""

    rel_l2: float
    worst_row: float
    worst_column: float


class Peak(NamedTuple):
    """The largest of some values, and the first place that has it."""

    value: float = 0.0
    place: int = 0


class ErrorNorms(NamedTuple):
    """The norms that a hint must explain. They are not divided by anything."""

    error: float
    expected: float
    largest_row: Peak
    largest_column: Peak
    masks: MaskRange | None = None  # These are left out, as their rounding would look like a scale.


@dataclass(frozen=True)
class Errors:
    """How far a tensor is from the expected one, over the pairs that are finite on both sides."""

    actual_dtype: DType
    expected_dtype: DType
    shape: tuple[int, ...]  # This is the expected shape, with any axes of length 1.
    tally: Tally
    rel_l2: float
    by_row: np.ndarray  # This has each row's relative error.
    worst_column: Peak  # This is a relative error too.
    to_explain: ErrorNorms
    is_dead: np.ndarray  # For each row; see `live_rows`.
    nonfinite_rows: np.ndarray  # These rows have a NaN, or an infinity that does not match.
    # Of short rows of integers, the share that the expected row has in none of its places.
    changed_choices: float | None
    is_in_offsets: bool  # See `differ_in_offsets`.
    extremes: Extremes = Extremes()  # noqa: RUF009 (it is immutable)

    @property
    def by_sequence(self) -> np.ndarray:
        """`by_row` with a column for each token, and NaN for the rows that are not finite.

        Tokens lie along the second-last axis that is longer than 1.
        """
        lengths = [1, 1, *(length for length in self.shape if length != 1)]
        return np.where(self.nonfinite_rows, np.nan, self.by_row).reshape(-1, lengths[-2])

    @property
    def live_rows(self) -> np.ndarray:
        """`by_row` without the rows that are all zeros on both sides, as left-out padding is."""
        return self.by_row if self.is_dead.all() else self.by_row[~self.is_dead]

    @functools.cached_property
    def median_row(self) -> float:
        return float(np.median(self.live_rows))

    @functools.cached_property
    def independent_rows(self) -> int:
        """The copies of a token share one rounding error, and so do its heads."""
        heads = max(self.shape[1:-1]) if len(self.shape) > 3 else 1
        return max(len(np.unique(self.live_rows)) // heads, 1)

    @property
    def may_be_transposed(self) -> bool:
        """Whether its columns may be tokens, as they are fewer than the rows of one matrix."""
        *_, height, width = 1, 1, *(length for length in self.shape if length != 1)
        return height > width

    @property
    def is_coarse(self) -> bool:
        return min(self.actual_dtype.bits, self.expected_dtype.bits) <= 16

    @property
    def relative(self) -> RelativeErrors:
        return RelativeErrors(self.rel_l2, float(self.by_row.max()), self.worst_column.value)


class _Sums(NamedTuple):
    rows: np.ndarray
    column_sizes: np.ndarray | float = 0.0  # These norms are kept only if they fit one stripe.
    worst_column: Peak = Peak()
    largest_column_error: Peak = Peak()


def norms(actual: Handle, expected: Handle) -> Tally:
    """The tally of a pair whose finite elements are not to be judged one by one."""
    return tally_elements(actual, expected, Tolerance(math.inf, 0.0), False, None)


def shape_problem(actual: Handle, expected: Handle) -> str | None:
    """Why the two cannot be measured against each other. Axes of length 1 do not count."""
    if tiles.without_unit_axes(actual).shape == tiles.without_unit_axes(expected).shape:
        return None
    return f"shape {actual.shape}, expected {expected.shape}"


def measure(
    actual: Handle,
    expected: Handle,
    tolerance: Tolerance | None = None,
    needs_extremes: Callable[[Errors], bool] = lambda norms: True,
) -> Errors:
    """The errors of two tensors that have elements and no `shape_problem`.

    With a `tolerance`, the tally counts the elements outside it, and finite masks count as values.
    Otherwise a tensor with such masks is measured with and without them, and the worse counts.
    """
    shape = expected.shape
    actual, expected = tiles.without_unit_axes(actual), tiles.without_unit_axes(expected)
    if tolerance is None:
        tally = norms(actual, expected)
    else:
        tally = tally_elements(actual, expected, tolerance, False, None)
    with np.errstate(all="ignore"):
        if tally.error_norm:
            sums = _sums(actual, expected, _scan_for(actual, expected, tally))
        else:
            sums = _Sums(np.zeros((2, tiles.row_count(expected))))
        rel_l2 = float(_ratios(tally.error_norm, tally.expected_norm))
        by_row, worst_column = _ratios(*np.sqrt(sums.rows)), sums.worst_column
        to_explain = ErrorNorms(tally.error_norm, tally.expected_norm, *_largest_errors(sums))
        rest, masks = sums, _masks_of(actual, expected, sums) if tolerance is None else None
        if masks is not None:
            rest = _sums(actual, expected, functools.partial(_scan_without, masks))
            error, size = np.sqrt(rest.rows.sum(1))
            rest_by_row = _ratios(*np.sqrt(rest.rows))
            if rest_by_row.max() > by_row.max() or rest.worst_column.value > worst_column.value:
                to_explain = ErrorNorms(float(error), float(size), *_largest_errors(rest), masks)
            rel_l2 = max(rel_l2, float(error / (size or tally.expected_norm)))
            by_row = np.maximum(by_row, rest_by_row)
            worst_column = _higher(worst_column, rest.worst_column)
        errors = Errors(
            actual.dtype,
            expected.dtype,
            shape,
            tally,
            rel_l2,
            by_row,
            worst_column,
            to_explain,
            sums.rows.sum(0) == 0,
            _nonfinite_rows(actual, expected, tally),
            _changed_choices(actual, expected),
            bool(tally.error_norm) and differ_in_offsets(actual, expected),
        )
        has_extremes = tolerance is None and tally.error_norm and not tally.nonfinite_mismatches
        if not (has_extremes and needs_extremes(errors)):
            return errors
        extremes = _extremes(actual, expected, rest, masks, float(by_row.max()))
    return replace(errors, extremes=extremes)


def _largest_errors(sums: _Sums) -> tuple[Peak, Peak]:
    return _peak(np.sqrt(sums.rows[0])), sums.largest_column_error


def _changed_choices(actual: Handle, expected: Handle) -> float | None:
    are_integers = all(t.dtype._category in ("int", "uint") for t in (actual, expected))
    if not are_integers or (expected.ndim > 1 and expected.shape[-1] > MAX_CHOICES):
        return None
    if expected.shape[-1] > MAX_CHOICES:  # Each token has one choice.
        actual, expected = actual.reshape(-1, 1), expected.reshape(-1, 1)
    changed = 0
    for _, a, e in tiles.array_tiles(actual, expected):
        is_same = a[:, :, None] == e[:, None]
        changed += max(np.sum(~is_same.any(1)), np.sum(~is_same.any(2)))
    return float(changed / expected.size)


def _sums(actual: Handle, expected: Handle, scan: _Scan) -> _Sums:
    """Columns are reduced a stripe at a time, since a flat tensor has one for each element."""
    dtype = np.longdouble if scan is _scan_extended else np.float64
    rows = np.zeros((2, tiles.row_count(expected)), dtype)
    worst, largest, floor = Peak(), Peak(), None
    if expected.shape[-1] > tiles.MAX_COLUMNS:
        floor = _column_floor(_sampled_column_sizes(actual, expected, scan))
    for first, *stripe in tiles.stripes(actual, expected):
        columns = np.zeros((2, stripe[0].shape[-1]), dtype)
        for place, row_sums, column_sums in scan(*stripe):
            rows[:, place] += row_sums
            columns += column_sums
        errors, sizes = np.sqrt(columns)
        floored = np.maximum(sizes, _column_floor(sizes) if floor is None else floor)
        worst = _higher(worst, _peak(_ratios(errors, floored), first))
        largest = _higher(largest, _peak(errors, first))
    return _Sums(rows, sizes if floor is None else 0.0, worst, largest)


def _extremes(
    actual: Handle, expected: Handle, sums: _Sums, masks: MaskRange | None, worst_row: float
) -> Extremes:
    height, width = tiles.row_count(expected), expected.shape[-1]
    # Whole rows of a nearly flat tensor would take much scratch, and its columns show any outlier.
    if tiles.is_complex(actual, expected) or (width > 8 * tiles.MAX_COLUMNS and height <= 8):
        return Extremes()
    sizes = Sizes(np.sqrt(sums.rows[1] / width), sums.column_sizes / math.sqrt(height), masks)
    return find_extremes(actual, expected, sizes, OUTLIER_RATIO * worst_row)


def _column_floor(sizes: np.ndarray) -> np.floating:
    """The median norm. A smaller column counts as this large, lest its noise look like a fault."""
    live = sizes[sizes > 0]
    # Where most columns are zero, as after a ReLU, only the others give a scale.
    median: np.floating = np.median(live if 0 < len(live) < len(sizes) / 2 else sizes)
    return median


def _sampled_column_sizes(actual: Handle, expected: Handle, scan: _Scan) -> np.ndarray:
    # An odd step does not fall in with attention heads, whose sizes are even.
    key = (..., slice(None, None, math.ceil(expected.shape[-1] / tiles.MAX_COLUMNS) | 1))
    sample = scan(actual._select(key), expected._select(key))
    return np.asarray(np.sqrt(sum(columns[1] for _, _, columns in sample)))


def _ratios(errors: np.ndarray | float, sizes: np.ndarray | float) -> np.ndarray:
    """No error is a ratio of 0, even where the size is 0."""
    return np.where(errors == 0, 0, np.divide(errors, sizes)).astype(np.float64, copy=False)


def _peak(values: np.ndarray, first: int = 0) -> Peak:
    place = int(values.argmax())
    return Peak(float(values[place]), first + place)


def _higher(earlier: Peak, later: Peak) -> Peak:
    return later if later.value > earlier.value else earlier


def _nonfinite_rows(actual: Handle, expected: Handle, tally: Tally) -> np.ndarray:
    found = np.zeros(tiles.row_count(expected), bool)
    if tally.nonfinite_mismatches:
        for _, *stripe in tiles.stripes(actual, expected):
            for rows, a, e in tiles.array_tiles(*stripe):
                found[rows] |= ~((np.isfinite(a) & np.isfinite(e)) | (a == e)).all(1)
    return found


def _masks_of(actual: Handle, expected: Handle, sums: _Sums) -> MaskRange | None:
    if tiles.is_complex(actual, expected) or sums.rows[1].max() < MILDEST_MASK**2:
        return None
    stripes = (stripe for _, *stripe in tiles.stripes(expected, expected))
    return find_masks(e for stripe in stripes for _, _, e in tiles.array_tiles(*stripe))


def _scan_for(actual: Handle, expected: Handle, tally: Tally) -> _Scan:
    """The quickest scan in which no square overflows or underflows."""
    if tiles.fit_float32(actual, expected):
        return functools.partial(_scan_as, float32)
    in_range = all(1e-100 < norm < 1e100 for norm in (tally.error_norm, tally.expected_norm or 1))
    if in_range and not tiles.is_complex(actual, expected):
        return functools.partial(_scan_as, float64)
    return _scan_extended


def _scan_as(dtype: DType, actual: Handle, expected: Handle) -> _Tiles:
    for rows, a, e in tiles.tiles(actual, expected, dtype, TILE_BYTES * 8 // dtype.bits):
        yield rows, *square_sums(a, e)


def _scan_extended(actual: Handle, expected: Handle) -> _Tiles:
    """No square of a double leaves the range of a long double."""
    for rows, errors, values in tiles.error_tiles(actual, expected, np.longdouble):
        squares = np.abs([errors, values]) ** 2
        yield rows, squares.sum(2), squares.sum(1)


def _scan_without(masks: MaskRange, actual: Handle, expected: Handle) -> _Tiles:
    for rows, a, e in tiles.array_tiles(actual, expected):
        yield rows, *square_sums(*map(operand, tiles.without_masks(a, e, masks)))
