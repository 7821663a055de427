"""Recognising log-probs that are the golden's after one known change, such as a temperature."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.noise import BEST_ENTRIES
from tenspan.testing.verification.signatures import (
    REPETITION_CAUSE,
    TEMPERATURE_CAUSE,
    UNNORMALISED,
    lowered,
    penalised,
)
from tenspan.testing.verification.steps import Steps

# A change must leave no more of the squared errors than this, or than twice what rounding gives.
_LEFT_OVER = 0.1
_LEAST_GAIN = 0.25  # And it must explain this much of them.
_GRID, _ROUNDS = 9, 6


class _Distortion(NamedTuple):
    cause: str  # With a place for the parameter.
    log_probs: Callable[[float], np.ndarray]  # The golden's kept entries, given the parameter.
    least: float
    greatest: float


def distortion(steps: Steps, field: str, noise: np.ndarray | None) -> str | None:
    """The cause, if one such change explains the errors. `noise` is each step's, if it is known."""
    errors = steps.errors[field].first(BEST_ENTRIES)
    is_kept = errors.is_compared & (errors.columns >= 0)
    errors = Errors(np.where(is_kept, errors.values, 0), errors.columns, is_kept)
    if np.count_nonzero(errors.counts) < 3:
        return None
    scales = np.ones(len(steps.rows)) if noise is None else noise
    rounding = 0.0 if noise is None else float(np.mean(errors.counts > 1) * 0.5 + 0.1)

    def cost(left: Errors) -> float:
        return float(np.mean(np.square(left.sizes / scales)[errors.counts > 0]))

    def after(change: _Distortion, parameter: float) -> float:
        log_probs = change.log_probs(parameter)
        with np.errstate(invalid="ignore"):
            changes = errors.along(np.nan_to_num(log_probs - steps.rows.log_probs)).values
        return cost(errors._replace(values=errors.values - changes))

    before = cost(errors)
    found = []
    if (errors.counts > 2).mean() > 0.9:
        centred = np.where(errors.is_compared, errors.values - errors.offsets[:, None], 0)
        # Taking out each step's mean also takes out much of a gross error of any other kind.
        left = cost(errors._replace(values=centred))
        found.append((max(1.5 * left, 10 * (left - rounding)), UNNORMALISED))
    for each in _distortions(steps):
        left, parameter = _minimum(functools.partial(after, each), each.least, each.greatest)
        found.append((left, each.cause.format(parameter)))
    left, cause = min(found)
    is_explained = left < min(max(_LEFT_OVER * before, 2 * rounding), (1 - _LEAST_GAIN) * before)
    return cause if is_explained else None


def _distortions(steps: Steps) -> list[_Distortion]:
    rows, in_output = steps.rows, steps.occurrences.in_output
    values = rows.log_probs.astype(np.float64)

    def repetition(is_seen: np.ndarray) -> _Distortion:
        return _Distortion(REPETITION_CAUSE, functools.partial(penalised, rows, is_seen), 1, 3)

    def subtracting(name: str, counts: np.ndarray) -> _Distortion:
        cause = f"a {name} penalty of about {{:.2g}} is left on"
        return _Distortion(cause, functools.partial(lowered, rows, counts), 0.01, 4)

    return [
        _Distortion(TEMPERATURE_CAUSE, lambda t: rows.changed(values / t, t), 0.05, 4),
        repetition(steps.occurrences.is_seen),
        repetition(in_output > 0),
        subtracting("presence", in_output > 0),
        subtracting("frequency", in_output),
    ]


def _minimum(cost: Callable[[float], float], least: float, greatest: float) -> tuple[float, float]:
    """The least cost and its parameter, from ever finer grids."""
    for _ in range(_ROUNDS):
        grid = np.geomspace(least, greatest, _GRID)
        costs = [cost(float(parameter)) for parameter in grid]
        best = int(np.argmin(costs))
        least, greatest = grid[max(best - 1, 0)], grid[min(best + 1, _GRID - 1)]
    return costs[best], float(grid[best])
