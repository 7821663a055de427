"""Faults that give every engine the same errors, which can be found far below the noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tenspan.testing.canaries import ATTENTION_SCALE, PENALTY, PRESENCE, TEMPERATURE, TOP_K, TOP_P
from tenspan.testing.runs import TopRows
from tenspan.testing.softmax import log_sum_exp

TEMPERATURE_CAUSE = "a temperature of {:.3g} is applied to values that should be without one"
REPETITION_CAUSE = "a repetition penalty of about {:.3g} is left on"
UNNORMALISED = "the values are not normalised: they are logits, or a softmax of the best few alone"
IN_MODEL = "every step is off, most like"

_PRESENCE_CAUSE = "a presence or frequency penalty of about {:.2g} is left on"
_POSITIONS_CAUSE = "positions are off by one in decode steps only, while the prompt's pass is right"


class Occurrences(NamedTuple):
    """Of each token that the golden's rows keep, before that row."""

    in_prompt: np.ndarray  # Whether it is there.
    in_output: np.ndarray  # How often.

    @property
    def is_seen(self) -> np.ndarray:
        return np.asarray(self.in_prompt + self.in_output > 0)


class Signature(NamedTuple):
    """The errors that a fault gives the golden's rows, and its cause in words."""

    errors: Callable[[TopRows, Occurrences], np.ndarray | None]
    cause: Callable[[float], str]  # Given how much of the signature a run has.
    is_in_model: bool = False  # Other faults in the model have part of such a signature too.


def penalised(rows: TopRows, is_seen: np.ndarray, penalty: float) -> np.ndarray:
    """The log-probs under a repetition penalty, which scales the logits of earlier tokens."""
    values = rows.log_probs.astype(np.float64)
    logits = np.nan_to_num(values + np.nan_to_num(rows.normalizers)[:, None], neginf=0)
    factors = np.where(is_seen, np.where(logits > 0, 1 / penalty, penalty), 1)
    return rows.changed(values + logits * (factors - 1))


def lowered(rows: TopRows, counts: np.ndarray, penalty: float) -> np.ndarray:
    """The log-probs under a penalty that is taken from each logit so many times."""
    return rows.changed(rows.log_probs.astype(np.float64) - penalty * counts)


def _repetition(rows: TopRows, earlier: Occurrences) -> np.ndarray | None:
    # A penalty that moves a logit far would have been seen without a signature.
    errors = np.clip(_change(rows, penalised(rows, earlier.is_seen, PENALTY)), -1, 1)
    return errors if earlier.is_seen.any() else None


def _presence(rows: TopRows, earlier: Occurrences) -> np.ndarray | None:
    """A frequency penalty has at least as much of this signature."""
    is_repeat = earlier.in_output > 0
    return _change(rows, lowered(rows, is_repeat, PRESENCE)) if is_repeat.any() else None


def _truncation(rows: TopRows, _: Occurrences) -> np.ndarray | None:
    if rows.tokens.shape[1] < TOP_K:
        return None
    best = np.sort(rows.log_probs.astype(np.float64))[:, -TOP_K:]
    return _change(rows, rows.log_probs - log_sum_exp(best)[:, None])


def _nucleus(rows: TopRows, _: Occurrences) -> np.ndarray | None:
    if rows.tokens.shape[1] < TOP_K:
        return None
    masses = np.cumsum(np.exp(-np.sort(-rows.log_probs.astype(np.float64))), 1)
    # The token that crosses top_p stays. One beyond the kept entries adds almost nothing.
    kept = np.where(masses >= TOP_P, masses, np.inf).min(1, keepdims=True)
    return _change(rows, rows.log_probs - np.log(np.where(kept < np.inf, kept, TOP_P)))


def _change(rows: TopRows, log_probs: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(log_probs - rows.log_probs))


def _stored(name: str) -> Callable[[TopRows, Occurrences], np.ndarray | None]:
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
    "presence": Signature(_presence, lambda share: _PRESENCE_CAUSE.format(share * PRESENCE)),
    "truncation": Signature(_truncation, lambda share: UNNORMALISED),
    "nucleus": Signature(_nucleus, lambda share: UNNORMALISED),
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
