"""Guessing the cause of an error, by fitting the mistakes that ports commonly make."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.ops.tally import Tally
from tenspan.testing.diffing.blocks import array_blocks, row_count, stripes
from tenspan.testing.diffing.margins import Margins, norms
from tenspan.testing.diffing.worst import Worst

MAX_LEFT = 0.2  # of the error's norm; a fit that leaves more is not mentioned
LARGEST_NORM = 1e150  # of an error whose fits cannot overflow
SWAPPED_AXES = 4  # how many of the last axes are tried against each other


class Fit(NamedTuple):
    left: float  # the share of the error's norm that it does not explain
    hint: str


def for_values(actual: Handle, expected: Handle, margins: Margins) -> str | None:
    """For two finite tensors of one shape, without axes of length 1."""
    tally = margins.tally
    if not 0 < tally.error_norm < LARGEST_NORM or expected.size == 1:
        return None
    if tally.actual_norm == 0:
        return "all zeros"
    return _best(
        *_scaled(tally),
        *_confined(expected, margins),
        *_biased(actual, expected, tally.error_norm),
        *_shifted(actual, expected),
        *_transposed(actual, expected, tally.error_norm),
    )


def for_shapes(actual: Handle, expected: Handle) -> str | None:
    """For two tensors whose shapes differ, without axes of length 1."""
    if actual.size != expected.size or not (size := norms(expected, expected).expected_norm):
        return None
    fits = list(_transposed(actual, expected, size))
    if actual.is_contiguous:
        left = _distance(actual.reshape(expected.shape), expected) / size
        fits.append(Fit(left, "the same values in another shape"))
    return _best(*fits)


def _best(*fits: Fit) -> str | None:
    good = [fit for fit in fits if fit.left < MAX_LEFT]
    # Fits that rounding alone tells apart are equals, and the simpler comes first.
    return min(good, key=lambda fit: round(fit.left, 3)).hint if good else None


def _left(explained_share: float) -> float:
    return math.sqrt(max(1 - explained_share, 0.0))


def _distance(actual: Handle, expected: Handle) -> float:
    tally = norms(actual, expected)
    return math.inf if tally.nonfinite_mismatches else tally.error_norm


def _scaled(tally: Tally) -> Iterator[Fit]:
    if tally.expected_norm:
        scale = tally.cosine * tally.actual_norm / tally.expected_norm
        explained = (scale - 1) * tally.expected_norm / tally.error_norm
        if 1e-12 < abs(scale - 1) < math.inf:  # nearer to 1, the figures above are too rough
            digits = 2 + max(0, -math.floor(math.log10(abs(scale - 1))))
            yield Fit(_left(explained * explained), f"scaled by {scale:.{max(digits, 3)}g}")


def _confined(expected: Handle, margins: Margins) -> Iterator[Fit]:
    def left_by(worst: Worst) -> float:
        return _left((worst.loudest_error / margins.tally.error_norm) ** 2)

    row, column = margins.row, margins.column
    if expected.ndim == 1:
        yield Fit(left_by(column), f"one bad element ({column.loudest_place})")
        return
    place = ", ".join(map(str, np.unravel_index(row.loudest_place, expected.shape[:-1])))
    yield Fit(left_by(row), f"one bad row ({place})")
    yield Fit(left_by(column), f"one bad column ({column.loudest_place})")


def _biased(actual: Handle, expected: Handle, error_norm: float) -> Iterator[Fit]:
    if expected.ndim == 1:
        return  # a bias explains any error of a single row
    explained = 0.0
    for _, ours, theirs in stripes(actual, expected):
        sums: Any = sum(errors.sum(0) for _, errors, _ in array_blocks(ours, theirs, np.float64))
        explained += float((np.abs(sums / error_norm) ** 2).sum()) / row_count(expected)
    yield Fit(_left(explained), "missing bias (every row is off by the same vector)")


def _shifted(actual: Handle, expected: Handle) -> Iterator[Fit]:
    unit, rest = ("row", (slice(None),)) if expected.ndim > 1 else ("element", ())
    early, late = (..., slice(None, -1), *rest), (..., slice(1, None), *rest)
    for ours, theirs, sign in ((late, early, "-"), (early, late, "+")):
        # The row at the edge has no partner, so it counts on neither side of the ratio.
        if error := _distance(actual._select(ours), expected._select(ours)):
            left = _distance(actual._select(ours), expected._select(theirs)) / error
            yield Fit(left, f"shifted by one {unit} (actual's i is expected's i {sign} 1)")


def _transposed(actual: Handle, expected: Handle, error_norm: float) -> Iterator[Fit]:
    rank = expected.ndim
    for first, second in itertools.combinations(range(rank)[-SWAPPED_AXES:], 2):
        axes = list(range(rank))
        axes[first], axes[second] = second, first
        swapped = expected.permute(axes)
        if actual.shape == swapped.shape or actual.is_contiguous:
            left = _distance(actual.reshape(swapped.shape), swapped) / error_norm
            detail = f" (axes {first - rank} and {second - rank})" if rank > 2 else ""
            yield Fit(left, f"transposed{detail}")
