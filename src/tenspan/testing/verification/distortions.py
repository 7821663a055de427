"""Recognising log-probs that are the golden's after one known change, such as a temperature."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.noise import BEST_ENTRIES, Steps
from tenspan.testing.verification.scope import Alignment

_EXPLAINED = 0.75  # Of the squared errors that rounding does not explain.
_LEAST_GAIN = 0.1  # Of all the squared errors.
_GRID, _ROUNDS = 17, 4

_TEMPERATURE = "a temperature of {:.3g} is applied to values that should be without one"
_UNNORMALISED = "the values are not normalised: they are logits, or a softmax of the best few alone"


class _Distortion(NamedTuple):
    cause: str  # With a place for the parameter.
    log_probs: Callable[[float], np.ndarray]  # The golden's kept entries, given the parameter.
    least: float
    greatest: float


def temperature_cause(temperature: float) -> str:
    return _TEMPERATURE.format(temperature)


def distortion(
    steps: Steps, field: str, alignments: Sequence[Alignment], noise: np.ndarray | None
) -> str | None:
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
        # Taking out each step's mean also takes out some of any other error.
        found.append((1.5 * cost(errors._replace(values=centred)), _UNNORMALISED))
    for each in _distortions(steps, alignments):
        left, parameter = _minimum(functools.partial(after, each), each.least, each.greatest)
        found.append((left, each.cause.format(parameter)))
    left, cause = min(found)
    is_explained = before - left > max(_EXPLAINED * (before - rounding), _LEAST_GAIN * before)
    return cause if is_explained else None


def _distortions(steps: Steps, alignments: Sequence[Alignment]) -> list[_Distortion]:
    rows = steps.rows
    values = rows.log_probs.astype(np.float64)
    logits = values + np.nan_to_num(rows.normalizers)[:, None]
    in_prompt, in_output = np.zeros((2, *values.shape))
    for row, (owner, step) in enumerate(zip(steps.owners, steps.steps, strict=True)):
        aligned = alignments[owner]
        in_prompt[row] = np.isin(rows.tokens[row], aligned.prompt)
        in_output[row] = (rows.tokens[row, :, None] == np.array(aligned.tokens[:step])).sum(1)

    def repetition(is_seen: np.ndarray) -> Callable[[float], np.ndarray]:
        def penalised(penalty: float) -> np.ndarray:
            factors = np.where(is_seen, np.where(logits > 0, 1 / penalty, penalty), 1)
            with np.errstate(invalid="ignore"):
                return rows.changed(values + np.nan_to_num(logits * (factors - 1)))

        return penalised

    def subtracting(counts: np.ndarray) -> Callable[[float], np.ndarray]:
        return lambda penalty: rows.changed(values - penalty * counts)

    repeats = "a repetition penalty of about {:.3g} is left on"
    return [
        _Distortion(_TEMPERATURE, lambda t: rows.changed(values / t, t), 0.05, 4),
        _Distortion(repeats, repetition(in_prompt + in_output > 0), 1, 3),
        _Distortion(repeats, repetition(in_output > 0), 1, 3),
        _Distortion(
            "a presence penalty of about {:.2g} is left on", subtracting(in_output > 0), 0.01, 4
        ),
        _Distortion(
            "a frequency penalty of about {:.2g} is left on", subtracting(in_output), 0.01, 4
        ),
    ]


def _minimum(cost: Callable[[float], float], least: float, greatest: float) -> tuple[float, float]:
    """The least cost and its parameter, from ever finer grids."""
    for _ in range(_ROUNDS):
        grid = np.geomspace(least, greatest, _GRID)
        costs = [cost(float(parameter)) for parameter in grid]
        best = int(np.argmin(costs))
        least, greatest = grid[max(best - 1, 0)], grid[min(best + 1, _GRID - 1)]
    return costs[best], float(grid[best])
