"""Probabilities from logits on any device, on the host, a few rows at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.values import on_host

_PIECE_ELEMENTS = 1 << 18


def host_rows(logits: Handle) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of rows of bounded size, each with its place among the rows."""
    most = max(_PIECE_ELEMENTS // max(logits.shape[1], 1), 1)
    for start in range(0, len(logits), most):
        place = slice(start, start + most)
        yield place, on_host(logits[place])


def log_softmax(rows: np.ndarray) -> np.ndarray:
    """Along the last axis, in float64. A row that is no distribution gives NaNs."""
    with np.errstate(invalid="ignore"):
        shifted: np.ndarray = rows.astype(np.float64)
        shifted -= shifted.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def log_probs_of(tokens: Sequence[int], logits: Handle, temperature: float = 1.0) -> np.ndarray:
    """Each token's log-probability under its row."""
    found = np.empty(len(tokens))
    for place, rows in host_rows(logits):
        scaled = rows if temperature == 1 else rows / np.float64(temperature)
        found[place] = log_softmax(scaled)[np.arange(len(rows)), tokens[place]]
    return found
