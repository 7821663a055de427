"""Measuring the evidence that a sampler uses the same random numbers at every step or request.

Each draw of such a sampler is as likely as it should be, so only their sequence shows the fault.
"""

import math
from collections import Counter, defaultdict

import numpy as np

from tenspan.testing.softmax import log_sum_exp

_POINTS = np.linspace(0, 1, 201)  # The values that the repeated uniform number may have.
_WINDOW = 0.03  # Rounding moves a token's share of the unit interval by about this much.
_STRAY, _UNBOOSTED = 0.2, 0.5  # These shares of the steps may be drawn as if nothing were wrong.
_HELD = 0.7  # The chance that a step has the number of the one before, if that is held at all.
_SHARING_SIGMAS, _ONE_WAY_SIGMAS = 2.5, 3.5
# Shared noise repeats this share of draws or more. A fault that favours a token repeats fewer.
_COPIED, _SHARING_EVIDENCE = 0.25, 3.0
_LEAST_OUTPUTS = 3  # Two often agree by chance, and hardly distort a test if they do share.
_LEAST_LESSER, _AGREEING = 4, 0.9  # So many lesser tokens, and this share of them, show sharing.


class SeedEvidence:
    """Takes the steps of one output in order.

    The evidence is a log likelihood ratio, which exceeds x with a chance of at most exp(−x).
    """

    def __init__(self, steps: int) -> None:
        # For each step: where its token's share starts by rank and by id, its size, and the token.
        self.shares = np.full((steps, 4), np.nan)
        self._by_rank, self._by_id = np.zeros((2, len(_POINTS)))
        self._by_noise = 0.0
        self._boosts: dict[int, float] = {}

    @property
    def log_ratios(self) -> np.ndarray:
        """For one uniform number over sorted tokens, one over ids, and one vector of noise."""
        uniform = log_sum_exp(np.stack([self._by_rank, self._by_id])) - math.log(len(_POINTS))
        return np.append(uniform, self._by_noise)

    def add(
        self, step: int, tokens: np.ndarray, probs: np.ndarray, drawn: int, knows_ids: bool
    ) -> None:
        """`tokens` are in ascending order, and `drawn` is the drawn one's place among them."""
        if not (own := float(probs[drawn])) > 0:
            return
        is_ahead = probs > own
        is_ahead[:drawn] |= probs[:drawn] == own
        by_rank, by_id = float(probs @ is_ahead), float(probs[:drawn].sum())
        self.shares[step] = by_rank, by_id if knows_ids else np.nan, own, tokens[drawn]
        self._by_rank += _uniform_evidence(by_rank, own)
        if knows_ids:
            self._by_id += _uniform_evidence(by_id, own)
            self._add_noise_evidence(tokens, probs, drawn)

    def _add_noise_evidence(self, tokens: np.ndarray, probs: np.ndarray, drawn: int) -> None:
        """With fixed Gumbel noise, a token that won against the odds keeps that advantage."""
        earlier = np.fromiter(self._boosts, int)
        places = np.minimum(np.searchsorted(tokens, earlier), len(tokens) - 1)
        gains = (np.fromiter(self._boosts.values(), float) - 1) * (tokens[places] == earlier)
        token = int(tokens[drawn])
        ratio = self._boosts.get(token, 1) / (1 + gains @ probs[places])
        self._by_noise += math.log(_UNBOOSTED + (1 - _UNBOOSTED) * ratio)
        self._boosts[token] = max(self._boosts.get(token, 1), 1 / max(float(probs[drawn]), 1e-9))


def held_number_evidence(shares: np.ndarray) -> np.ndarray:
    """The log-likelihood ratios, by rank and by id, of a uniform number that lasts a few steps.

    An engine that decodes several steps in one launch may advance its generator only once.
    """
    found = np.zeros(2)
    for order in range(2):
        belief = np.full(len(_POINTS), 1 / len(_POINTS))
        for start, share in shares[~np.isnan(shares[:, order])][:, [order, 2]]:
            belief = _HELD * belief + (1 - _HELD) / len(_POINTS)
            belief *= np.exp(_uniform_evidence(start, share))
            found[order] += math.log(ratio := belief.sum())
            belief /= ratio
    return found


