"""Measuring how likely a sampled run's tokens are, under the golden's logits."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from tenspan.testing.runs import NEW_ROWS, Key, Run
from tenspan.testing.softmax import host_rows, log_softmax
from tenspan.testing.verification.measurement import Draws, Excluded
from tenspan.testing.verification.scope import Alignment, Scope

_NORMAL = statistics.NormalDist()
_SEED = 0x7E45_9A11  # It must not be a seed that the engine under test is likely to use.
_TINY = 1e-12
_TAIL_ERROR = 0.2


def measure_draws(scope: Scope, alignments: list[Alignment]) -> dict[Key, Draws]:
    random = np.random.default_rng(_SEED)
    return {aligned.key: _draws(scope, aligned, random) for aligned in alignments}


def _draws(scope: Scope, aligned: Alignment, random: np.random.Generator) -> Draws:
    run, tokens = scope.run, aligned.golden_tokens[: aligned.shared + aligned.drops_end]
    drawn, tails = np.zeros(len(tokens)), np.ones(len(tokens))
    sums, excluded = np.zeros(6), []
    is_compact = "logits" not in scope.golden[aligned.golden_key].fields
    for step, row in _valid_rows(scope, aligned, tokens):
        scaled = row / np.float64(run.temperature)
        kept = _top_p(_top_k(scaled, run.top_k), run.top_p)
        log_probs = log_softmax(kept)
        probs, least, offset = np.exp(log_probs), kept.min(), log_probs[0] - kept[0]
        ends = scaled[[end for end in scope.end_ids if 0 <= end < len(row)]]
        end_prob = np.exp(ends[ends >= least] + offset).sum()
        if (chosen := scaled[tokens[step]]) < least:
            gap = _gap_to_cut(scaled, tokens[step], run) * run.temperature
            # A compact golden knows the logits of its tail, and so of the cut, only roughly.
            is_rough = is_compact and np.count_nonzero(scaled >= least) >= NEW_ROWS.entries
            gap -= _TAIL_ERROR * is_rough
            excluded.append(Excluded(step, gap, float(row.max())))
            continue
        drawn[step], mean = chosen + offset, probs @ log_probs
        centred = log_probs - mean
        squares = probs * centred * centred
        below, tied = probs @ (kept < chosen), probs @ (kept == chosen)
        tails[step] = below + tied
        # A random point within the token's share makes the quantile of a correct draw uniform.
        quantile = min(max(below + tied * random.random(), _TINY), 1 - _TINY)
        weight = 1 - probs.max()  # A row with only one likely token says nothing.
        coldness = weight * _NORMAL.inv_cdf(quantile)
        sums += mean, squares.sum(), squares @ centred, coldness, weight**2, end_prob
    return Draws(drawn, tails, excluded, *sums.tolist())


def _valid_rows(
    scope: Scope, aligned: Alignment, tokens: list[int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Other checks find the invalid rows and the tokens outside the vocabulary."""
    logits = scope.golden_logits(scope.golden[aligned.golden_key])
    for place, rows in () if logits is None else host_rows(logits[: len(tokens)]):
        for step, row in enumerate(rows, place.start):
            is_drawn = step >= len(scope.forced_tokens) and 0 <= tokens[step] < len(row)
            if is_drawn and np.isfinite(row.max()):
                yield step, row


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
