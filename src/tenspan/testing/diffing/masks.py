"""Finite stand-ins for -inf, which swell the norms that every error is divided by."""

from collections.abc import Iterator

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.testing.diffing.blocks import arrays, is_complex, stripes
from tenspan.testing.masks import MILDEST_MASK, mask_threshold

MAX_MASK_ERROR = 0.02  # of a mask's value: bfloat16's rounding, and the score under it


def has_masks(actual: Handle, expected: Handle) -> bool:
    if is_complex(actual, expected):
        return False
    pieces = (e for _, part, _ in stripes(expected, expected) for _, e, _ in arrays(part, part))
    return mask_threshold(pieces) is not None


def unmasked_blocks(actual: Handle, expected: Handle) -> Iterator[tuple[int, Handle, Handle]]:
    """A stripe's blocks, with 0 for the masked pairs and those that are not finite.

    A pair that is a mask on one side only, or another mask, stays.
    """
    for first, a, e in arrays(actual, expected):
        is_masked = (e <= MILDEST_MASK) & (abs(a - e) <= MAX_MASK_ERROR * -e)
        stays = np.isfinite(a) & np.isfinite(e) & ~is_masked
        yield first, operand(np.where(stays, a, 0)), operand(np.where(stays, e, 0))
