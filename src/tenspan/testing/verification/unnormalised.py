"""Measuring the evidence that a sampler's random number is not scaled to the tokens that it walks.

A number beyond their sum ends at the last of them, by rank or by id, or falls back on the best. The
sampler may have normalised between `top_k` and `top_p`. A number that stays far below their sum
favours the first ids.
"""

import math

import numpy as np

from tenspan.testing.softmax import log_softmax
from tenspan.testing.verification.distributions import Distribution

ENDS = ("last", "last", "best")  # The kept token at which each walk ends.

_TILTS = np.array([1.8, 1.0, -1.0, -1.8])  # How steeply a faulty number's density falls.
_MOST_SHARE = 0.5  # One step must not outweigh all the others.
_STEADY = 0.5  # Where rounding can move the cut, the engine's last token is ours this often.


def no_evidence() -> np.ndarray:
    """In the shape that `fallback_evidence` gives."""
    return np.zeros((2, len(ENDS), 2))


def fallback_evidence(found: Distribution, place: int) -> np.ndarray:
    """By walk and by cut, this draw's log-likelihood ratios, then their means under the faults."""
    probs, shares = np.exp(log_softmax(found.scaled)), np.minimum(found.cut_shares, _MOST_SHARE)
    is_sure = found.scaled > found.sure_above
    is_low = found.scaled <= found.scaled.min() + 2 * found.blur
    is_late = found.ids >= found.ids[is_sure].max(initial=0)
    is_high = found.scaled >= found.scaled.max() - 2 * found.blur
    steady = 1.0 if is_sure.all() else _STEADY
    walks = (is_low, True, steady), (is_late, is_sure, steady), (is_high, is_sure, 1.0)
    evidence = no_evidence()
    # Rounding may end a walk at any of these tokens, make them likelier, and drop unsure others.
    for walk, (is_end, stays, hits) in enumerate(walks):
        chance = probs @ is_end
        if 0 < (most := chance / (probs @ (is_end | stays)) * math.exp(found.blur)) < 1:
            hit, miss = np.log1p(shares * (1 / most - 1)), np.log1p(-shares)
            faulty = (1 - shares) * chance + shares * hits
            evidence[:, walk] = hit if is_end[place] else miss, faulty * hit + (1 - faulty) * miss
    return evidence


def offset_by_id(found: Distribution, place: int) -> tuple[float, float]:
    """How far past the middle a walk by id ends, and the mean evidence of a number in [0, 0.5)."""
    best = found.best_places()
    if place not in best:
        return 0.0, 0.0
    probs = np.exp(log_softmax(found.scaled[best]))
    offsets = probs.cumsum() - probs / 2 - 0.5
    halved = np.diff(np.minimum(2 * probs.cumsum(), 1), prepend=0)
    return float(offsets[best == place][0]), float(halved @ np.log1p(-_TILTS[0] * offsets))


def tilt_surprise(offsets: list[np.ndarray]) -> float:
    """Given each output's offsets by step.

    Requests with one seed share a step's number, so the steps must also agree in Student's test.
    """
    ratios = np.log1p(-np.outer(_TILTS, np.concatenate(offsets))).sum(1)
    steps = np.concatenate([np.arange(len(own)) for own in offsets])
    sums = np.bincount(steps, np.concatenate(offsets))
    if len(sums := sums[sums != 0]) < 2 or not sums.var():
        return 0.0
    of_steps = (len(sums) - 1) / 2 * math.log1p(sums.mean() ** 2 / sums.var())
    return min(float(ratios.max()) - math.log(len(ratios)), of_steps)
