"""Comparing a run's logits with a compact golden's top rows, as the kernel does with whole rows."""

from collections.abc import Callable

import numpy as np

from tenspan.interop.values import on_host
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.tally import ROW_METRICS
from tenspan.tensor import Tensor
from tenspan.testing.masks import MILDEST_MASK
from tenspan.testing.runs import NO_TOKEN, TopRows
from tenspan.testing.softmax import host_rows, log_sum_exp


def queue_top_row_metrics(
    pairs: list[tuple[Tensor | TopRows, TopRows]], tolerance: Tolerance
) -> Callable[[], np.ndarray]:
    """As `queue_row_metrics`. To learn about some top rows alone, pass them as both."""
    return lambda: np.concatenate([_metrics(*pair, tolerance) for pair in pairs])


def _metrics(actual: Tensor | TopRows, expected: TopRows, tolerance: Tolerance) -> np.ndarray:
    records = np.zeros(len(expected), ROW_METRICS)
    records["actual_top"] = records["expected_top"] = expected.best_tokens
    records["expected_max"] = expected.log_probs.max(1) + expected.normalizers
    records["kl"] = np.where(np.isfinite(expected.log_probs.max(1)), 0, np.nan)
    for place, rows in host_rows(actual) if isinstance(actual, Tensor) else ():
        with np.errstate(all="ignore"):
            _compare(rows.astype(np.float64), expected[place], tolerance, records[place])
    return records


def stand_in_row(actual: Tensor, expected: TopRows, step: int) -> np.ndarray:
    """The run's row with the golden's logits in the places of the kept tokens."""
    row, top = on_host(actual[step]).astype(np.float64), expected[step : step + 1]
    is_kept = (top.tokens[0] != NO_TOKEN) & (top.tokens[0] < len(row))
    normalizer = np.nan_to_num(top.normalizers[0], nan=float(log_sum_exp(row)))
    row[row == -np.inf] = top.floors[0] + normalizer
    row[top.tokens[0, is_kept]] = top.log_probs[0, is_kept] + normalizer
    return row


def divergence_terms(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Of two arrays of log-probs. Each term is at least 0, and all of a row's sum to its KL."""
    with np.errstate(all="ignore"):
        p, q = np.exp(expected), np.exp(actual)
        return np.asarray(np.maximum(np.where(p > 0, p * (expected - actual), 0) - p + q, 0))


def _compare(rows: np.ndarray, top: TopRows, tolerance: Tolerance, records: np.ndarray) -> None:
    records["actual_top"] = rows.argmax(1)
    best = rows.max(1, keepdims=True)
    normalizers = best + np.log(np.exp(rows - best).sum(1, keepdims=True))
    is_kept = (top.tokens != NO_TOKEN) & (top.tokens < rows.shape[1])
    steps, columns = np.nonzero(is_kept)
    kept = np.full(top.tokens.shape, -np.inf)
    kept[steps, columns] = rows[steps, top.tokens[steps, columns]]
    masked_in_tail = (rows == -np.inf).sum(1) - (is_kept & (kept == -np.inf)).sum(1)
    rows[steps, top.tokens[steps, columns]] = -np.inf
    tails = np.log(np.exp(rows - normalizers).sum(1))

    log_probs = np.where(is_kept, top.log_probs.astype(np.float64), -np.inf)
    terms = divergence_terms(log_probs, kept - normalizers).sum(1)
    records["kl"] += terms + divergence_terms(top.tails.astype(np.float64), tails)
    records["kl"][~np.isfinite(best[:, 0])] = np.nan
    records["masked_one_side"] = ((kept == -np.inf) != (log_probs == -np.inf)).sum(1)
    records["masked_one_side"] += masked_in_tail * (top.floors > -np.inf)
    offsets = top.normalizers[:, None]
    logits = log_probs + np.where(np.isnan(offsets), normalizers, offsets)
    allowed = tolerance.atol + tolerance.finite_rtol * np.abs(logits)
    records["mismatches"] = ((kept != logits) & ~(np.abs(kept - logits) <= allowed)).sum(1)

    ranks = top.quantile_ranks - top.tokens.shape[1]
    if len(ranks) == 1 and top.shape[1] > top.tokens.shape[1]:
        return  # So few entries would give a slope that is mostly noise.
    # A quantile of the tail stands for all the tokens up to the next one.
    ranked = np.sort(rows)[:, ::-1][:, np.minimum(ranks, rows.shape[1] - 1)]
    ours = np.concatenate([kept, ranked], 1) - normalizers
    theirs = np.concatenate([log_probs, top.arrays["tail_quantiles"]], 1)
    weights = np.concatenate([np.ones(top.tokens.shape[1]), np.diff(ranks), [0]])
    weights = weights * ((ours > MILDEST_MASK) & (theirs > MILDEST_MASK))
    ours, theirs = (np.where(weights > 0, each, 0) for each in (ours, theirs))
    total = np.maximum(weights.sum(1, keepdims=True), 1)
    theirs -= (weights * theirs).sum(1, keepdims=True) / total
    records["covariance"] = (weights * ours * theirs).sum(1)
    records["variance"] = (weights * theirs * theirs).sum(1)
