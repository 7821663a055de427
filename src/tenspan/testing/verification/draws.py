"""Measuring how likely a sampled run's tokens are, under the golden's logits."""

import itertools
import math
import statistics
from collections.abc import Iterator

import numpy as np

from tenspan.interop.values import on_host
from tenspan.testing.runs import NEW_ROWS, NO_TOKEN, Key, Run, top_entries
from tenspan.testing.softmax import host_rows, log_softmax
from tenspan.testing.verification.measurement import (
    USUAL_TOP_K,
    USUAL_TOP_P,
    Count,
    Draws,
    Excluded,
    Match,
    Moments,
)
from tenspan.testing.verification.noise import allowed_error
from tenspan.testing.verification.scope import Alignment, Scope
from tenspan.testing.verification.seeds import SeedEvidence

_NORMAL = statistics.NormalDist()
_SEED = 0x7E45_9A11  # It must not be a seed that the engine under test is likely to use.
_TINY = 1e-12
_TAIL_ERROR = 0.2
_OWN_ERROR = 0.5  # A sampler may round again, and this is bfloat16's step for logits up to 128.
_UNLISTED = 0.01  # Rounded entries may seem to leave this much less for the other tokens.
_SMALL_TAIL = 0.03  # A compact golden does not know which tokens hold the rest of the probability.
_NOISE_ALLOWANCE, _RARE_OVER_ALLOWED = 2.0, 4.0
# Other experts may explain a draw with less than this chance, at this share of the steps.
_UNLIKELY, _FLIPPED_SHARE = 1e-3, 0.1
_PENALTIES = np.array([0.5, 1, 2, 4, 8])  # Each is taken from a logit after the temperature.
_GUMBEL_DEVIATION = math.pi / math.sqrt(6)
_MOST_WARMING = 1.1  # Beyond this, rounding that repeats in a loop would look like a fixed seed.


def measure_draws(scope: Scope, matches: list[Match], rounding: float) -> dict[Key, Draws]:
    """`rounding` is the typical error of a logit, for outputs whose noise is not known."""
    random = np.random.default_rng(_SEED)
    blurred: set[int] = set()
    return {match.key: _draws(scope, match, rounding, random, blurred) for match in matches}


def _draws(
    scope: Scope, match: Match, rounding: float, random: np.random.Generator, blurred: set[int]
) -> Draws:
    """`blurred` gathers the hashes of the contexts in which rounding rivals the temperature."""
    run, aligned = scope.run, match.aligned
    tokens = aligned.golden_tokens[: aligned.shared + aligned.drops_end]
    drawn, tails = np.zeros(len(tokens)), np.ones(len(tokens))
    stated, warm = np.zeros((2, len(Moments._fields)))
    lesser, last, first = np.zeros((3, len(Count._fields)))
    unlikely = np.zeros((len(USUAL_TOP_K + USUAL_TOP_P), len(Count._fields)))
    excluded, seeds, ends = [], SeedEvidence(), 0
    penalty_evidence = np.zeros((2, len(_PENALTIES)))
    flips_left, blurred_steps = math.ceil(_FLIPPED_SHARE * len(tokens)), 0
    start = hash(tuple(aligned.prompt))
    contexts = list(itertools.accumulate(tokens, lambda *pair: hash(pair), initial=start))
    is_compact = "logits" not in scope.golden[aligned.golden_key].fields
    for step, row in _valid_rows(scope, aligned, tokens):
        scaled = row / np.float64(run.temperature)
        least = _top_p(_top_k(scaled, run.top_k), run.top_p).min()
        ids = np.flatnonzero(scaled >= least)
        kept, chosen = scaled[ids], scaled[tokens[step]]
        log_probs = log_softmax(kept)
        probs = np.exp(log_probs)
        # A compact golden knows the logits of its tail, and so of the cut, only roughly.
        is_rough = is_compact and len(ids) >= NEW_ROWS.entries
        noise = match.noise[step] if step < len(match.noise) else rounding * match.factor(step)
        blur = _NOISE_ALLOWANCE * noise / run.temperature
        # Noise that is added to the logits acts on the draws as a higher temperature does.
        warming = math.hypot(1, blur / _GUMBEL_DEVIATION)
        # Samples that share a context share its rounding error, which must then count only once.
        is_new = warming < _MOST_WARMING or contexts[step] not in blurred
        if warming >= _MOST_WARMING:
            blurred.add(contexts[step])
            blurred_steps += 1
        if is_new:
            lesser += chosen < kept.max(), probs @ (kept < kept.max())
            if step == len(scope.forced_tokens):
                first += lesser
            unlikely += _unlikely(kept, probs, chosen)
            if least < kept.max() and len(ids) < np.isfinite(scaled).sum() and not is_rough:
                last += chosen <= least, probs @ (kept == least)
        if chosen < least:
            gap = _gap_to_cut(scaled, tokens[step], run) * run.temperature
            is_sure = _is_beyond_own_cut(scope, aligned, step, tokens[step])
            gap = math.inf if is_sure else gap - _TAIL_ERROR * is_rough
            excluded.append(Excluded(step, gap, float(row.max())))
            continue

        place, point = int(np.searchsorted(ids, tokens[step])), random.random()
        is_end = np.isin(ids, scope.end_ids)
        warm_log_probs = log_softmax(kept / warming)
        moments, tails[step] = _moments(warm_log_probs, place, point, is_end)
        if is_new:
            stated += _moments(log_probs, place, point, is_end)[0]
        is_within_flip = row.max() - row[tokens[step]] < allowed_error(0, 2 * match.flip)
        if tails[step] < _UNLIKELY and is_within_flip and flips_left:
            tails[step], flips_left = 1, flips_left - 1
            continue
        if is_new:
            warm += moments
            ends += is_end[place]
            penalty_evidence += [
                _penalty_evidence(ids, log_probs, warm_log_probs, place, seen)
                for seen in (tokens[:step], aligned.prompt + tokens[:step])
            ]
        with np.errstate(divide="ignore"):
            # Near a temperature of 0, even a rare error decides every sample in the same way.
            others = np.log1p(-probs[place]) - blur * min(warming, _RARE_OVER_ALLOWED)
        drawn[step] = log_probs[place] - np.logaddexp(log_probs[place], others)
        if warming < _MOST_WARMING:
            knows_ids = not is_rough or np.sort(probs)[: -NEW_ROWS.entries].sum() < _SMALL_TAIL
            seeds.add(ids, probs, place, knows_ids)
    sums = Moments(*stated.tolist()), Moments(*warm.tolist())
    counts = Count(*lesser.tolist()), Count(*last.tolist()), Count(*first.tolist())
    rare = tuple(itertools.starmap(Count, unlikely.tolist()))
    evidence = seeds.log_ratios, penalty_evidence.ravel()
    return Draws(drawn, tails, excluded, int(ends), *sums, *counts, rare, *evidence, blurred_steps)


