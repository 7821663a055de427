"""Attention masks, and finite masks: values such as -1e4 or -1e9 that stand in for -inf.

The latter swell any norm or variance that includes them, and so hide the errors beside them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MILDEST_MASK = -9e3  # The mildest in use is -1e4, and a score may have been added to it.
HUGE_MASK = 9e8  # No activation is this large, so from here on a mask may have either sign.
MIN_GAP = 16  # Masks are this many times larger than the rest. Large activations leave no gap.


class MaskRange(NamedTuple):
    """The finite values at or below `low`, and at or above `high`."""

    low: float
    high: float

    def holds(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.isfinite(values) & ((values <= self.low) | (values >= self.high)))


_RANGES = MaskRange(MILDEST_MASK, HUGE_MASK), MaskRange(-HUGE_MASK, HUGE_MASK)


def find_masks(pieces: Iterable[np.ndarray]) -> MaskRange | None:
    """The range of the masks among the float64 values in `pieces`, if there are any."""
    smallest_mask, largest_other = dict.fromkeys(_RANGES, np.inf), dict.fromkeys(_RANGES, -1.0)
    for piece in pieces:
        sizes = np.where(np.isfinite(piece), abs(piece), -1)
        for each in _RANGES:
            is_mask = each.holds(piece)
            smallest_mask[each] = sizes.min(where=is_mask, initial=smallest_mask[each])
            largest_other[each] = sizes.max(where=~is_mask, initial=largest_other[each])
    for each in _RANGES:
        if 0 <= largest_other[each] < smallest_mask[each] / MIN_GAP < np.inf:
            return each
    return None


def finite_masks(values: np.ndarray) -> np.ndarray:
    """Which of `values`, an array of real numbers, are finite masks."""
    values = np.asarray(values, np.float64)
    masks = find_masks([values])
    return np.zeros(values.shape, bool) if masks is None else masks.holds(values)


def padding_in(
    mask: np.ndarray, shape: tuple[int, ...] | None, *, cache_grows: bool
) -> np.ndarray | None:
    """Which tokens an attention mask marks as padding, or None if that cannot be told.

    `shape` is that of their ids, if known. The mask also covers the tokens in a KV cache, and
    unless that surely `cache_grows`, it may cover free slots.
    """
    if mask.ndim == 2 and (mask >= 0).all():
        count, width = shape[-1] if shape else mask.shape[1], mask.shape[1]
        end = max(width if cache_grows else np.nonzero(mask)[1].max(initial=-1) + 1, count)
        if 1 < count < end < width:
            return None  # After cached tokens, padding at the right looks like free slots.
        return np.asarray(mask[:, end - count : end] == 0)
    if mask.ndim == 4 and mask.shape[::2] == shape:
        is_seen = mask if mask.dtype == bool else mask > MILDEST_MASK
        # Megatron's flags mark the hidden keys, so its last query would seem to see none.
        if mask.dtype == bool and not is_seen[:, :, -1].any():
            is_seen = ~is_seen
        return np.asarray(~is_seen.any((1, 3))) if is_seen[:, :, -1].any() else None
    return None
