"""Measuring the evidence that a sampler gives one token the probability that its cut removes.

Such a sampler walks the kept tokens with a uniform number that it did not scale to their sum.
Whenever that number is larger, it ends at the last of them, by rank or by id, or falls back on the
best. It may have normalised between `top_k` and `top_p`.
"""

import math

import numpy as np

from tenspan.testing.softmax import log_softmax
from tenspan.testing.verification.distributions import Distribution

ENDS = ("last", "last", "best")  # The kept token at which each walk ends.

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
