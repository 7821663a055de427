"""Faults that give every engine the same errors, which can be found far below the noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tenspan.testing.canaries import TEMPERATURE
from tenspan.testing.runs import TopRows
from tenspan.testing.softmax import log_sum_exp

TEMPERATURE_CAUSE = "a temperature of {:.3g} is applied to values that should be without one"
REPETITION_CAUSE = "a repetition penalty of about {:.3g} is left on"
UNNORMALISED = "the values are not normalised: they are logits, or a softmax of the best few alone"

_POSITIONS_CAUSE = "positions are off by one in decode steps only, while the prompt's pass is right"
_PENALTY = 1.05
_TOP_K = 40  # Of the filters that servers apply by default, this cuts least.


class Signature(NamedTuple):
    """`errors` takes the golden's rows, and which of their tokens have occurred before."""

    fault: str
    errors: Callable[[TopRows, np.ndarray], np.ndarray | None]
    cause: Callable[[float], str]  # Given how much of the signature a run has.


def penalised(rows: TopRows, is_seen: np.ndarray, penalty: float) -> np.ndarray:
    """The log-probs under a repetition penalty, which scales the logits of earlier tokens."""
    values = rows.log_probs.astype(np.float64)
    logits = np.nan_to_num(values + np.nan_to_num(rows.normalizers)[:, None], neginf=0)
    factors = np.where(is_seen, np.where(logits > 0, 1 / penalty, penalty), 1)
    return rows.changed(values + logits * (factors - 1))


def _repetition(rows: TopRows, is_seen: np.ndarray) -> np.ndarray | None:
    # A penalty that moves a logit far would have been seen without a signature.
    errors = np.clip(_change(rows, penalised(rows, is_seen, _PENALTY)), -1, 1)
    return errors if is_seen.any() else None


def _truncation(rows: TopRows, is_seen: np.ndarray) -> np.ndarray | None:
    if rows.tokens.shape[1] < _TOP_K:
        return None
    best = np.sort(rows.log_probs.astype(np.float64))[:, -_TOP_K:]
    return _change(rows, rows.log_probs - log_sum_exp(best)[:, None])


def _change(rows: TopRows, log_probs: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(log_probs - rows.log_probs))


SIGNATURES = {
    "temperature": Signature(
        f"a temperature of {TEMPERATURE}",
        lambda rows, _: rows.canaries.get("temperature"),
        lambda share: TEMPERATURE_CAUSE.format(1 / (1 - share * (1 - 1 / TEMPERATURE))),
    ),
    "positions": Signature(
        "positions off by one",
        lambda rows, _: rows.canaries.get("positions"),
        lambda share: _POSITIONS_CAUSE,
    ),
    "repetition": Signature(
        f"a repetition penalty of {_PENALTY}",
        _repetition,
        lambda share: REPETITION_CAUSE.format(1 + share * (_PENALTY - 1)),
    ),
    "truncation": Signature(
        f"a softmax of the best {_TOP_K} tokens alone", _truncation, lambda share: UNNORMALISED
    ),
}
