"""The kernel's figures for rows of logits, and what is derived from them."""

from dataclasses import dataclass, field

import numpy as np

from tenspan.ops.logits import tally_logits
from tenspan.ops.tally import ROW_FIGURES
from tenspan.ops.tolerances import Tolerance
from tenspan.tensor import Tensor

# Only `exact` judges single logits, and the kernel is quicker when it has no mismatch to count.
ANY_LOGITS = Tolerance(1e30, 0.0)

FACTOR_WITHOUT_LOGITS = 2.0
_PLAIN_LOGIT, _MOST_FACTOR, _FIRST_TOKEN_FACTOR = 32.0, 8.0, 4.0


def row_figures(actual: Tensor, expected: Tensor) -> np.ndarray:
    """ROW_FIGURES, from one pass on the device where the logits live."""
    return tally_logits(actual, expected, ANY_LOGITS, None)[1]


def own_figures(logits: Tensor) -> np.ndarray:
    """Maxima, top tokens and counts of NaNs, for rows that have nothing to be compared with."""
    return row_figures(logits, logits)


def noise_factors(figures: np.ndarray, starts_prompt: bool) -> np.ndarray:
    """What each row's errors are divided by: rounding grows with the size of the logits.

    `starts_prompt` says that the first row is that of a prompt's first token, which amplifies it.
    """
    factors: np.ndarray = np.clip(np.abs(figures["expected_max"]) / _PLAIN_LOGIT, 1, _MOST_FACTOR)
    if starts_prompt:
        factors[:1] *= _FIRST_TOKEN_FACTOR
    return factors


def unusable_rows(figures: np.ndarray) -> np.ndarray:
    """Where a row has a NaN, a +inf or only masked tokens, and so is no distribution."""
    return np.flatnonzero(np.isnan(figures["kl"]))


@dataclass
class RowErrors:
    """The compared rows of one field of one output."""

    name: str  # of the field
    first_step: int = 0
    figures: np.ndarray = field(default_factory=lambda: np.empty(0, ROW_FIGURES))
    kl: np.ndarray = field(default_factory=lambda: np.empty(0))  # divided by the factor squared
    first_mismatch: tuple[int, float, float] | None = None  # its token, expected and actual logit


def compare_rows(
    name: str,
    actual: Tensor,
    expected: Tensor,
    first_step: int,
    starts_prompt: bool,
    tolerance: Tolerance,
) -> RowErrors:
    tally, figures = tally_logits(actual, expected, tolerance, None)
    kl = figures["kl"] / noise_factors(figures, starts_prompt) ** 2
    kl[figures["masked_one_side"] > 0] = np.inf
    mismatch = None
    if tally.first_mismatches:
        row, token = divmod(tally.first_mismatches[0], actual.shape[1])
        mismatch = token, expected[row, token].item(), actual[row, token].item()
    return RowErrors(name, first_step, figures, kl, mismatch)
