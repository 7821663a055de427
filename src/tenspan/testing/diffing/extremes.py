"""Measuring what norms hide: a lone wrong element, a changed top token, and a row's lost shape."""

from typing import NamedTuple

import numpy as np

from tenspan._core.dtype import float32, float64
from tenspan._core.handle import Handle
from tenspan.testing.diffing import tiles
from tenspan.testing.masks import MILDEST_MASK, MaskRange

TILE_ELEMENTS = 1 << 18
FEW_VALUES = 8  # Fewer, such as a classifier's logits, tie or fit a pattern by chance.

_OFFSET_SHARE = 0.97  # A row whose mean is this much of its size is mostly an offset.
_LOST_SPREAD = 0.25  # Such a row has lost its shape if its error is this much of its spread.
VOCABULARY = 1000  # A row with an offset that is so long probably holds logits.
# In eps, rounding alone gives under the first share of the offset, and the model's own error is
# under the second multiple of the spread.
_OF_OFFSET, _OF_SPREAD = 0.5, 8
GROSS = 1.0  # Logits that are so far off give another distribution, whatever rounded them.
_FEW_ROWS = 32
_SAMPLE, _ONE_SIGMA = 500, (0.16, 0.84)


class Sizes(NamedTuple):
    """The root mean square of the expected values of each row and column, without `masks`."""

    rows: np.ndarray
    columns: np.ndarray | float
    masks: MaskRange | None


class Extremes(NamedTuple):
    """An outlier's error is relative to the largest of its own size, its row's and its column's.

    A row's margin is how far the actual top element lies below the top in the expected row,
    relative to the size of that top or of the row.
    """

    outlier: float = 0.0  # This is the worst outlier's error, or 0 if there is none.
    outlier_index: int = 0  # This is a flat index.
    changed_tops: int = 0  # This many rows have their largest value in another column.
    distinct_changes: int = 0  # Rows that move it between the same two columns count once here.
    median_margin: float = 0.0
    # Of the rows that have lost their shape, the largest centred error over the row's offset.
    centred: float = 0.0
    centred_row: int = 0
    # Of the rows of logits on an offset, the largest centred error over what one eps explains.
    drift: float = 0.0
    drift_row: int = 0


def find_extremes(actual: Handle, expected: Handle, sizes: Sizes, min_outlier: float) -> Extremes:
    """For two real tensors. An element is an outlier if its error is over `min_outlier`."""
    dtype = float32 if tiles.fit_float32(actual, expected) else float64
    outlier, index, changes, margins = 0.0, 0, [], []
    centred = drift = (0.0, 0)
    for rows, *pair in tiles.tiles(actual, expected, dtype, TILE_ELEMENTS):
        a, e = map(np.asarray, pair)
        row_sizes = sizes.rows[rows]
        columns, row_margins = _changed_tops(a, e, row_sizes)
        changes.append(columns)
        margins.append(row_margins[(row_sizes != 0) | (row_margins > 0)])  # Zeros have no top.
        lost, drifted = _centred_errors(*_filled(a, e, row_sizes, sizes.masks), rows.start)
        centred, drift = max(centred, lost), max(drift, drifted)
        # Few rows have an error that could be an outlier's. A mask of -inf makes it NaN.
        suspects = np.flatnonzero(~(abs(a - e).max(1) <= min_outlier * row_sizes))
        if len(suspects):
            errors = _element_errors(a[suspects], e[suspects], sizes)
            row, column = divmod(int(errors.argmax()), e.shape[1])
            if errors[row, column] > max(outlier, min_outlier):
                outlier = float(errors[row, column])
                index = (rows.start + int(suspects[row])) * e.shape[1] + column
    changed = np.concatenate(changes)
    median = np.quantile(np.concatenate(margins), 0.5, method="lower") if len(changed) else 0
    tops = len(changed), len(np.unique(changed)), float(median)
    return Extremes(outlier, index, *tops, *centred, *drift)


