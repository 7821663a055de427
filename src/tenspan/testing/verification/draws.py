"""Measuring how likely a sampled output's tokens are, under the golden's logits."""

import math

import numpy as np

from tenspan.testing.runs import Run
from tenspan.testing.softmax import host_rows, log_softmax
from tenspan.testing.verification.measurement import Alignment, Draws, Excluded
from tenspan.testing.verification.scope import Scope


def measure_draws(scope: Scope, aligned: Alignment) -> Draws:
    """Tokens outside the vocabulary and invalid rows are left out: other checks find those."""
    run, logits = scope.run, scope.logits(scope.golden[aligned.golden_key])
    log_prob = mean = variance = 0.0
    excluded = []
    for place, rows in () if logits is None else host_rows(logits[: aligned.shared]):
        for step, row in enumerate(rows, place.start):
            token, scaled = aligned.tokens[step], row / np.float64(run.temperature)
            if not 0 <= token < len(row) or not np.isfinite(scaled.max()):
                continue
            kept = _top_p(_top_k(scaled, run.top_k), run.top_p)
            if scaled[token] < kept.min():
                gap = _gap_to_cut(scaled, token, run) * run.temperature
                excluded.append(Excluded(step, gap, float(row.max())))
                continue
            log_probs = log_softmax(kept)
            probs = np.exp(log_probs)
            row_mean = float(probs @ log_probs)
            log_prob += float(scaled[token] - kept[0] + log_probs[0])
            mean += row_mean
            variance += float(probs @ (log_probs - row_mean) ** 2)
    return Draws(log_prob, mean, variance, excluded)


def _top_k(scaled: np.ndarray, top_k: int) -> np.ndarray:
    """The best `top_k` logits that are not masked, and any that tie with them."""
    kept: np.ndarray = scaled[scaled > -np.inf]
    return kept[kept >= np.partition(kept, -top_k)[-top_k]] if 0 < top_k < len(kept) else kept


def _top_p(scaled: np.ndarray, top_p: float) -> np.ndarray:
    """The fewest logits that hold `top_p` of the probability, and any that tie with them."""
    if top_p == 1:
        return scaled
    ranked = np.sort(scaled)[::-1]
    last = int(np.searchsorted(np.cumsum(np.exp(log_softmax(ranked))), top_p))
    return np.asarray(ranked[ranked >= ranked[min(last, len(ranked) - 1)]])


def _gap_to_cut(scaled: np.ndarray, token: int, run: Run) -> float:
    """The least error in the differences of `scaled` that lets `token` past top_k and top_p.

    To take some rank, the token must rise to that rank's logit, and the odds of the tokens ahead of
    it must fall to those of top_p. One error can do both.
    """
    ranked = np.sort(_top_k(scaled, run.top_k))[::-1]
    needed = ranked - scaled[token]
    if run.top_p < 1:
        weights = np.exp(ranked - ranked[0])
        ahead, behind = np.cumsum(weights)[:-1], np.cumsum(weights[::-1])[::-1][1:]
        allowed_odds = math.log(run.top_p / (1 - run.top_p)) if run.top_p else -math.inf
        with np.errstate(divide="ignore"):
            needed[1:] = np.maximum(needed[1:], np.log(ahead / behind) - allowed_odds)
    return float(needed.min())
