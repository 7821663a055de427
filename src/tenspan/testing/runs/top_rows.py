"""What verdicts need of some rows of logits: the best entries, the tail, and the noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.testing.runs.top_log_probs import NO_TOKEN, Entries, TopLogProbs
from tenspan.testing.softmax import host_rows, log_sum_exp, piece_rows

TWIN, CANARY = "twin.", "canary."  # These start the names of the arrays of errors.

# The rank of each array that is always there, and whether it holds integers.
ARRAYS = {
    "tokens": (2, True),
    "log_probs": (2, False),
    "normalizers": (1, False),
    "tails": (1, False),
    "tail_quantiles": (2, False),
    "widths": (1, True),
}

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples never bunch together.
_LEAST_LOG_PROB = -1e4  # It stands for -inf among the quantiles, which are interpolated.


class Detail(NamedTuple):
    """How many best entries, others, quantiles of the tail, and errors of a twin a row keeps."""

    entries: int
    probes: int  # They are spread over the vocabulary, and move from row to row.
    quantiles: int
    errors: int


# A prompt may be long, and no token is drawn from its rows.
NEW_ROWS, PROMPT_ROWS = Detail(64, 8, 24, 20), Detail(12, 2, 1, 12)


@dataclass(frozen=True)
class TopRows:
    """Each array has one row for each row of logits.

    - `tokens` and `log_probs` are the kept entries. The token that the output chose comes first,
      and the others follow from the best down.
    - `normalizers` turn log-probs back into logits, and are NaN if those are not known.
    - `tails` is the log of the probability of all other tokens, and `tail_quantiles` are their
      log-probs at evenly spaced logarithms of their ranks, from the best to the worst.
    - `widths` is the number of logits, or 0 if that is not known.
    - `twin.PRECISION` holds each twin's errors in the first entries, and NaN if it overflowed.
      `canary.NAME` holds the errors that a fault causes in them.
    """

    arrays: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | np.ndarray) -> "TopRows":
        return TopRows({name: array[rows] for name, array in self.arrays.items()})

    @property
    def tokens(self) -> np.ndarray:
        return self.arrays["tokens"]

    @property
    def log_probs(self) -> np.ndarray:
        return self.arrays["log_probs"]

    @property
    def normalizers(self) -> np.ndarray:
        return self.arrays["normalizers"]

    @property
    def tails(self) -> np.ndarray:
        return self.arrays["tails"]

    @property
    def ceilings(self) -> np.ndarray:
        """No token that was not kept has a greater log-prob."""
        return self.arrays["tail_quantiles"][:, 0]

    @property
    def floors(self) -> np.ndarray:
        """No token that was not kept has a lesser log-prob. It is -inf if one may be masked."""
        quantiles = self.arrays["tail_quantiles"].astype(np.float64)
        is_known = (quantiles[:, -1] > _LEAST_LOG_PROB / 2) & (quantiles.shape[1] > 1)
        return np.where(is_known, quantiles[:, -1], -np.inf)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the logits."""
        return len(self), int(self.arrays["widths"].max(initial=0))

    @property
    def quantile_ranks(self) -> np.ndarray:
        count = self.arrays["tail_quantiles"].shape[1]
        return _quantile_ranks(self.tokens.shape[1], self.shape[1], count)

    @property
    def best_tokens(self) -> np.ndarray:
        return np.asarray(self.tokens[np.arange(len(self)), self.log_probs.argmax(1)])

    @property
    def twins(self) -> dict[str, np.ndarray]:
        return self._named(TWIN)

    @property
    def canaries(self) -> dict[str, np.ndarray]:
        return self._named(CANARY)

    @staticmethod
    def joined(parts: Sequence["TopRows"]) -> "TopRows":
        """Rows that keep fewer entries than the others are padded."""
        counts = [len(part) for part in parts]
        entries = Entries.joined([Entries(part.tokens, part.log_probs) for part in parts], counts)
        names = [name for name in parts[0].arrays if all(name in part.arrays for part in parts)]
        others = (name for name in names if name not in Entries._fields)
        arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in others}
        return TopRows(entries._asdict() | arrays)

    def cut(self, width: int) -> "TopRows":
        """As if the logits had only this many columns."""
        is_cut = self.tokens >= width
        values = np.where(is_cut, -np.inf, self.log_probs)
        log_probs = self.changed(values) if is_cut.any() else values
        shifts = log_probs.max(1) - values.max(1)
        changes = {
            "tokens": np.where(is_cut, NO_TOKEN, self.tokens),
            "log_probs": log_probs,
            "normalizers": self.normalizers - shifts,
            "tails": self.tails + shifts,
            "tail_quantiles": self.arrays["tail_quantiles"] + shifts[:, None],
            "widths": np.minimum(self.arrays["widths"], width),
        }
        return TopRows({**self.arrays, **changes})

    def gap(self, step: int, token: int) -> float:
        """How far a token lies below the best. One that was not kept gets the tail's mean."""
        log_probs, (_, width) = self.log_probs[step], self.shape
        if token != NO_TOKEN and len(own := log_probs[self.tokens[step] == token]):
            return float(log_probs.max()) - float(own[0])
        if not 0 <= token < width:
            return math.inf
        return float(log_probs.max() - self.tails[step]) + math.log(max(width - len(log_probs), 1))

    def without_noise(self) -> "TopRows":
        return TopRows({name: self.arrays[name] for name in ARRAYS})

    def columns_of(self, tokens: np.ndarray) -> np.ndarray:
        """Where each row keeps each of its `tokens`, or -1."""
        found = np.full(tokens.shape, -1)
        for place in range(tokens.shape[1]):
            is_same = self.tokens == tokens[:, place, None]
            is_kept = is_same.any(1) & (tokens[:, place] != NO_TOKEN)
            found[is_kept, place] = is_same.argmax(1)[is_kept]
        return found

    def best(self, most: int) -> TopLogProbs:
        order = np.argsort(-self.log_probs, 1, kind="stable")[:, :most]
        tokens, log_probs = (np.take_along_axis(a, order, 1) for a in (self.tokens, self.log_probs))
        kept = (tokens != NO_TOKEN) & (log_probs != -np.inf)
        return TopLogProbs.of(kept.sum(1), tokens[kept], log_probs[kept])

    def changed(self, values: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """The log-probs if the kept entries had these `values`, and the tail this temperature."""
        quantiles, ranks = self.arrays["tail_quantiles"].astype(np.float64), self.quantile_ranks
        # The ranks are spaced evenly in their logarithm, so each stands for about that many tokens.
        sums = [log_sum_exp(quantiles / t + np.log1p(ranks)) for t in (temperature, 1)]
        tails = self.tails + sums[0] - sums[1]
        with np.errstate(invalid="ignore"):
            totals = np.logaddexp(log_sum_exp(values), tails)
            return np.asarray(values - totals[:, None])

    def host_rows(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Whole rows of logits, in which the tail's values go to arbitrary tokens."""
        count, width = self.shape
        most = piece_rows(width)
        for start in range(0, count, most):
            steps = range(start, min(start + most, count))
            yield slice(start, start + most), np.stack([self._row(step, width) for step in steps])

    def _row(self, step: int, width: int) -> np.ndarray:
        is_kept = self.tokens[step] != NO_TOKEN
        row, in_tail = np.empty(width), np.ones(width, bool)
        row[self.tokens[step, is_kept]] = self.log_probs[step, is_kept]
        in_tail[self.tokens[step, is_kept]] = False
        if count := int(in_tail.sum()):
            quantiles = self.arrays["tail_quantiles"][step]
            ranks = _quantile_ranks(width - count, width, len(quantiles))
            tail = np.interp(np.log1p(np.arange(width - count, width)), np.log1p(ranks), quantiles)
            with np.errstate(divide="ignore", invalid="ignore"):
                shift = self.tails[step] - np.log(np.exp(tail - tail[0]).sum()) - tail[0]
            row[in_tail] = np.minimum(tail + shift, tail[0])
        return np.asarray(row + self.normalizers[step])

    def _named(self, prefix: str) -> dict[str, np.ndarray]:
        named = self.arrays.items()
        return {name.removeprefix(prefix): a for name, a in named if name.startswith(prefix)}


def top_rows_of(
    logits: Handle, detail: Detail, chosen: Sequence[int] = (), wanted: Sequence[int] = ()
) -> TopRows:
    """Each row keeps its `chosen` token, the `wanted` ones, its probes, and its best."""
    count, width = logits.shape
    wanted = [token for token in wanted if 0 <= token < width]
    kept = min(detail.entries + detail.probes + len(wanted), width)
    ranks = _quantile_ranks(kept, width, detail.quantiles) - kept
    pieces = []
    for place, given in host_rows(logits):
        rows = given.astype(np.result_type(given.dtype, np.float32))
        own = np.array(chosen[place] if len(chosen) else rows.argmax(1))
        own = np.where((own >= 0) & (own < width), own, rows.argmax(1))
        numbers = np.arange(len(rows) * detail.probes) + place.start * detail.probes
        probes = (numbers * _GOLDEN_RATIO % 1 * width).astype(int).reshape(len(rows), detail.probes)
        forced = np.hstack([np.tile(np.array(wanted, int), (len(rows), 1)), probes])
        pieces.append(_top_of(rows, own, forced, kept, ranks))
    shapes = [(0, kept), (0, kept), (0,), (0,), (0, detail.quantiles)]
    parts = zip(*pieces or [tuple(np.empty(shape) for shape in shapes)], strict=True)
    dtypes = np.int32, np.float32, np.float64, np.float32, np.float32
    arrays = [np.concatenate(part).astype(dtype) for part, dtype in zip(parts, dtypes, strict=True)]
    return TopRows(dict(zip(ARRAYS, [*arrays, np.full(count, width, np.int32)], strict=True)))


def top_rows_from(entries: Entries) -> TopRows:
    """The little that an engine's `top_log_probs` say of its rows."""
    tokens, log_probs = entries
    with np.errstate(all="ignore"):
        tails = np.log(np.maximum(1 - np.exp(log_probs).sum(1), 0))
    # The worst entry may be a sampled token from far down, so the next one is the ceiling.
    ceilings = log_probs[np.arange(len(tokens)), np.maximum((tokens != NO_TOKEN).sum(1) - 2, 0)]
    ceilings = np.where(tokens[:, 0] == NO_TOKEN, 0, ceilings)
    unknown = np.full(len(tokens), np.nan)
    arrays = tokens, log_probs, unknown, tails, ceilings[:, None], np.zeros(len(tokens), int)
    return TopRows(dict(zip(ARRAYS, arrays, strict=True)))


def _top_of(
    rows: np.ndarray, own: np.ndarray, forced: np.ndarray, kept: int, ranks: np.ndarray
) -> tuple[np.ndarray, ...]:
    steps = np.arange(len(rows))
    priorities = rows.copy()
    priorities[steps[:, None], forced] = priorities[steps, own] = np.inf
    tokens = np.sort(np.argpartition(priorities, -kept)[:, -kept:])
    values = np.take_along_axis(rows, tokens, 1).astype(np.float64)
    order = np.argsort(np.where(tokens == own[:, None], -np.inf, -values), 1, kind="stable")
    tokens, values = np.take_along_axis(tokens, order, 1), np.take_along_axis(values, order, 1)

    with np.errstate(all="ignore"):  # A row that is no distribution gives NaNs.
        best = rows.max(1, keepdims=True)
        np.put_along_axis(rows, tokens, -np.inf, 1)
        tail = np.exp(rows - best).sum(1, dtype=np.float64, keepdims=True)
        normalizers = best + np.log(tail + np.exp(values - best).sum(1, keepdims=True))
        ranked = np.sort(rows)[:, ::-1][:, ranks] if len(ranks) > 1 else rows.max(1, keepdims=True)
        quantiles = np.maximum(ranked - normalizers, _LEAST_LOG_PROB)
        tails = np.log(tail) + best - normalizers
        return tokens, values - normalizers, normalizers[:, 0], tails[:, 0], quantiles


def _quantile_ranks(kept: int, width: int, count: int) -> np.ndarray:
    """Ranks in the whole row, counted from 0. They start just after the kept entries."""
    return np.asarray(np.geomspace(kept + 1, max(width, kept + 1), count).round() - 1, int)
