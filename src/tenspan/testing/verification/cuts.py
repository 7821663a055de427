"""Where `top_k` and `top_p` cut a row of logits, and how much error lets a token past them."""

import math

import numpy as np

_MOST_TIES = 4


class Cut:
    """All logits here are those after the temperature.

    If the row has only its best tokens, `tail` is the log of the greatest weight of the others.
    """

    def __init__(self, scaled: np.ndarray, top_k: int, top_p: float, tail: float = -math.inf):
        self._sorted = np.sort(scaled[scaled > -np.inf])[::-1]
        self._top_k, self._top_p = top_k or len(self._sorted) + 1, top_p
        # A token that ties with the last of the best `top_k` may stay.
        ranked = self._sorted[self._sorted >= self._sorted[: self._top_k][-1]]
        weights = np.exp(ranked - ranked[0])
        if tail > -math.inf and len(ranked) == len(self._sorted):
            weights = np.append(weights, math.exp(tail - ranked[0]))
            # No `top_k` is known to remove the others, unless the row shows all that it keeps.
            ranked = np.append(ranked, ranked[-1] if self._top_k <= len(ranked) else -np.inf)
        self._ranked, self._weights, self._odds = ranked, weights, _odds(weights, top_p)

    @property
    def least(self) -> float:
        """The least logit that is kept."""
        return float(self._ranked[self._odds < 0][-1])

    @property
    def shares(self) -> tuple[float, float]:
        """Of a whole row, what both cuts remove, and what the last removes of what reaches it."""
        kept = self._weights[self._ranked >= self.least].sum()
        whole = np.exp(self._sorted - self._sorted[0]).sum()
        before = self._weights.sum() if self._top_p < 1 else whole
        return max(1 - kept / whole, 0.0), max(1 - kept / before, 0.0)

    def gaps(self, logits: np.ndarray) -> np.ndarray:
        """The least error in the differences of the logits that lets each of these in.

        To take some rank, a token must rise to that rank's logit, and the odds of the tokens ahead
        of it must fall to those of `top_p`. One error can do both.
        """
        with np.errstate(invalid="ignore"):
            # A token above a rank's pivot is held back by the odds, and one below by its logit.
            pivots = np.nan_to_num(self._ranked - self._odds, nan=np.inf, posinf=np.inf)
            ranks = np.searchsorted(-pivots, -logits, "right")
            rises = np.where(logits > -np.inf, self._ranked[ranks - 1] - logits, np.inf)
        return np.asarray(np.minimum(rises, np.append(self._odds, np.inf)[ranks]))

    def gaps_with_ties(self, logits: np.ndarray) -> np.ndarray:
        """Tokens that rounding ties with the last of `top_k` stay, and leave `top_p` more room."""
        least, last = self.gaps(logits), self._top_k - 1
        most = min(self._top_k + _MOST_TIES * (self._top_p < 1), len(self._sorted))
        for count in range(self._top_k + 1, most + 1):
            wider = Cut(self._sorted[:count], count, self._top_p).gaps(logits)
            to_tie = self._sorted[last] - np.minimum(self._sorted[count - 1], logits)
            least = np.minimum(least, np.maximum(to_tie, wider))
        return least

    def margins(self, logits: np.ndarray) -> np.ndarray:
        """The least such error that shuts out each of these, which must be kept."""
        first_out = self._sorted[self._sorted < self.least].max(initial=-np.inf)
        odds = self._odds[np.searchsorted(-self._ranked, -logits)]
        return np.asarray(np.minimum(logits - first_out, -odds))

    def sure_above(self, error: float) -> float:
        """Every logit above this is kept, whatever the others weigh, and despite such an error."""
        weights = self._weights[: len(self._sorted)]
        count = min(int((_odds(weights, self._top_p) < -error).sum()), self._top_k)
        return float(self._sorted[count]) + error if count < len(self._sorted) else -math.inf

    def chance_outside(self, logits: np.ndarray) -> float:
        """The greatest chance of a draw that is none of these, which must surely be kept."""
        inside, total = np.exp(logits - self._ranked[0]).sum(), self._weights.sum()
        # The token that crosses `top_p` is kept too, and it is no likelier than these.
        crossing = math.exp(logits.min() - self._ranked[0])
        return float(1 - inside / max(inside, min(total, self._top_p * total + crossing)))


def _odds(weights: np.ndarray, top_p: float) -> np.ndarray:
    """For each rank, how far the log odds of the tokens ahead lie above those of `top_p`."""
    odds = np.full(len(weights), -np.inf)
    if top_p < 1:
        ahead, behind = np.cumsum(weights)[:-1], np.cumsum(weights[::-1])[::-1][1:]
        allowed = math.log(top_p / (1 - top_p)) if top_p else -math.inf
        with np.errstate(divide="ignore", over="ignore"):
            odds[1:] = np.log(ahead / behind) - allowed
    return odds
