"""Probabilities from logits on any device, on the host, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.values import on_host

_PIECE_ELEMENTS = 1 << 18


class RowSource(Protocol):
    """Something that makes rows of logits when they are asked for."""

    def host_rows(self) -> Iterator[tuple[slice, np.ndarray]]: ...


def piece_rows(width: int) -> int:
    return max(_PIECE_ELEMENTS // max(width, 1), 1)


def host_rows(logits: Handle | RowSource) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of rows of bounded size, each with its place among the rows."""
    if not isinstance(logits, Handle):
        yield from logits.host_rows()
        return
    most = piece_rows(logits.shape[1])
    for start in range(0, len(logits), most):
        place = slice(start, start + most)
        yield place, on_host(logits[place])


def log_sum_exp(rows: np.ndarray) -> np.ndarray:
    """Along the last axis, in float64."""
    with np.errstate(invalid="ignore", divide="ignore"):
        best = np.nan_to_num(rows.max(axis=-1, keepdims=True).astype(np.float64))
        return np.asarray(best[..., 0] + np.log(np.exp(rows - best).sum(axis=-1)))


def log_softmax(rows: np.ndarray) -> np.ndarray:
    """Along the last axis, in float64. A row that is no distribution gives NaNs."""
    with np.errstate(invalid="ignore"):
        shifted: np.ndarray = rows.astype(np.float64)
        shifted -= shifted.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def log_probs_of(tokens: Sequence[int], logits: Handle | RowSource) -> np.ndarray:
    """Each token's log-probability under its row."""
    found = np.empty(len(tokens))
    for place, rows in host_rows(logits):
        found[place] = log_softmax(rows)[np.arange(len(rows)), tokens[place]]
    return found
