"""Comparing the logits of many outputs together, so that each costs the host little."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from tenspan._core.ordering import stream_for
from tenspan.interop.values import on_host
from tenspan.ops.comparison.logits import tally_logits
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.pieces import one_ahead
from tenspan.ops.tally import ROW_FIGURES
from tenspan.tensor import Tensor
from tenspan.testing.verification.figures import ANY_LOGITS, BATCH_ROWS, noise_factors
from tenspan.testing.verification.line_fit import LineFit
from tenspan.testing.verification.match import RowErrors

# A logit this far below its row's best is a finite mask, such as -1e4 or -1e9. Rows with so much
# variance a column are searched for one, but only a few of each batch, since the host does it.
_MASK_DEPTH, _SUSPECT_VARIANCE, _REFITTED_ROWS = 5e3, 100.0, 4

_Owner = TypeVar("_Owner")


class Pair(NamedTuple):
    """Rows of one field of one output, and the golden's. There is at least one."""

    actual: Tensor
    expected: Tensor
    errors: RowErrors  # of the whole field, which comparing fills in
    starts_prompt: bool
    start: int = 0  # the first row's place in the field


class Compared(NamedTuple):
    """A pair, or one piece of a long one."""

    start: int
    figures: np.ndarray  # ROW_FIGURES
    factors: np.ndarray


def compared_in_batches(
    jobs: Iterable[tuple[_Owner, Pair | int]], tolerance: Tolerance, fit: LineFit
) -> Iterator[list[tuple[_Owner, Compared | None]]]:
    """In order. A GPU works on the next batch while the caller deals with this one.

    A job with nothing to compare has, in place of a pair, the number of rows that it counts as.
    """
    batches = _batches(_cut(jobs))
    for finish in one_ahead(_start(batch, tolerance, fit) for batch in batches):
        yield finish()


def _cut(jobs: Iterable[tuple[_Owner, Pair | int]]) -> Iterator[tuple[_Owner, Pair | None, int]]:
    """With the number of rows, and in pieces where they are more than a batch."""
    for owner, pair in jobs:
        if isinstance(pair, int):
            yield owner, None, max(pair, 1)
        elif (count := len(pair.actual)) <= BATCH_ROWS:
            yield owner, pair, count
        else:
            for start in range(0, count, BATCH_ROWS):
                actual, expected = (side[start : start + BATCH_ROWS] for side in pair[:2])
                piece = Pair(actual, expected, pair.errors, pair.starts_prompt and not start, start)
                yield owner, piece, len(actual)


def _batches(
    jobs: Iterable[tuple[_Owner, Pair | None, int]],
) -> Iterator[list[tuple[_Owner, Pair | None]]]:
    batch: list[tuple[_Owner, Pair | None]] = []
    rows = 0
    for owner, pair, more in jobs:
        if batch and rows + more > BATCH_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append((owner, pair))
        rows += more
    if batch:
        yield batch


def _start(
    batch: list[tuple[_Owner, Pair | None]], tolerance: Tolerance, fit: LineFit
) -> Callable[[], list[tuple[_Owner, Compared | None]]]:
    pairs = [pair for _, pair in batch if pair is not None]
    parts = [_start_alike(list(alike), tolerance) for _, alike in itertools.groupby(pairs, _kind)]

    def finish() -> list[tuple[_Owner, Compared | None]]:
        results = _digest(pairs, _joined_figures([part() for part in parts]), tolerance, fit)
        return [(owner, None if pair is None else next(results)) for owner, pair in batch]

    return finish


def _kind(pair: Pair) -> tuple[object, ...]:
    a, e = pair.actual, pair.expected
    return a.device, e.device, a.dtype, e.dtype, a.strides[1], e.strides[1], a.shape[1]


