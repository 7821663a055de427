"""Finding single tokens whose logit is off wherever they appear, as a logit bias makes it.

Such an error is one entry among ten, and is in few steps, so the other tests dilute it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.noise import BEST_ENTRIES, TYPICAL_LIMIT, FieldNoise

# Times the noise. The rounding of a token's own weights recurs too, and reaches half of this.
_LIMIT = 6.0
_SIGMA_OF_MEDIAN = 1.48  # A normal variable's standard deviation over its median size.
_LEAST_CONTEXTS, _LEAST_ENTRIES, _MOST_NAMED = 3, 3, 3


class Bias(NamedTuple):
    token: int
    size: float  # Its median error, against the other entries of each step.
    ratio: float  # That over the noise.
    limit: float
    positions: int  # At so many it is beyond the limit.


def biases(noise: FieldNoise, tolerance: float) -> list[Bias]:
    """The greatest comes first."""
    return [bias for bias in _suspects(noise, tolerance) if bias.positions >= _LEAST_CONTEXTS]


def bias_doubts(noise: FieldNoise, tolerance: float) -> Iterator[str]:
    """One rounding error may recur in prompts of one template, and in outputs that start alike."""
    for bias in _suspects(noise, tolerance)[:1]:
        yield (
            f"token {bias.token} is typically off by {bias.size:+.2g}, as under a logit bias, but "
            "only where the requests are alike: call for it with prompts of three lengths"
        )


def _suspects(noise: FieldNoise, tolerance: float) -> list[Bias]:
    errors, tokens = _centred(noise)
    rows, limit = np.nonzero(errors.is_compared)[0], tolerance * _LIMIT
    values, tokens = errors.values[errors.is_compared], tokens[errors.is_compared]
    # A step that is off as a whole, as under other experts, says nothing of one token.
    spreads = _SIGMA_OF_MEDIAN * _medians(abs(errors.values), errors.is_compared)
    ratios = values / np.maximum(noise.scales, spreads)[rows]
    _, numbers, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    suspects = np.flatnonzero(2 * np.bincount(numbers, abs(ratios) > limit) > counts)
    found = []
    for number in suspects[counts[suspects] >= _LEAST_CONTEXTS]:
        is_own = numbers == number
        ratio = abs(float(np.median(ratios[is_own])))
        off = rows[is_own & (abs(ratios) > limit)]
        # One rounding error recurs in a loop of one output.
        if ratio > limit and len(np.unique(noise.steps.prompts[off])) >= _LEAST_CONTEXTS:
            size, positions = np.median(values[is_own]), np.unique(noise.steps.positions[off])
            found.append(Bias(int(tokens[is_own][0]), float(size), ratio, limit, len(positions)))
    return sorted(found, key=lambda bias: -bias.ratio)


def bias_cause(noise: FieldNoise, tolerance: float) -> str | None:
    """The cause, if a few tokens are off and all the others are right."""
    if not 0 < len(found := biases(noise, tolerance)) <= _MOST_NAMED:
        return None
    errors, tokens = _centred(noise)
    is_other = errors.is_compared & ~np.isin(tokens, [bias.token for bias in found])
    others = Errors(np.where(is_other, errors.values, 0), errors.columns, is_other)
    if noise.ratio(noise.levels(others), others.counts > 0) > tolerance * TYPICAL_LIMIT:
        return None
    sizes = " and ".join(f"{bias.size:+.2g} on token {bias.token}" for bias in found)
    return f"a logit bias of about {sizes} is left on, or the output layer is wrong there"


def _centred(noise: FieldNoise) -> tuple[Errors, np.ndarray]:
    """The run's errors less each step's median, which is that of the softmax, and their tokens."""
    errors = noise.run.first(BEST_ENTRIES)
    is_compared = errors.is_compared & (errors.counts >= _LEAST_ENTRIES)[:, None]
    medians = _medians(errors.values, is_compared)
    centred = np.where(is_compared, errors.values - medians[:, None], 0)
    tokens = noise.steps.entries[noise.field].tokens[:, :BEST_ENTRIES]
    return Errors(centred, errors.columns, is_compared), tokens


def _medians(values: np.ndarray, is_compared: np.ndarray) -> np.ndarray:
    is_left_out = ~is_compared & is_compared.any(1, keepdims=True)
    return np.asarray(np.nanmedian(np.where(is_left_out, np.nan, values), 1))
