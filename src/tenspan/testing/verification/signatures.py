"""Faults that give every engine the same errors, which can be found far below the noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tenspan.testing.canaries import ATTENTION_SCALE, PENALTY, TEMPERATURE, TOP_K
from tenspan.testing.runs import TopRows
from tenspan.testing.softmax import log_sum_exp

TEMPERATURE_CAUSE = "a temperature of {:.3g} is applied to values that should be without one"
REPETITION_CAUSE = "a repetition penalty of about {:.3g} is left on"
UNNORMALISED = "the values are not normalised: they are logits, or a softmax of the best few alone"
IN_MODEL = "every step is off, most like"

_POSITIONS_CAUSE = "positions are off by one in decode steps only, while the prompt's pass is right"


class Signature(NamedTuple):
    """`errors` takes the golden's rows, and which of their tokens have occurred before."""

    errors: Callable[[TopRows, np.ndarray], np.ndarray | None]
    cause: Callable[[float], str]  # Given how much of the signature a run has.
    is_in_model: bool = False  # Other faults in the model have part of such a signature too.


def penalised(rows: TopRows, is_seen: np.ndarray, penalty: float) -> np.ndarray:
    """The log-probs under a repetition penalty, which scales the logits of earlier tokens."""
    values = rows.log_probs.astype(np.float64)
    logits = np.nan_to_num(values + np.nan_to_num(rows.normalizers)[:, None], neginf=0)
    factors = np.where(is_seen, np.where(logits > 0, 1 / penalty, penalty), 1)
    return rows.changed(values + logits * (factors - 1))


def _repetition(rows: TopRows, is_seen: np.ndarray) -> np.ndarray | None:
    # A penalty that moves a logit far would have been seen without a signature.
    errors = np.clip(_change(rows, penalised(rows, is_seen, PENALTY)), -1, 1)
    return errors if is_seen.any() else None


def _truncation(rows: TopRows, is_seen: np.ndarray) -> np.ndarray | None:
    if rows.tokens.shape[1] < TOP_K:
        return None
    best = np.sort(rows.log_probs.astype(np.float64))[:, -TOP_K:]
    return _change(rows, rows.log_probs - log_sum_exp(best)[:, None])


def _change(rows: TopRows, log_probs: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(log_probs - rows.log_probs))


def _stored(name: str) -> Callable[[TopRows, np.ndarray], np.ndarray | None]:
    return lambda rows, _: rows.canaries.get(name)


def _in_model(name: str, setting: Callable[[float], str]) -> Signature:
    cause = IN_MODEL + " {}: check that, and each layer's arithmetic"
    return Signature(_stored(name), lambda share: cause.format(setting(share)), True)


# Each has the name of its canary.
SIGNATURES = {
    "temperature": Signature(
        _stored("temperature"),
        lambda share: TEMPERATURE_CAUSE.format(1 / (1 - share * (1 - 1 / TEMPERATURE))),
    ),
    "positions": Signature(_stored("positions"), lambda share: _POSITIONS_CAUSE, True),
    "repetition": Signature(
        _repetition, lambda share: REPETITION_CAUSE.format(1 + share * (PENALTY - 1))
    ),
    "truncation": Signature(_truncation, lambda share: UNNORMALISED),
    "attention": _in_model(
        "attention", lambda share: f"{ATTENTION_SCALE**share:.2f} times the attention scale"
    ),
    "epsilon": _in_model(
        "epsilon", lambda share: f"a norm epsilon that is too {'high' if share > 0 else 'low'}"
    ),
    "rope": _in_model(
        "rope", lambda share: f"a rope base that is too {'low' if share > 0 else 'high'}"
    ),
}
