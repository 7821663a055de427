"""The field `top_log_probs`: for each new token, a few candidates with their log-probs."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.io.opened import quoted
from tenspan.testing.runs.rows import Rows

NO_TOKEN = -1


class Entries(NamedTuple):
    """A row for each step, with the best first. `NO_TOKEN` and -inf pad the shorter rows."""

    tokens: np.ndarray
    log_probs: np.ndarray

    @staticmethod
    def joined(parts: Sequence["Entries | None"], counts: Sequence[int]) -> "Entries":
        """None stands for that many steps without entries."""
        shape = sum(counts), max(part.tokens.shape[1] for part in parts if part is not None)
        found = Entries(np.full(shape, NO_TOKEN), np.full(shape, -np.inf))
        for part, stop, count in zip(parts, itertools.accumulate(counts), counts, strict=True):
            for target, source in zip(found, part or (), strict=False):
                target[stop - count : stop, : source.shape[1]] = source
        return found


class TopLogProbs:
    """The steps' entries, joined end to end. Like `Rows`, it never changes."""

    __slots__ = ("_counts", "_pairs")

    def __init__(self, counts: Rows, pairs: Rows) -> None:
        self._counts, self._pairs = counts, pairs

    @classmethod
    def of(cls, counts: Any, tokens: Any, log_probs: Any) -> "TopLogProbs":
        pairs = np.stack([np.asarray(tokens, np.float64), np.asarray(log_probs, np.float64)], 1)
        return cls(Rows(operand(np.array(counts, np.int64))), Rows(operand(pairs)))

    def __len__(self) -> int:
        return len(self._counts)

    def extended(self, more: "TopLogProbs") -> "TopLogProbs":
        counts = self._counts.extended(more._counts.tensor)
        return TopLogProbs(counts, self._pairs.extended(more._pairs.tensor))

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The number of entries of each step, and then all their tokens and log-probs."""
        pairs = on_host(self._pairs.tensor)
        return on_host(self._counts.tensor), pairs[:, 0].astype(np.int64), pairs[:, 1]

    def mappings(self) -> list[dict[int, float]]:
        counts, tokens, log_probs = self.arrays()
        pairs = zip(tokens.tolist(), log_probs.tolist(), strict=True)
        return [dict(itertools.islice(pairs, count)) for count in counts.tolist()]

    def best(self, most: int) -> Entries:
        """Up to `most` entries of each step. A NaN counts as the best, so that none is lost."""
        counts, tokens, log_probs = self.arrays()
        steps = np.repeat(np.arange(len(counts)), counts)
        order = np.lexsort((-np.where(np.isnan(log_probs), np.inf, log_probs), steps))
        ranks = np.arange(len(steps)) - np.repeat(np.cumsum(counts) - counts, counts)
        shape = len(counts), max(min(most, counts.max(initial=0)), 1)
        found = Entries(np.full(shape, NO_TOKEN), np.full(shape, -np.inf))
        kept = ranks < most
        found.tokens[steps[kept], ranks[kept]] = tokens[order[kept]]
        found.log_probs[steps[kept], ranks[kept]] = log_probs[order[kept]]
        return found


def as_top_log_probs(given: object) -> tuple[TopLogProbs, int | None]:
    """A response's mappings, and the first step that has a null, which is kept as a NaN."""
    steps = [given] if isinstance(given, Mapping) else given
    if not isinstance(steps, Iterable) or isinstance(steps, str | bytes):
        raise TypeError(_wrong_form(given))
    counts, tokens, log_probs, first_null = [], [], [], None
    for step, mapping in enumerate(steps):
        if mapping is not None and not isinstance(mapping, Mapping):
            raise TypeError(_wrong_form(mapping))
        entries = {0: None} if mapping is None else mapping
        counts.append(len(entries))
        for token, value in entries.items():
            if value is None and first_null is None:
                first_null = step
            tokens.append(_as_token(token))
            log_probs.append(math.nan if value is None else _as_log_prob(value))
    return TopLogProbs.of(counts, tokens, log_probs), first_null


def _wrong_form(given: object) -> str:
    return (
        "top_log_probs needs a mapping from token ids to log-probs for each new token, "
        f"such as [{{13: -0.1, 42: -2.5}}], not {quoted(given)}"
    )


def _as_token(token: Any) -> int:
    if getattr(token, "ndim", None) == 0:  # Iterating over a tensor gives these.
        token = token.item()
    # The text "12" may be a token's own text, so it cannot be taken for an id.
    if not isinstance(token, numbers.Integral) or isinstance(token, bool):
        raise TypeError(
            f"the keys of top_log_probs must be integer token ids, not {quoted(token)}: ask the "
            "server for ids, and convert the keys of a JSON object with int()"
        )
    if not 0 <= int(token) < 2**31:
        raise ValueError(f"top_log_probs has the key {quoted(token)}, which is no token id")
    return int(token)


def _as_log_prob(value: Any) -> float:
    if isinstance(value, str | bytes | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"the values of top_log_probs must be numbers, not {quoted(value)}")
    return float(value)
