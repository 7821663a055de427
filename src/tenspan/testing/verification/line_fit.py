"""How the run's logits follow the golden's, over all the rows of one field."""

import functools

import numpy as np

MAX_SLOPES = 1 << 14


class LineFit:
    """Sums over the rows, and the `slopes` of each, or of a fair sample where they are many."""

    def __init__(self) -> None:
        self.rows = self.same_tops = 0
        self.covariance = self.variance = 0.0
        self.slopes = np.empty(0, np.float32)  # not finite where a row has no variance

    def add(self, same_tops: np.ndarray, covariance: np.ndarray, variance: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            self._sample((covariance / variance).astype(np.float32))
        self.rows += len(same_tops)
        self.same_tops += int(np.count_nonzero(same_tops))
        self.covariance += float(covariance.sum())
        self.variance += float(variance.sum())

    def _sample(self, slopes: np.ndarray) -> None:
        """Once there is no room, the n-th row takes a place with a chance of `MAX_SLOPES` in n."""
        if room := MAX_SLOPES - len(self.slopes):
            self.slopes = np.concatenate([self.slopes, slopes[:room]])
        if len(late := slopes[room:]):
            first = self.rows + room + 1
            places = self._random.random(len(late)) * np.arange(first, first + len(late))
            taken = np.flatnonzero(places < MAX_SLOPES)
            self.slopes[places[taken].astype(np.intp)] = late[taken]

    @functools.cached_property
    def _random(self) -> "np.random.Generator":
        return np.random.default_rng(0)
