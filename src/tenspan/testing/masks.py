"""Finite masks: values such as -1e4 or -1e9 that stand in for -inf.

They swell any norm or variance that includes them, and so hide the errors beside them.
"""

from collections.abc import Iterable

import numpy as np

MILDEST_MASK = -9e3  # The mildest in use is -1e4, and a score may have been added to it.
MIN_GAP = 16  # Masks are this many times larger than the rest. Large activations leave no gap.


def mask_threshold(pieces: Iterable[np.ndarray]) -> float | None:
    """The value at or below which the real numbers in `pieces` are masks; None if none is."""
    mildest, largest_other = np.inf, 0.0
    for piece in pieces:
        is_finite, is_low = np.isfinite(piece), piece <= MILDEST_MASK
        mildest = min(mildest, -float(piece.max(where=is_finite & is_low, initial=-np.inf)))
        largest_other = max(largest_other, abs(piece).max(where=is_finite & ~is_low, initial=0))
        if largest_other >= mildest / MIN_GAP:
            return None
    return MILDEST_MASK if mildest < np.inf else None


def finite_masks(values: np.ndarray) -> np.ndarray:
    """Which of `values`, an array of floats, are finite masks."""
    threshold = mask_threshold([values])
    is_low = values <= (-np.inf if threshold is None else threshold)
    return np.asarray(is_low & np.isfinite(values))
