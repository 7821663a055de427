"""Comparing the logits of many outputs together, so that each costs the host little."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tenspan._core.ordering import stream_for
from tenspan.interop.values import on_host
from tenspan.ops.fetching import one_ahead
from tenspan.ops.logits import tally_logits
from tenspan.ops.tally import ROW_FIGURES
from tenspan.ops.tolerances import Tolerance
from tenspan.tensor import Tensor
from tenspan.testing.checking.figures import noise_factors

BATCH_ROWS = 4096  # bounds the scratch; a longer output is a batch of its own

# A logit this far below its row's best is a finite mask, such as -1e4 or -1e9. Rows with so much
# variance a column are searched for one, but only a few of each batch, since the host does it.
_MASK_DEPTH, _SUSPECT_VARIANCE, _REFITTED_ROWS = 5e3, 100.0, 4

_Owner = TypeVar("_Owner")


class Pair(NamedTuple):
    """The rows of one field of one output, and the golden's. There is at least one."""

    name: str
    actual: Tensor
    expected: Tensor
    first_step: int
    starts_prompt: bool


@dataclass(slots=True)
class RowErrors:
    """What a report keeps of a Pair."""

    name: str
    first_step: int
    kl: np.ndarray  # divided by the factor squared
    slopes: np.ndarray  # not finite where a row has no variance
    same_tops: int = 0  # rows whose best token is the golden's
    covariance: float = 0.0
    variance: float = 0.0
    # The rest is None if no row has a mismatch or is without a KL divergence.
    mismatches: np.ndarray | None = None
    masked_one_side: np.ndarray | None = None
    outside_tolerance: np.ndarray | None = None  # a mismatch, or no token left in the run
    first_mismatch: tuple[int, float, float] | None = None  # its token, expected and actual logit


class Compared(NamedTuple):
    errors: RowErrors
    figures: np.ndarray  # ROW_FIGURES
    factors: np.ndarray


def compared_in_batches(
    jobs: Iterable[tuple[_Owner, Pair | None]], tolerance: Tolerance
) -> Iterator[list[tuple[_Owner, Compared | None]]]:
    """In order. A GPU works on the next batch while the caller deals with this one."""
    for finish in one_ahead(_start(batch, tolerance) for batch in _batches(jobs)):
        yield finish()


def _batches(
    jobs: Iterable[tuple[_Owner, Pair | None]],
) -> Iterator[list[tuple[_Owner, Pair | None]]]:
    batch: list[tuple[_Owner, Pair | None]] = []
    rows = 0
    for job in jobs:
        more = 1 if job[1] is None else len(job[1].actual)
        if batch and rows + more > BATCH_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append(job)
        rows += more
    if batch:
        yield batch


def _start(
    batch: list[tuple[_Owner, Pair | None]], tolerance: Tolerance
) -> Callable[[], list[tuple[_Owner, Compared | None]]]:
    pairs = [pair for _, pair in batch if pair is not None]
    parts = [_start_alike(list(alike), tolerance) for _, alike in itertools.groupby(pairs, _kind)]

    def finish() -> list[tuple[_Owner, Compared | None]]:
        results = _digest(pairs, _joined_figures([part() for part in parts]), tolerance)
        return [(owner, None if pair is None else next(results)) for owner, pair in batch]

    return finish


def _kind(pair: Pair) -> tuple[object, ...]:
    _, a, e, _, _ = pair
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


def _digest(pairs: list[Pair], figures: np.ndarray, tolerance: Tolerance) -> Iterator[Compared]:
    bounds = [0, *itertools.accumulate(len(pair.actual) for pair in pairs)]
    starts = np.array(bounds[:-1])
    factors = noise_factors(figures, starts[[pair.starts_prompt for pair in pairs]])
    kl = figures["kl"] / factors**2
    kl[figures["masked_one_side"] > 0] = np.inf
    covariance, variance = figures["covariance"].copy(), figures["variance"].copy()
    _leave_out_finite_masks(pairs, bounds, covariance, variance)
    with np.errstate(all="ignore"):
        slopes = (covariance / variance).astype(np.float32)

    same_tops = figures["actual_top"] == figures["expected_top"]
    faults = (figures["mismatches"] > 0) | np.isnan(kl)
    sums = [np.add.reduceat(x, starts).tolist() for x in (faults, same_tops, covariance, variance)]
    for pair, start, stop, faulty, *own in zip(pairs, bounds, bounds[1:], *sums, strict=False):
        rows = slice(start, stop)
        errors = RowErrors(pair.name, pair.first_step, kl[rows], slopes[rows], *own)
        if faulty:
            _note_faults(errors, pair, figures[rows], tolerance)
        yield Compared(errors, figures[rows], factors[rows])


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


def _note_faults(errors: RowErrors, pair: Pair, figures: np.ndarray, tolerance: Tolerance) -> None:
    errors.mismatches = figures["mismatches"].copy()
    errors.masked_one_side = figures["masked_one_side"].copy()
    errors.outside_tolerance = (errors.mismatches > 0) | (figures["actual_max"] == -np.inf)
    for row in np.flatnonzero(errors.mismatches)[:1].tolist():
        actual, expected = pair.actual[row], pair.expected[row]
        token = tally_logits(actual, expected, tolerance, None)[0].first_mismatches[0]
        errors.first_mismatch = token, expected[token].item(), actual[token].item()
