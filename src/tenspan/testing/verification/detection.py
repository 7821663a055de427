"""The tests that tell a run's errors from rounding, and the canaries that those tests would miss.

Their factors were chosen on the tuning models of `benchmarks/verdicts`. Check a change there.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from tenspan.testing.canaries import CANARIES
from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.noise import BEST_ENTRIES, FieldNoise, Noise

TYPICAL_LIMIT = 1.5  # Of the noise ratio of a long run. A shorter one gets more room.
BLOCK = 16  # The smallest block of a KV cache that is in common use.

_SIGMAS = 4.5
# The logarithm of a correct engine's noise ratio varies this much from step to step, if it gives
# many entries or only one, and from output to output.
_STEP_SPREAD, _LONE_SPREAD, _OUTPUT_SPREAD = 0.45, 1.0, 0.1
_SPIKE, _SPIKE_OVER_TWINS = 8.0, 2.5
_LEAST_SHARE = 0.5  # Of a canary's pattern, which a run must show to fail for it.
_PATTERN_SPREAD = 1.5  # Rounding errors follow a canary's more often than independent ones would.
_AIMED = ("temperature", "positions")  # These faults give every engine the same errors.


class Anomaly(NamedTuple):
    """Errors that a correct engine would not have."""

    test: Literal["typical", "output", "steps", "spike", "pattern"]
    value: float
    limit: float
    row: int | None = None  # For a spike its row, and for an output its first.
    subject: str = ""  # The steps, in words, or the canary whose pattern it is.


class Fit(NamedTuple):
    """How much of a canary's errors an engine has, where 1 is all, and the standard error."""

    share: float
    error: float


def anomalies(noise: FieldNoise, errors: Errors, tolerance: float) -> Iterator[Anomaly]:
    """`tolerance` multiplies the noise that is allowed."""
    levels, steps = noise.levels(errors), noise.steps

    def judged(group: np.ndarray) -> Iterator[tuple[float, float]]:
        if len(group := group[noise.is_compared[group]]):
            ratio, limit = noise.ratio(levels, group), tolerance * group_limit(noise, group)
            if ratio > limit:
                yield ratio, limit

    everything = np.arange(len(levels))
    if whole := [Anomaly("typical", *found) for found in judged(everything)]:
        yield from whole
    else:
        for part in steps.by_output:
            yield from (Anomaly("output", *found, part.start) for found in judged(everything[part]))
        for subject, is_in in _step_groups(noise):
            yield from (
                Anomaly("steps", *found, None, subject) for found in judged(everything[is_in])
            )

    ratios, limit = noise.step_ratios(errors), tolerance * spike_limit(noise.twins_spike)
    for row in np.flatnonzero(ratios > limit).tolist():
        yield Anomaly("spike", float(ratios[row]), limit, row)

    for canary in _AIMED:
        if canary in steps.rows.canaries:
            share, limit = pattern_share(noise, errors, canary, tolerance)
            if abs(share) > limit:
                yield Anomaly("pattern", share, limit, None, canary)


def group_limit(noise: FieldNoise, group: np.ndarray) -> float:
    """The greatest noise ratio that a correct engine has in these rows."""
    spreads = np.where(noise.run.counts[group] > 2, _STEP_SPREAD, _LONE_SPREAD)
    shares = np.unique(noise.steps.owners[group], return_counts=True)[1] / len(group)
    variance = (spreads @ spreads) / len(group) ** 2 + _OUTPUT_SPREAD**2 * (shares @ shares)
    return math.exp(math.hypot(math.log(TYPICAL_LIMIT), _SIGMAS * math.sqrt(variance)))


def spike_limit(twins_spike: float) -> float:
    """How many times its noise one step's error may be.

    Some models amplify rounding at rare steps, as when a near tie sends a token to another expert.
    The twins then have spikes too, each at steps where the other has none.
    """
    return max(_SPIKE, _SPIKE_OVER_TWINS * twins_spike)


def pattern_share(
    noise: FieldNoise, errors: Errors, canary: str, tolerance: float
) -> tuple[float, float]:
    """How much of this canary's pattern the errors have, and how much rounding could give them."""
    fit = _fit(noise, errors, canary)
    # Coarse rounding flattens the logits, which looks like a temperature.
    of_twins = max(abs(_fit(noise, twin, canary).share) for twin in noise.twin_errors)
    return fit.share, tolerance * max(_LEAST_SHARE, of_twins + _SIGMAS * fit.error)


def blind_to(noise: Noise, tolerance: float, margins: np.ndarray | None) -> list[str]:
    """The canaries that would pass. `margins` is what each greedy token is allowed."""
    rows, ratio = noise.new.rows, noise.ratio
    fields = [each for each in noise.fields if each.steps is noise.new]
    # A fault hides better in an engine that rounds less than the twins do.
    rounding = np.nan_to_num(rows.twins[noise.precision.name][:, -1].astype(np.float64))
    rounding *= 1 if ratio is None else min(ratio, 1)
    missed = []
    for name in CANARIES:
        if name not in rows.canaries:
            continue
        errors = rows.canaries[name].astype(np.float64) + rounding
        found = (a for each in fields for a in anomalies(each, each.simulated(errors), tolerance))
        # Positions can be wrong in many ways, and only this canary's way has a test of its own.
        is_caught = any(anomaly.subject != "positions" for anomaly in found)
        if not is_caught and margins is not None:
            expected = rows.log_probs[:, : errors.shape[1]]
            chosen = expected[np.arange(len(rows)), (expected + errors).argmax(1)]
            is_caught = bool((expected.max(1) - chosen > margins).any())
        if not is_caught:
            missed.append(name)
    return missed


def _step_groups(noise: FieldNoise) -> Iterator[tuple[str, np.ndarray]]:
    """Faults that hit only these steps would be diluted in the whole run."""
    steps, positions = noise.steps.steps, noise.steps.positions
    yield "the first steps", steps == 0
    for phase in (0, BLOCK - 1):
        place = "start" if phase == 0 else "end"
        yield (
            f"the steps that {place} a block of {BLOCK}",
            (steps > 0) & (positions % BLOCK == phase),
        )
    late = int(np.quantile(positions, 0.75))
    yield f"the steps from position {late} on", positions >= late


def _fit(noise: FieldNoise, errors: Errors, canary: str) -> Fit:
    pattern = errors.first(BEST_ENTRIES).along(noise.steps.rows.canaries[canary].astype(np.float64))
    weights = noise.scales**-2.0
    power = weights * pattern.dot(pattern.values)
    # No step may count for much, since a spike of rounding could fall on it.
    if (power > 0).any():
        weights *= np.minimum(np.quantile(power[power > 0], 0.9) / np.maximum(power, 1e-300), 1)
    power = weights * pattern.dot(pattern.values)
    if not (total := power.sum()) > 0:
        return Fit(0.0, math.inf)
    products = weights * pattern.dot(errors.values[:, : pattern.values.shape[1]])
    share = products.sum() / total
    residuals = products - share * power
    by_output = np.bincount(noise.steps.owners, residuals)
    predicted = _PATTERN_SPREAD**2 * (weights * noise.scales**2 * power).sum()
    variance = max(predicted, residuals @ residuals, by_output @ by_output)
    return Fit(float(share), math.sqrt(variance) / total)
