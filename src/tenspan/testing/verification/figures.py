"""The kernel's figures for rows of logits, and what is derived from them."""

from collections.abc import Iterator

import numpy as np

from tenspan.ops.comparison.logits import tally_logits
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.tensor import Tensor

# Only `exact` judges single logits, and the kernel is quicker when it has no mismatch to count.
ANY_LOGITS = Tolerance(1e30, 0.0)

BATCH_ROWS = 4096  # bounds the scratch

FACTOR_WITHOUT_LOGITS = 2.0
_PLAIN_LOGIT, _MOST_FACTOR, _FIRST_TOKEN_FACTOR = 32.0, 8.0, 4.0


def row_figures(actual: Tensor, expected: Tensor) -> np.ndarray:
    """ROW_FIGURES, from one pass on the device where the logits live."""
    return tally_logits(actual, expected, ANY_LOGITS, None)[1]


def own_figures(logits: Tensor, first_row: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Maxima, top tokens and counts of NaNs, for rows that have nothing to be compared with.

    They come a batch at a time, each after the number of its first row.
    """
    for start in range(first_row, len(logits), BATCH_ROWS):
        rows = logits[start : start + BATCH_ROWS]
        yield start, row_figures(rows, rows)


def noise_factors(figures: np.ndarray, first_tokens: np.ndarray | slice) -> np.ndarray:
    """What each row's errors are divided by: rounding grows with the size of the logits.

    `first_tokens` picks the rows that are those of a prompt's first token, which amplifies it.
    """
    factors: np.ndarray = np.clip(np.abs(figures["expected_max"]) / _PLAIN_LOGIT, 1, _MOST_FACTOR)
    factors[first_tokens] *= _FIRST_TOKEN_FACTOR
    return factors


def unusable_rows(figures: np.ndarray) -> np.ndarray:
    """Where a row has a NaN, a +inf or only masked tokens, and so is no distribution."""
    return np.flatnonzero(np.isnan(figures["kl"]))
