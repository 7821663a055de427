"""Comparing logits: element by element, and as one distribution for each row."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access, stream_for
from tenspan.ops.comparison.fetching import readable_pieces
from tenspan.ops.comparison.report import LogitsComparison
from tenspan.ops.comparison.tolerances import Tolerance, checked_limit, choose_logits_tolerance
from tenspan.ops.cpu import kernels
from tenspan.ops.placement import runs_on_gpu
from tenspan.ops.tally import BRIEF_ROW_METRICS, ROW_METRICS, Tally, merge

_Logits = TypeVar("_Logits", bound=Handle)


def compare_logits(
    actual: Handle,
    expected: Handle,
    *,
    vocab_size: int | None,
    atol: float | None,
    rtol: float | None,
    max_kl: float | None,
    stream: object,
) -> LogitsComparison:
    """`compare`, with the KL divergence and top token of each row of the last axis."""
    tolerance = choose_logits_tolerance(actual.dtype, expected.dtype, atol, rtol)
    if max_kl is not None:
        max_kl = checked_limit("max_kl", max_kl)
    actual = cut_to_vocab(actual, vocab_size, "actual")
    expected = cut_to_vocab(expected, vocab_size, "expected")
    shape = actual.shape
    if shape != expected.shape:
        remedy = (
            "pass vocab_size= if they are only padded differently"
            if shape[:-1] == expected.shape[:-1]
            else "nothing is broadcast, so reshape or slice one of them first"
        )
        raise ValueError(
            f"cannot compare logits of shape {shape} with shape {expected.shape}: {remedy}"
        )
    if max_kl is not None and shape[-1] == 1:
        raise ValueError(
            f"logits of shape {shape} have one token a row, so max_kl would pass any values: "
            "put the vocabulary on the last axis"
        )
    tally, rows = tally_logits(actual, expected, tolerance, stream, BRIEF_ROW_METRICS)
    return LogitsComparison(tally, shape, tolerance, rows, max_kl)


def tally_logits(
    actual: Handle,
    expected: Handle,
    tolerance: Tolerance,
    stream: object,
    record: np.dtype = ROW_METRICS,
) -> tuple[Tally, np.ndarray]:
    """The raw sums of two real tensors of one shape, and those of their rows, flat.

    A row has at least the fields of `record`, which is ROW_METRICS or a start of it.
    """
    if actual.size == 0:
        rows = np.zeros(math.prod(actual.shape[:-1]), ROW_METRICS)
        rows["kl"] = np.nan
        return Tally(), rows
    atol, rtol = tolerance.atol, tolerance.finite_rtol
    if not runs_on_gpu(actual, expected):
        host_access(actual)
        host_access(expected)
        return kernels.compare_logits(actual, expected, atol, rtol)

    from tenspan.ops.gpu import logits as gpu

    queue = stream_for(stream, actual, expected)
    tallies, runs = [], []
    for piece in readable_pieces(actual, expected, queue, whole_rows=True):
        tally, rows = gpu.compare_logits(piece.actual, piece.expected, atol, rtol, record, queue)
        tallies.append((tally, piece.place))
        runs.append(rows)
    return merge(tallies), runs[0] if len(runs) == 1 else np.concatenate(runs)


def queue_row_metrics(
    pairs: Iterable[tuple[Handle, Handle]], tolerance: Tolerance
) -> Callable[[], np.ndarray]:
    """Starts comparing one or more (actual, expected) matrices of logits, where they live.

    The function that it returns waits for the ROW_METRICS of all their rows, in order.
    """
    parts = [_queue_alike(list(alike), tolerance) for _, alike in itertools.groupby(pairs, _layout)]
    return lambda: _joined([part() for part in parts])


def _layout(pair: tuple[Handle, Handle]) -> tuple[object, ...]:
    a, e = pair
    return a.device, e.device, a.dtype, e.dtype, a.strides[1], e.strides[1], a.shape[1]


def _queue_alike(
    pairs: list[tuple[Handle, Handle]], tolerance: Tolerance
) -> Callable[[], np.ndarray]:
    actual, expected = pairs[0]
    # One kernel can take all the pairs only if none of them has to be fetched.
    if actual.device.kind == "cuda" and actual.device == expected.device:
        from tenspan.ops.gpu.logits import queue_rows

        return queue_rows(pairs, tolerance.atol, tolerance.finite_rtol, stream_for(None, actual))
    return lambda: _joined([tally_logits(*pair, tolerance, None)[1] for pair in pairs])


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    # NumPy joins records far more slowly than bytes.
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), ROW_METRICS)


def cut_to_vocab(logits: _Logits, vocab_size: int | None, name: str) -> _Logits:
    """`logits` without the padding from column `vocab_size` on. Errors call them `name`."""
    if logits.dtype._category == "complex":
        raise TypeError(f"{name} is {logits.dtype.name}, but logits are real: use compare instead")
    if logits.ndim == 0:
        raise ValueError(f"{name} has shape (), but logits need a last axis, for the vocabulary")
    if vocab_size is None:
        return logits
    columns = logits.shape[-1]
    if not 1 <= operator.index(vocab_size) <= columns:
        raise ValueError(
            f"vocab_size={vocab_size} does not fit {name}, of shape {logits.shape}: "
            f"it must be 1 or more, and the last axis has only {columns} columns"
        )
    return logits[..., :vocab_size]