def _is_beyond_own_cut(scope: Scope, aligned: Alignment, step: int, token: int) -> bool:
    """The run's own values already hold the model's rounding, which excuses nothing there."""
    run, output = scope.run, scope.run[aligned.key]
    logits, entries = scope.logits(output), top_entries(output)
    if logits is not None and step < len(logits) and token < logits.shape[1]:
        row = on_host(logits[step]).astype(np.float64)
    elif entries is not None and step < len(entries) and (run.top_k or run.temperature <= 1):
        tokens, log_probs = (array[step] for array in entries.best(NEW_ROWS.entries))
        is_listed = (tokens != NO_TOKEN) & np.isfinite(log_probs)
        others = log_probs[is_listed & (tokens != token)].astype(np.float64)
        if not len(others):
            return False
        # The unlisted tokens weigh most, and keep the cut widest, if all tie with the last entry.
        last, left = others.min(), max(1 - np.exp(log_probs[is_listed]).sum(), 0) + _UNLISTED
        count = run.top_k or math.ceil(min(left / max(math.exp(min(last, 0)), _TINY), 1e5))
        own = log_probs[is_listed & (tokens == token)].max(initial=last)
        row, token = np.concatenate([[own], others, np.full(min(count, 10**5), last)]), 0
    else:
        return False
    if not np.isfinite(row.max()):
        return False
    return bool(_gap_to_cut(row / run.temperature, token, run) * run.temperature > _OWN_ERROR)


def _penalty_evidence(
    ids: np.ndarray, log_probs: np.ndarray, warm: np.ndarray, place: int, seen: list[int]
) -> np.ndarray:
    """The log of how much likelier each penalty on the `seen` tokens makes this draw."""
    # A compact golden knows the ids of its best tokens alone.
    best = np.argpartition(log_probs, -min(NEW_ROWS.entries, len(ids)))[-NEW_ROWS.entries :]
    repeats = best[np.isin(ids[best], seen)]
    chance = min(np.exp(log_probs[repeats]).sum(), np.exp(warm[repeats]).sum(), 1)
    return np.asarray(-_PENALTIES * (place in repeats) - np.log1p(chance * np.expm1(-_PENALTIES)))


def _unlikely(kept: np.ndarray, probs: np.ndarray, chosen: float) -> np.ndarray:
    """For each usual cut, whether the draw lies beyond it, and the chance of that."""
    ranked, masses = np.sort(kept), np.concatenate([[0], np.cumsum(np.sort(probs))])
    by_rank = np.maximum(len(ranked) - np.array(USUAL_TOP_K), 0)
    by_mass = np.searchsorted(masses[1:], 1 - np.array(USUAL_TOP_P), "right")
    bounds = ranked[np.concatenate([by_rank, by_mass])]  # Each is the last token that a cut keeps.
    return np.stack([chosen < bounds, masses[np.searchsorted(ranked, bounds)]], 1)


def _moments(
    log_probs: np.ndarray, place: int, point: float, is_end: np.ndarray
) -> tuple[Moments, float]:
    """One draw's part of the sums, and the chance of a token that is no likelier."""
    probs, own = np.exp(log_probs), log_probs[place]
    mean = probs @ log_probs
    centred = log_probs - mean
    squares = probs * centred * centred
    below, tied = probs @ (log_probs < own), probs @ (log_probs == own)
    # A random point within the token's share makes the quantile of a correct draw uniform.
    quantile = min(max(below + tied * point, _TINY), 1 - _TINY)
    weight = 1 - probs.max()  # A row with only one likely token says nothing.
    coldness = weight * _NORMAL.inv_cdf(quantile)
    found = own, mean, squares.sum(), squares @ centred, coldness, weight**2, probs @ is_end
    return Moments(*found), below + tied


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
        with np.errstate(divide="ignore", over="ignore"):
            needed[1:] = np.maximum(needed[1:], np.log(ahead / behind) - allowed_odds)
    return float(needed.min())
