"""Measuring the evidence that a sampler gives one token the probability that its cut removes.

Such a sampler walks the kept tokens, by rank or by id, with a uniform number that it did not scale
to their sum. It ends at the last of them whenever that number is larger.
"""

import math

import numpy as np

from tenspan.testing.softmax import log_softmax
from tenspan.testing.verification.distributions import Distribution

WALKS = 2  # By rank and by id.

_MOST_SHARE = 0.5  # One step must not outweigh all the others.
_STEADY = 0.5  # Where rounding can move the cut, the engine's last token is ours this often.


def fallback_evidence(found: Distribution, place: int) -> np.ndarray:
    """For each walk, this draw's log-likelihood ratio, and its mean under that fault."""
    probs, share = np.exp(log_softmax(found.scaled)), min(found.cut_share, _MOST_SHARE)
    is_low = found.scaled <= found.scaled.min() + 2 * found.blur
    is_sure = found.scaled > found.sure_above
    is_late = found.ids >= found.ids[is_sure].max(initial=0)
    hits = 1.0 if is_sure.all() else _STEADY
    evidence = np.zeros((WALKS, 2))
    # Rounding may put any of these tokens last, make them likelier, and drop the unsure others.
    for row, is_last, stays in zip(evidence, (is_low, is_late), (True, is_sure), strict=True):
        chance = probs @ is_last
        if 0 < (most := chance / (probs @ (is_last | stays)) * math.exp(found.blur)) < 1:
            hit, miss = math.log1p(share * (1 / most - 1)), math.log1p(-share)
            faulty = (1 - share) * chance + share * hits
            row[:] = hit if is_last[place] else miss, faulty * hit + (1 - faulty) * miss
    return evidence
