"""Guessing the cause of an error, by fitting the mistakes that ports commonly make.

To add a hint, write a function that yields `Fit`s, and list it in `_MISTAKES`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.ops.tally import Tally
from tenspan.testing.diffing.errors import MAX_CHOICES, Errors, Peak, norms
from tenspan.testing.diffing.extremes import FEW_VALUES
from tenspan.testing.diffing.limits import STEADY_ROWS, UNRELATED
from tenspan.testing.diffing.tiles import (
    array_tiles,
    error_tiles,
    is_complex,
    row_count,
    stripes,
    without_unit_axes,
)
from tenspan.testing.masks import MaskRange

MAX_RESIDUAL = 0.2  # A fit that leaves more of the error unexplained is not mentioned.
MAX_NORM = 1e150  # The fits of a larger error could overflow.
PADDING_GAP = 8  # Rows of padding are this many times further off than any other row.
MAX_REROUTED = 2  # Other experts change a row by less than this multiple of its size.
MAX_RESCALED = 0.25  # Rounding can scale a row that a few huge values rule, but by less than this.
_ONE_ROUNDING = 2.0**-8  # bfloat16 changes no value by more than this share.
SWAPPED_AXES = 4  # Only this many of the last axes are tried against each other.


class Fit(NamedTuple):
    residual: float  # This is the share of the error's norm that the mistake does not explain.
    hint: str
    # The error that this mistake makes jump. A correct port can also give the fits that have none.
    shows_in: Literal["typical_row", "worst_row", "worst_column", "none"] = "typical_row"
    like_other_experts: bool = False  # Whether a token that went to other experts looks the same.


def for_values(actual: Handle, expected: Handle, errors: Errors) -> Fit | None:
    """The likeliest cause of `errors`, if any fits."""
    tally = errors.tally
    if tally.nonfinite_mismatches:
        return _best(_padding(actual, expected, errors))
    if not 0 < errors.to_explain.error < MAX_NORM or expected.size == 1:
        return None
    if tally.actual_norm == 0:
        return Fit(0, "all zeros")
    actual, expected = without_unit_axes(actual), without_unit_axes(expected)
    best = _best(fit for mistake in _MISTAKES for fit in mistake(actual, expected, errors))
    if best and expected.size < FEW_VALUES and errors.is_coarse:
        return best._replace(shows_in="none")
    return best


def for_shapes(actual: Handle, expected: Handle) -> Fit | None:
    """The likeliest cause of two different shapes, if any fits."""
    if actual.size != expected.size or not (size := norms(expected, expected).expected_norm):
        return None
    actual, expected = without_unit_axes(actual), without_unit_axes(expected)
    fits = list(_axis_swaps(actual, expected, size))
    if actual.is_contiguous:
        residual = _distance(actual.reshape(expected.shape), expected) / size
        fits.append(Fit(residual, "the same values in another shape"))
    return _best(fits)


def _best(fits: Iterable[Fit]) -> Fit | None:
    good = [fit for fit in fits if fit.residual < MAX_RESIDUAL]
    # Fits that rounding alone tells apart are equals, and the simpler comes first.
    return min(good, key=lambda fit: round(fit.residual, 3), default=None)


def _residual(explained_share: float) -> float:
    """The residual of a fit that explains this share of the squared error."""
    return math.sqrt(max(1 - explained_share, 0.0))


def _distance(actual: Handle, expected: Handle, masks: MaskRange | None = None) -> float:
    tally = _norms(actual, expected, masks)
    return math.inf if tally.nonfinite_mismatches else tally.error_norm


def _norms(actual: Handle, expected: Handle, masks: MaskRange | None) -> Tally:
    tally = norms(actual, expected)
    if masks is None:
        return tally
    squares = [
        [np.vdot(x, x) for x in (d, e, d + e)] for d, e in _differences(actual, expected, masks)
    ]
    tally.error_norm, tally.expected_norm, tally.actual_norm = np.sqrt(np.sum(squares, 0)).tolist()
    return tally


def _differences(
    actual: Handle, expected: Handle, masks: MaskRange | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The errors and the expected values, a tile at a time."""
    for _, ours, theirs in stripes(actual, expected):
        yield from (tile[1:] for tile in error_tiles(ours, theirs, np.float64, masks))


