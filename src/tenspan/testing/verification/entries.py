"""Measuring a few log-probs of each step, which is all that servers give, against top rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.testing.masks import MILDEST_MASK
from tenspan.testing.runs import NO_TOKEN, Entries, TopRows
from tenspan.testing.verification.roundings import greatest_shifts

MAX_LOG_PROB = 1e-3  # Rounding may lift a log-prob of 0 this far.

_MAX_TOTAL = 1.02  # And a sum of probabilities this far.
_LEAST_LEFT, _WHOLE = 1e-3, 0.01
_UNDERFLOW = -80  # A server that takes the logarithm of a float32 probability may give no less.


class Errors(NamedTuple):
    """An engine's errors in some entries of each step, with its best entries first."""

    values: np.ndarray  # It is 0 where nothing was compared.
    columns: np.ndarray  # Where the golden's top rows keep each entry, or -1.
    is_compared: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.asarray(self.is_compared.sum(1))

    @property
    def sizes(self) -> np.ndarray:
        """The root mean square error of each step."""
        return np.asarray(np.sqrt(self.dot(self.values) / np.maximum(self.counts, 1)))

    @property
    def offsets(self) -> np.ndarray:
        return np.asarray(self.values.sum(1) / np.maximum(self.counts, 1))

    def dot(self, other: np.ndarray) -> np.ndarray:
        """Each step's inner product with other errors in the same entries.

        An error that all the entries share comes from one number, the softmax's denominator, so it
        counts once and not once for each entry.
        """
        other = np.where(self.is_compared, other, 0)
        shared = self.offsets * other.sum(1) / np.maximum(self.counts, 1)
        return np.asarray((self.values * other).sum(1) - np.maximum(self.counts - 1, 0) * shared)

    def unshifted(self, most: np.ndarray | float) -> "Errors":
        """Without as much of each step's shared error, if that is upwards."""
        shifts = np.clip(self.offsets, 0, most)[:, None]
        return self._replace(values=self.values - shifts * self.is_compared)

    def first(self, count: int) -> "Errors":
        return Errors(*(array[:, :count] for array in self))

    def along(self, errors: np.ndarray) -> "Errors":
        """The same entries of `errors`, which has the first columns of the golden's top rows."""
        is_known = self.is_compared & (self.columns >= 0) & (self.columns < errors.shape[1])
        values = np.take_along_axis(errors, np.where(is_known, self.columns, 0), 1)
        return Errors(np.where(is_known, values, 0), self.columns, is_known)


class Omission(NamedTuple):
    """A token that belongs among a step's `top_log_probs`, by this much more than one there."""

    step: int
    token: int
    gap: float


class OddEntry(NamedTuple):
    """A value among a step's `top_log_probs` that is no log-prob of its token."""

    step: int
    value: float
    # The value may instead be the sum of the step's probabilities, or an id outside the vocabulary.
    kind: Literal["log_prob", "total", "token"] = "log_prob"


def errors_of(entries: Entries, rows: TopRows) -> Errors:
    """A token that the golden did not keep lies below its ceiling, which bounds the error."""
    columns = rows.columns_of(entries.tokens)
    expected = np.take_along_axis(rows.log_probs, np.maximum(columns, 0), 1).astype(np.float64)
    expected = np.where(columns >= 0, expected, rows.ceilings[:, None])
    is_compared = (entries.tokens != NO_TOKEN) & ((columns >= 0) | (entries.log_probs > expected))
    is_compared &= np.isfinite(entries.log_probs) & (entries.log_probs > MILDEST_MASK)
    is_compared &= ~np.isnan(expected)
    with np.errstate(invalid="ignore"):
        errors = entries.log_probs - np.maximum(expected, MILDEST_MASK)
    return Errors(np.where(is_compared, errors, 0), columns, is_compared)


def first_odd_entry(
    entries: Entries, chosen: Sequence[int], rows: TopRows | None
) -> OddEntry | None:
    """`rows` are the golden's for the first steps, and show which tokens have no chance at all."""
    tokens, log_probs = entries
    is_likely = tokens == np.array(chosen)[:, None]
    if rows is not None:
        columns = rows.columns_of(tokens[: len(rows)])
        expected = np.take_along_axis(rows.log_probs, np.maximum(columns, 0), 1)
        is_likely[: len(rows)] = np.where(
            columns >= 0, expected > _UNDERFLOW, is_likely[: len(rows)]
        )
    is_odd = ~(log_probs <= MAX_LOG_PROB) | ((log_probs <= MILDEST_MASK) & is_likely)
    for step, column in np.argwhere(is_odd)[:1].tolist():
        return OddEntry(step, float(log_probs[step, column]))
    width = 0 if rows is None else rows.shape[1]
    for step, column in np.argwhere((tokens >= (width or np.inf)) & (log_probs > _UNDERFLOW))[
        :1
    ].tolist():
        return OddEntry(step, float(tokens[step, column]), "token")
    totals = np.exp(log_probs).sum(1)
    shifts = greatest_shifts(log_probs, np.empty(0) if rows is None else rows.normalizers)
    for step in np.flatnonzero(totals > _MAX_TOTAL * np.exp(shifts))[:1].tolist():
        return OddEntry(step, float(totals[step]), "total")
    if rows is not None:
        # A softmax over the best few leaves nothing for the other tokens, whatever they had.
        left = 1 - np.where(columns >= 0, np.exp(expected), 0).sum(1)
        steps = np.flatnonzero((left > _LEAST_LEFT + shifts[: len(left)]) & (columns >= 0).any(1))
        is_whole = abs(1 - totals[steps]) < _WHOLE * left[steps]
        if is_whole.sum() >= max(3, 0.8 * len(steps)):
            return OddEntry(int(steps[is_whole][0]), 1.0, "total")
    return None


def omissions(
    entries: Entries, chosen: Sequence[int], rows: TopRows, slack: Tolerance
) -> list[Omission]:
    """At each step, the best token that is left out, if it beats the last that is listed."""
    tokens, log_probs = entries
    is_listed = (tokens != NO_TOKEN) & (log_probs > MILDEST_MASK)
    # Servers add a sampled token to the best ones, wherever it ranks.
    ranked = np.where(is_listed & (tokens != np.array(chosen)[:, None]), log_probs, np.inf)
    cuts = ranked.min(1)
    left_out, columns = rows.log_probs.astype(np.float64), rows.columns_of(tokens)
    steps, places = np.nonzero(columns >= 0)
    left_out[steps, columns[steps, places]] = -np.inf
    with np.errstate(invalid="ignore"):
        gaps = left_out.max(1) - cuts
        is_wrong = gaps > slack.atol + slack.rtol * abs(cuts)
    best = rows.tokens[np.arange(len(rows)), left_out.argmax(1)]
    return [Omission(n, int(best[n]), float(gaps[n])) for n in np.flatnonzero(is_wrong).tolist()]


def chosen_log_probs(entries: Entries, chosen: Sequence[int]) -> np.ndarray:
    """The log-prob of each step's own token, or NaN where the entries lack it."""
    is_own = entries.tokens == np.array(chosen)[:, None]
    found = entries.log_probs[np.arange(len(is_own)), is_own.argmax(1)]
    return np.where(is_own.any(1), found, np.nan)