def _start_alike(pairs: list[Pair], tolerance: Tolerance) -> Callable[[], np.ndarray]:
    """Gives a function that waits for the ROW_FIGURES."""
    sides = [(pair.actual, pair.expected) for pair in pairs]
    actual, expected = sides[0]
    if actual.device.kind == "cuda" and actual.device == expected.device:
        from tenspan.ops.gpu.logits import queue_rows

        return queue_rows(sides, tolerance.atol, tolerance.finite_rtol, stream_for(None, actual))
    return lambda: _joined_figures([tally_logits(*both, tolerance, None)[1] for both in sides])


def _joined_figures(parts: list[np.ndarray]) -> np.ndarray:
    """As bytes, since NumPy joins records slowly."""
    if len(parts) == 1:
        return parts[0]
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), ROW_FIGURES)


def _digest(
    pairs: list[Pair], figures: np.ndarray, tolerance: Tolerance, fit: LineFit
) -> Iterator[Compared]:
    bounds = [0, *itertools.accumulate(len(pair.actual) for pair in pairs)]
    starts = np.array(bounds[:-1])
    factors = noise_factors(figures, starts[[pair.starts_prompt for pair in pairs]])
    kl = figures["kl"] / factors**2
    kl[figures["masked_one_side"] > 0] = np.inf
    covariance, variance = figures["covariance"].copy(), figures["variance"].copy()
    _leave_out_finite_masks(pairs, bounds, covariance, variance)
    fit.add(figures["actual_top"] == figures["expected_top"], covariance, variance)

    faults = np.logical_or.reduceat((figures["mismatches"] > 0) | np.isnan(kl), starts).tolist()
    for pair, start, stop, is_faulty in zip(pairs, bounds, bounds[1:], faults, strict=False):
        own = figures[start:stop]
        pair.errors.kl[pair.start : pair.start + stop - start] = kl[start:stop]
        if is_faulty:
            _note_faults(pair, own, tolerance)
        yield Compared(pair.start, own, factors[start:stop])


def _leave_out_finite_masks(
    pairs: list[Pair], bounds: list[int], covariance: np.ndarray, variance: np.ndarray
) -> None:
    """Masks would own the fit, and hide any scale. A few rows without them stand for all."""
    columns = min(pair.actual.shape[1] for pair in pairs)
    suspects = np.flatnonzero(variance > _SUSPECT_VARIANCE * columns)
    refitted = {}
    for row in suspects[:: len(suspects) // _REFITTED_ROWS + 1].tolist():
        number = bisect.bisect_right(bounds, row) - 1
        sides = pairs[number].actual, pairs[number].expected
        a, e = (on_host(t[row - bounds[number]]).astype(np.float64) for t in sides)
        live = np.isfinite(a) & np.isfinite(e)
        kept = live & (e >= e[live].max() - _MASK_DEPTH)
        if (kept != live).any():
            a, e = a[kept] - a[kept].mean(), e[kept] - e[kept].mean()
            refitted[row] = a @ e, e @ e
    if refitted:
        covariance[suspects] = variance[suspects] = 0
        for row, sums in refitted.items():
            covariance[row], variance[row] = sums


def _note_faults(pair: Pair, figures: np.ndarray, tolerance: Tolerance) -> None:
    errors, masked, mismatches = pair.errors, figures["masked_one_side"], figures["mismatches"]
    if errors.first_masked is None and len(rows := masked.nonzero()[0]):
        errors.first_masked = pair.start + rows.item(0), masked.item(rows[0])
    if tolerance is ANY_LOGITS:
        return
    outside = np.flatnonzero((mismatches > 0) | (figures["actual_max"] == -np.inf))
    if len(outside) and not errors.outside:
        errors.first_outside = pair.start + outside.item(0)
    errors.outside += len(outside)
    for row in mismatches.nonzero()[0][:1].tolist():
        if errors.mismatches is None:
            errors.mismatches = np.zeros(len(errors.kl), np.int64)
            actual, expected = pair.actual[row], pair.expected[row]
            token = tally_logits(actual, expected, tolerance, None)[0].first_mismatches[0]
            errors.first_mismatch = token, expected[token].item(), actual[token].item()
        errors.mismatches[pair.start : pair.start + len(figures)] = mismatches