def _scaled(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    error_norm, size, _, _, masks = errors.to_explain
    if not size:
        return
    cosine = sum(
        float(np.vdot(values / size, differences / error_norm).real)
        for differences, values in _differences(actual, expected, masks)
    )
    excess = cosine * error_norm / size
    if 1e-12 < abs(excess) < math.inf:  # A scale nearer to 1 would print as 1.
        digits = max(2 - math.floor(math.log10(abs(excess))), 3)
        yield Fit(_residual(cosine**2), f"scaled by {1 + excess:.{digits}g}")


def _confined(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    def residual(peak: Peak) -> float:
        return _residual((peak.value / errors.to_explain.error) ** 2)

    row, column = errors.to_explain.largest_row, errors.to_explain.largest_column
    # A huge value, such as the best token's probability, has most of the error in any case.
    shows_in: Literal["worst_column", "none"] = (
        "worst_column" if column.place == errors.worst_column.place else "none"
    )
    if expected.ndim == 1:
        yield Fit(residual(column), f"one bad element ({column.place})", shows_in)
        return
    if residual(row) < MAX_RESIDUAL:
        index = tuple(map(int, np.unravel_index(row.place, expected.shape[:-1])))
        # A row of huge values has most of the error of any tensor, though it is no further off.
        # So has one of only two tokens, since a rotary table is exact at the first position.
        is_pair = len(errors.by_row) == errors.shape[-2] == 2
        is_worst = row.place == errors.by_row.argmax() and not is_pair
        alone = _norms(actual._select(index), expected._select(index), errors.to_explain.masks)
        yield Fit(
            residual(row),
            f"one bad row ({', '.join(map(str, index))})",
            "worst_row" if is_worst and not _may_be_padding(alone, index, expected) else "none",
            errors.by_row[row.place] < (MAX_RESCALED if _is_multiple(alone) else MAX_REROUTED),
        )
    # A column may be a token, whose error a correct model can amplify.
    is_token = errors.may_be_transposed and errors.worst_column.value < UNRELATED
    yield Fit(residual(column), f"one bad column ({column.place})", shows_in, is_token)


def _is_multiple(pair: Tally) -> bool:
    """Whether the actual values are the expected ones times some number, which may be 0."""
    lengths = pair.actual_norm - pair.expected_norm, pair.actual_norm + pair.expected_norm
    return any(math.isclose(abs(length), pair.error_norm, rel_tol=0.02) for length in lengths)


def _may_be_padding(pair: Tally, index: tuple[int, ...], expected: Handle) -> bool:
    """Some kernels leave zeros in a batch's padding."""
    return len(index) > 1 and index[-1] in (0, expected.shape[-2] - 1) and not pair.actual_norm


def _padding(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    by_token = np.nan_to_num(errors.by_sequence, nan=np.inf, posinf=np.inf)
    ranked = np.sort(by_token, axis=None)
    with np.errstate(all="ignore"):
        (gaps,) = np.nonzero(ranked[1:] > PADDING_GAP * ranked[:-1])
    if not len(gaps):
        return
    is_off = by_token > ranked[gaps[-1]]
    if is_off.sum() < 2 or is_off.all(1).any():
        return
    steps = np.diff(is_off.astype(np.int8))
    for side, is_run in (("first", (steps <= 0).all()), ("last", (steps >= 0).all())):
        if is_run:
            yield Fit(
                0,
                f"only the {side} rows of a sequence differ, up to {is_off.sum(1).max()} of them; "
                "if they are padding, they need not match",
                "none",
            )


def _reordered(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    if expected.ndim == 1 or expected.shape[-1] > MAX_CHOICES or is_complex(actual, expected):
        return
    with np.errstate(invalid="ignore"):  # Masks of -inf leave NaNs where they agree.
        pairs = array_tiles(actual, expected)
        left = sum(np.nansum((np.sort(a) - np.sort(e)) ** 2) for _, a, e in pairs)
    hint = "each row has the same values in another order, as the chosen experts may"
    yield Fit(math.sqrt(left) / errors.tally.error_norm, hint, "none")


def _biased(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    if expected.ndim == 1:
        return  # A bias explains any error of a single row.
    explained, masks = 0.0, errors.to_explain.masks
    for _, ours, theirs in stripes(actual, expected):
        sums = sum(differences.sum(0) for differences, _ in _differences(ours, theirs, masks))
        explained += np.sum(np.abs(sums / errors.to_explain.error) ** 2) / row_count(expected)
    # A few tokens attend mostly to the first, and share its rounding in a 16-bit KV cache.
    may_be_shared = errors.independent_rows < STEADY_ROWS and errors.by_row.max() < _ONE_ROUNDING
    hint = "missing bias (every row is off by the same vector)"
    yield Fit(_residual(explained), hint, "none" if may_be_shared else "typical_row")


def _shifted(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    unit, rest = ("row", (slice(None),)) if expected.ndim > 1 else ("element", ())
    early, late = (..., slice(None, -1), *rest), (..., slice(1, None), *rest)
    masks = errors.to_explain.masks
    for ours, theirs, sign in ((late, early, "-"), (early, late, "+")):
        # The row at the edge has no partner, so it counts on neither side of the ratio.
        if error := _distance(actual._select(ours), expected._select(ours), masks):
            residual = _distance(actual._select(ours), expected._select(theirs), masks) / error
            yield Fit(residual, f"shifted by one {unit} (actual's i is expected's i {sign} 1)")


def _transposed(actual: Handle, expected: Handle, errors: Errors) -> Iterator[Fit]:
    return _axis_swaps(actual, expected, errors.to_explain.error, errors.to_explain.masks)


def _axis_swaps(
    actual: Handle, expected: Handle, error_norm: float, masks: MaskRange | None = None
) -> Iterator[Fit]:
    rank = expected.ndim
    for first, second in itertools.combinations(range(rank)[-SWAPPED_AXES:], 2):
        axes = list(range(rank))
        axes[first], axes[second] = second, first
        swapped = expected.permute(axes)
        if actual.shape == swapped.shape or actual.is_contiguous:
            residual = _distance(actual.reshape(swapped.shape), swapped, masks) / error_norm
            detail = f" (axes {first - rank} and {second - rank})" if rank > 2 else ""
            yield Fit(residual, f"transposed{detail}")


# The simpler ones come first.
_MISTAKES = (_scaled, _confined, _biased, _shifted, _transposed, _reordered, _padding)
