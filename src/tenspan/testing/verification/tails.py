"""How much the tokens that a step's `top_log_probs` leave out may weigh, after the temperature."""

import math
from typing import NamedTuple

import numpy as np

from tenspan.testing.softmax import log_sum_exp
from tenspan.testing.verification.roundings import greatest_shifts

_ROUNDED = 0.01  # Rounded entries may seem to leave this much more or less for the other tokens.
# The golden's tail gives the shape of the engine's. On average its weight is right to within this
# factor, and to within less where the temperature is nearer to 1 than the second number.
_OTHER_SHAPE, _COOL = 2.0, 0.7
_LONG_STEP = 1.5  # bfloat16 has a longer one from 256 on, and Pythia's logits lie near 1,000.


class Tail(NamedTuple):
    """Logarithms of the summed weight of those tokens that `top_k` keeps."""

    greatest: float  # No tail weighs more.
    high: float  # These two bound the average of many steps.
    low: float


NO_TAIL = Tail(-math.inf, -math.inf, -math.inf)


def tail_of(listed: np.ndarray, golden: np.ndarray, temperature: float, top_k: int) -> Tail:
    """`listed` has the engine's best log-probs in order, and `golden` is a whole row of logits."""
    left, ceiling, power = 1 - np.exp(listed).sum(), listed[-1], 1 / temperature
    slack = _ROUNDED + math.expm1(greatest_shifts(listed, golden.max(keepdims=True)))
    most = math.log(max(left, 0) + slack)
    least = math.log(left - slack) if left > slack else -math.inf
    # Ties may keep more than top_k tokens, and thousands more where the logits have long steps.
    is_bounded = top_k and np.diff(np.unique(listed)).min(initial=np.inf) < _LONG_STEP
    count = math.log(max(2 * top_k - len(listed), top_k) if is_bounded else len(golden))
    # A high temperature favours a flat tail, and a low one a tail of few likely tokens.
    level = min(ceiling, most - count) if temperature > 1 else ceiling
    greatest = min(most - level, count) + level * power

    ranked = np.sort(golden[golden > -np.inf])[::-1].astype(np.float64)
    if not len(others := ranked[len(listed) :] - ranked[: len(listed)][-1]):
        return Tail(greatest, greatest, -math.inf)
    scale = ceiling * (power - 1) - log_sum_exp(others)
    doubt = math.log(_OTHER_SHAPE) * min(abs(power - 1) / (1 / _COOL - 1), 1)
    high = min(greatest, most + scale + log_sum_exp(others * power) + doubt)
    if top_k:
        others, doubt = others[: max(top_k - len(listed), 0)], math.log(_OTHER_SHAPE)
    low = least + scale + log_sum_exp(others * power) - doubt if len(others) else -math.inf
    return Tail(greatest, high, min(low, high))
