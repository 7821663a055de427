"""The figures by which people judge a quantisation, from an engine's top log-probs."""

import math
from collections.abc import Sequence

import numpy as np

from tenspan.testing.auditing.findings import Estimate, Quality
from tenspan.testing.runs import NEW_ROWS, Output, Run, held_top_rows, top_entries
from tenspan.testing.verification.compact_rows import divergence_terms
from tenspan.testing.verification.entries import errors_of

_LEAST_REST = 1e-4  # Rounding leaves less than this of a row's probability unknown.


def quality_of(golden: Run, run: Run, names: Sequence[str]) -> Quality | None:
    """None unless several of these requests have log-probs, without which there is no error bar."""
    found = [steps for name in names if len(steps := _steps(golden[name], run[name]))]
    if len(found) < 2:
        return None
    counts, sums = np.array([len(each) for each in found]), np.array([s.sum(0) for s in found])
    means = sums.sum(0) / counts.sum()
    # The steps of one request are not independent, so the error is taken over requests.
    residuals = sums - counts[:, None] * means
    errors = np.sqrt((residuals**2).sum(0) * len(found) / (len(found) - 1)) / counts.sum()
    kl, agreement, loss = map(Estimate, means.tolist(), errors.tolist())
    ratio = math.exp(min(loss.value, 100))
    return Quality(kl, agreement, Estimate(ratio, ratio * loss.error))


def _steps(golden: Output, output: Output) -> np.ndarray:
    """For each step with log-probs: the KL, the agreement, and the loss on the best token."""
    rows, held = held_top_rows(golden), top_entries(output)
    if rows is None or held is None:
        return np.empty((0, 3))
    entries = held.best(NEW_ROWS.entries)
    errors = errors_of(entries, rows)
    actual = np.where(errors.is_compared, entries.log_probs, -np.inf)
    expected = actual - errors.values
    with np.errstate(over="ignore"):
        totals = np.exp(expected).sum(1), np.exp(actual).sum(1)
    rests = [np.log(np.maximum(1 - total, _LEAST_REST)) for total in totals]
    kl = divergence_terms(expected, actual).sum(1) + divergence_terms(*rests)

    is_best = errors.is_compared & (entries.tokens == rows.best_tokens[:, None])
    # If the engine does not list the reference's best token, it ranks it below all that it lists.
    lowest = np.where(errors.is_compared, actual, np.inf).min(1)
    of_best = np.where(is_best.any(1), np.where(is_best, actual, 0).sum(1), lowest)
    agrees = np.array(output.tokens) == rows.best_tokens
    steps = np.stack([kl, agrees, rows.log_probs.max(1) - of_best], 1)
    return np.asarray(steps[(errors.counts > 0) & (totals[1] < 1.1)])