def differ_in_offsets(actual: Handle, expected: Handle) -> bool:
    """Whether a few rows of logits are mostly off by a constant each, which a softmax ignores.

    Rounding moves that offset far more than the logits on it, and so can look like a pattern.
    """
    is_logits = VOCABULARY <= expected.shape[-1] <= tiles.MAX_COLUMNS
    if not is_logits or tiles.row_count(expected) > _FEW_ROWS or tiles.is_complex(actual, expected):
        return False
    each = tiles.error_tiles(actual, expected, np.float64)
    offsets, errors, spreads = np.hstack([[d.mean(1) ** 2, d.var(1), e.var(1)] for _, d, e in each])
    return bool(offsets.sum() > errors.sum() and (errors <= _LOST_SPREAD**2 * spreads).all())


def _filled(
    a: np.ndarray, e: np.ndarray, sizes: np.ndarray, masks: MaskRange | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows with their own means in place of their masks, and the sizes that they then have."""
    if masks is None and e.min() > MILDEST_MASK:
        return a, e, sizes
    is_live = np.isfinite(e) & (True if masks is None else ~masks.holds(e))
    # Beside logits on a large offset, a mild mask leaves too small a gap to be among `masks`.
    is_above = is_live & (e > MILDEST_MASK)
    is_live = np.where((is_above.sum(1) >= VOCABULARY)[:, None], is_above, is_live)
    counts = is_live.sum(1)
    sizes = np.sqrt(np.square(e, dtype=np.float64).sum(1, where=is_live) / counts)
    a, e = (np.where(is_live, x, (x.sum(1, where=is_live) / counts)[:, None]) for x in (a, e))
    # The few scores that a causal mask leaves may lie close together by chance.
    is_judged = counts >= min(VOCABULARY, e.shape[1])
    return a, e, np.where(is_judged, sizes, np.inf)


def _centred_errors(
    a: np.ndarray, e: np.ndarray, sizes: np.ndarray, first: int
) -> list[tuple[float, int]]:
    """`Extremes.centred` and `Extremes.drift`, each with its row.

    A softmax or a layer norm removes a row's offset, so only what lies on top of it counts.
    """
    offsets = abs(e.mean(1))
    rows = np.flatnonzero(np.isfinite(offsets) & (offsets > _OFFSET_SHARE * sizes))
    if not len(rows) or e.shape[1] < FEW_VALUES:
        return [(0.0, 0)] * 2
    errors, spreads = (a[rows] - e[rows]).std(1), e[rows].std(1)
    # A row that is constant within rounding has no shape to lose.
    is_lost = (errors > _LOST_SPREAD * spreads) & (spreads > errors / 2)
    lost = np.where(is_lost, errors / offsets[rows], 0)
    # A few dead tokens at 0 would swell the standard deviation of the others.
    low, high = np.quantile(e[rows, :: max(e.shape[1] // _SAMPLE, 1)], _ONE_SIGMA, axis=1)
    by_offset = _OF_OFFSET * offsets[rows] * (errors < GROSS)
    drift = errors / np.maximum(by_offset, _OF_SPREAD * (high - low) / 2)
    drift = np.where((errors > 0) & (e.shape[1] >= VOCABULARY), drift, 0)
    return [(float(each.max()), first + int(rows[each.argmax()])) for each in (lost, drift)]


def _changed_tops(a: np.ndarray, e: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for the pair of columns in each row whose top changed, and every row's margin."""
    rows, ours, theirs = np.arange(len(e)), a.argmax(1), e.argmax(1)
    top, margins = e[rows, theirs], e[rows, theirs] - e[rows, ours]
    # Rounding can make a tie, so a tie on either side is no change.
    changed = (a[rows, ours] > a[rows, theirs]) & (margins > 0)
    relative = np.where(changed, margins / np.maximum(abs(top), sizes), 0)
    return (theirs * e.shape[1] + ours)[changed], relative


def _element_errors(a: np.ndarray, e: np.ndarray, sizes: Sizes) -> np.ndarray:
    a, e = tiles.without_masks(a.astype(np.float64), e.astype(np.float64), sizes.masks)
    # Zeros and masks would make the few live values of a sparse row look small.
    rows = np.sqrt((e * e).sum(1) / np.maximum(np.count_nonzero(e, axis=1), 1))
    scale = np.maximum(np.maximum(abs(e), rows[:, None]), sizes.columns)
    return np.where(a == e, 0, abs(a - e) / scale)