def _uniform_evidence(start: float, share: float) -> np.ndarray:
    overlap = np.minimum(start + share, _POINTS + _WINDOW) - np.maximum(start, _POINTS - _WINDOW)
    chance = np.maximum(overlap, 0) / (2 * _WINDOW)
    return np.asarray(np.log(_STRAY + (1 - _STRAY) * chance / max(share, 1e-12)))


def share_points(outputs: list[np.ndarray]) -> bool:
    """Whether one uniform number for each step explains the draws. Each output has its `shares`.

    A low number explains every best token, as a low temperature does, so only the others count.
    """
    counts = np.zeros((2, 2))
    for rows in _by_step(outputs):
        for order, count in enumerate(counts):
            if len(known := rows[~np.isnan(rows[:, order])]) >= _LEAST_OUTPUTS:
                start, size = known[:, [order]], known[:, [2]]
                fits = abs(_POINTS - start - size / 2) <= size / 2 + _WINDOW
                agrees = fits[known[:, 0] > 0, fits.sum(0).argmax()]
                # One draw agrees with itself, so the others must do so too.
                count += agrees.sum() * fits.mean(0).max(), len(agrees)
    return any(total >= _LEAST_LESSER and agreed >= _AGREEING * total for agreed, total in counts)


def share_noise(outputs: list[np.ndarray]) -> bool:
    """Whether outputs draw the same lesser tokens at the same steps, as with one vector of noise.

    That noise matters only where their rows are alike, as they are after the same token. The
    evidence is the log-likelihood ratio of copying such an output's draw now and then.
    """
    evidence = 0.0
    with_last = [np.column_stack([each, np.append(-1, each[:, 3])[:-1]]) for each in outputs]
    for rows in _by_step(with_last):
        lesser: dict[float, Counter[float]] = defaultdict(Counter)
        for start, _, size, token, last in rows[~np.isnan(rows[:, 0])].tolist():
            if earlier := lesser[last]:
                ratio = (start > 0) * earlier[token] / earlier.total() / size
                evidence += math.log1p(_COPIED * (ratio - 1))
            if start > 0:
                earlier[token] += 1
    return evidence > _SHARING_EVIDENCE


def _by_step(outputs: list[np.ndarray]) -> list[np.ndarray]:
    steps = np.concatenate([np.arange(len(each)) for each in outputs])
    rows = np.concatenate(outputs)[steps.argsort(kind="stable")]
    return np.split(rows, np.cumsum(np.bincount(steps)))


def share_numbers(outputs: list[np.ndarray]) -> bool:
    """Whether outputs draw alike at each step, as with one seed for all. It is a test of variance.

    An output has each step's coldness and its variance. The first step and the oddest are left
    out, since a fault may hit one alone.
    """
    steps = np.concatenate([np.arange(1, len(each)) for each in outputs])
    coldness, variance = np.concatenate([each[1:] for each in outputs]).T
    oddness = np.bincount(steps, coldness, 1) ** 2 / np.maximum(np.bincount(steps, variance, 1), 1)
    steps, coldness, variance = (a[steps != oddness.argmax()] for a in (steps, coldness, variance))
    totals, weights = np.bincount(steps, variance), np.sqrt(variance)
    if (freedom := int(np.count_nonzero(totals)) - 1) < 1:
        return False
    mean = weights @ coldness / variance.sum()
    centred = coldness - weights * mean
    between = np.square(np.bincount(steps, centred))[totals > 0] / totals[totals > 0]
    ratio = between.sum() / freedom * variance.sum() / max(centred @ centred, 1e-300)
    # Shared numbers make some steps cold and others hot, and a wrong temperature moves all one way.
    sums = np.bincount(steps, weights * centred)
    limit = _ONE_WAY_SIGMAS * (1 + 3 / freedom + 20 / freedom**3)  # It is near Student's t.
    is_one_way = abs(weights @ coldness) > limit * math.sqrt(sums @ sums)
    return not is_one_way and sigmas_of_mean_square(ratio, freedom) > _SHARING_SIGMAS


def sigmas_of_mean_square(ratio: float, freedom: float) -> float:
    """`ratio` is near a chi-square over its degrees of freedom, whose cube root is near normal."""
    spread = 2 / 9 / freedom
    return float((ratio ** (1 / 3) - 1 + spread) / math.sqrt(spread))
