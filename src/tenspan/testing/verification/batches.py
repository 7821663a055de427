"""Comparing the logits of many outputs in batches of rows, on the device where they live."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tenspan.interop.values import on_host
from tenspan.ops.comparison.logits import queue_row_metrics
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.pieces import one_ahead
from tenspan.tensor import Tensor
from tenspan.testing.masks import finite_masks
from tenspan.testing.runs import TopRows
from tenspan.testing.verification.compact_rows import queue_top_row_metrics

BATCH_ROWS = 4096  # This bounds the memory that the kernel's records take.

FACTOR_WITHOUT_LOGITS = 2.0

_ANY_LOGITS = Tolerance(1e30, 0.0)  # The kernel is quicker when it has no mismatch to count.
_PLAIN_LOGIT, _MAX_FACTOR, _FIRST_TOKEN_FACTOR = 32.0, 8.0, 4.0

# A row with this much variance per column may hold a finite mask. The host has to look for the
# mask, so it looks at only a few rows of each batch.
_SUSPECT_VARIANCE, _REFITTED_ROWS = 100.0, 4


class Job(NamedTuple):
    """Two matrices of logits. To learn about one matrix alone, pass it as both."""

    actual: Tensor | TopRows
    expected: Tensor | TopRows
    starts_prompt: bool = False  # The first row follows a prompt's first token.


class Rows(NamedTuple):
    """One value for each row of a job."""

    # Errors are divided by these, because rounding grows with the size of the logits.
    factors: np.ndarray
    # Divided by the factor squared. NaN marks an invalid row, and inf a token masked on one side.
    kl: np.ndarray
    actual_top: np.ndarray
    expected_top: np.ndarray
    mismatches: np.ndarray  # Logits outside the tolerance. It is empty if none was given.
    is_clean: bool  # Every KL is finite, and there is no mismatch.


_EMPTY = np.empty(0)
NO_ROWS = Rows(_EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, is_clean=True)


class LineFit(NamedTuple):
    """How the actual row-centred logits follow the expected ones, over all the rows."""

    covariance: float
    variance: float
    slopes: np.ndarray  # One for each row. It is not finite where a row has no variance.
    same_tops: int


def compare_rows(
    jobs: Sequence[Job | None], tolerance: Tolerance | None = None
) -> tuple[list[Rows], LineFit]:
    """The metrics of each job's rows, with `NO_ROWS` for None, and one fit over all of them."""
    counts = [0 if job is None else len(job.actual) for job in jobs]
    total = sum(counts)
    factors, kl, slopes = np.empty(total), np.empty(total), np.empty(total, np.float32)
    actual_top, expected_top = np.empty((2, total), np.int32)
    mismatches = np.empty(0 if tolerance is None else total, np.int32)
    covariance = variance = 0.0
    place = slice(0, 0)
    batches = _batches(job for job in jobs if job is not None)
    queued = ((batch, _queue(batch, tolerance or _ANY_LOGITS)) for batch in batches)
    for batch, wait in one_ahead(queued):
        records = wait()
        place = slice(place.stop, place.stop + len(records))
        starts = [0, *itertools.accumulate(len(job.actual) for job in batch[:-1])]
        factors[place] = _factors(batch, starts, records)
        is_masked = records["masked_one_side"] > 0
        kl[place] = np.where(is_masked, np.inf, records["kl"] / factors[place] ** 2)
        actual_top[place], expected_top[place] = records["actual_top"], records["expected_top"]
        if tolerance is not None:
            mismatches[place] = records["mismatches"]
        covariances, variances = _moments(batch, starts, records)
        covariance += float(covariances.sum())
        variance += float(variances.sum())
        with np.errstate(all="ignore"):
            slopes[place] = covariances / variances

    all_clean = bool(np.isfinite(kl).all() and not mismatches.any())

    def rows(own: slice) -> Rows:
        is_clean = all_clean or bool(np.isfinite(kl[own]).all() and not mismatches[own].any())
        tops = actual_top[own], expected_top[own]
        return Rows(factors[own], kl[own], *tops, mismatches[own], is_clean)

    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    found = [rows(slice(start, stop)) if stop > start else NO_ROWS for start, stop in bounds]
    same_tops = int(np.count_nonzero(actual_top == expected_top))
    return found, LineFit(covariance, variance, slopes, same_tops)


def _queue(batch: list[Job], tolerance: Tolerance) -> Callable[[], np.ndarray]:
    waits = []
    for is_compact, jobs in itertools.groupby(batch, lambda job: isinstance(job.expected, TopRows)):
        queue = queue_top_row_metrics if is_compact else queue_row_metrics
        waits.append(queue([cast("Any", job[:2]) for job in jobs], tolerance))
    return waits[0] if len(waits) == 1 else lambda: np.concatenate([wait() for wait in waits])


def _batches(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    batch: list[Job] = []
    rows = 0
    for job in jobs:
        count = len(job.actual)
        for start in range(0, count, BATCH_ROWS):
            more = min(count - start, BATCH_ROWS)
            if rows + more > BATCH_ROWS:
                yield batch
                batch, rows = [], 0
            batch.append(job if more == count else _piece(job, slice(start, start + more)))
            rows += more
    if batch:
        yield batch


def _piece(job: Job, rows: slice) -> Job:
    return Job(job.actual[rows], job.expected[rows], job.starts_prompt and rows.start == 0)


def _factors(batch: list[Job], starts: list[int], records: np.ndarray) -> np.ndarray:
    factors: np.ndarray = np.clip(np.abs(records["expected_max"]) / _PLAIN_LOGIT, 1, _MAX_FACTOR)
    factors[np.isnan(factors)] = FACTOR_WITHOUT_LOGITS
    # A prompt's first token has very large activations, which amplify rounding.
    factors[np.compress([job.starts_prompt for job in batch], starts)] *= _FIRST_TOKEN_FACTOR
    return factors


def _moments(
    batch: list[Job], starts: list[int], records: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's covariance and variance, without finite masks, which would hide any scale.

    A few of the masked rows are refitted, and stand for the others.
    """
    covariance, variance = records["covariance"].copy(), records["variance"].copy()
    columns = min(job.actual.shape[1] for job in batch)
    suspects = np.flatnonzero(variance > _SUSPECT_VARIANCE * columns)
    refitted = {}
    for row in suspects[:: len(suspects) // _REFITTED_ROWS + 1].tolist():
        number = bisect.bisect_right(starts, row) - 1
        actual, expected, _ = batch[number]
        if isinstance(actual, TopRows) or isinstance(expected, TopRows):
            continue  # Their fit has already left out the masks.
        a, e = (on_host(t[row - starts[number]]).astype(np.float64) for t in (actual, expected))
        if (is_mask := finite_masks(e)).any():
            kept = np.isfinite(a) & np.isfinite(e) & ~is_mask
            a, e = (x[kept] - x[kept].sum() / max(kept.sum(), 1) for x in (a, e))
            refitted[row] = a @ e, e @ e
    if refitted:
        covariance[suspects] = variance[suspects] = 0
        for row, sums in refitted.items():
            covariance[row], variance[row] = sums
    return covariance, variance
