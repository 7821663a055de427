"""Recognising how an engine rounded its log-probs, from the values themselves.

Some engines take the softmax in their own dtype, and some print only a few decimals. Others, such
as mlx-lm, subtract a denominator that they rounded at the size of the logits, which shifts a row.
"""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tenspan.testing.masks import MILDEST_MASK
from tenspan.testing.precisions import PRECISIONS, Precision

FLOAT32_STEP = 2.0**-23

_DECIMALS = range(2, 6)
_ON_GRID = 0.9  # Of the steps, as the engine's denominator may have another exponent than ours.
_FEW_VALUES = 3
# Four, three and two decimals still show these grids, and move a value by no more than this.
_PRINTED_GRIDS = (2.0**-11, 5.5e-5), (2.0**-7, 5.1e-4), (2.0**-4, 5.1e-3)
_MOST_DECIMALS, _SAMPLE = 7, 256
_USUAL_LOGIT = 16.0  # A golden need not know the size of its logits.

Rounding = Callable[[np.ndarray], np.ndarray]  # Of some entries of each step.


def rounding_of(
    log_probs: np.ndarray, normalizers: np.ndarray, precision: Precision
) -> Rounding | None:
    """`log_probs` has some entries of each step, and `normalizers` are the golden's."""
    dtype = getattr(ml_dtypes, precision.dtype, precision.dtype)
    values = _values(log_probs)
    if len(values) <= _FEW_VALUES:
        return None
    spacings = _spacings(np.nan_to_num(normalizers), precision)

    def rounded(x: np.ndarray, decimals: int | None = None) -> np.ndarray:
        return x.astype(dtype).astype(np.float64) if decimals is None else x.round(decimals)

    def shifted(x: np.ndarray) -> np.ndarray:
        best = x.max(1)
        return rounded(x + ((best / spacings).round() * spacings - best)[:, None])

    def keeps(rounding: Rounding, values: np.ndarray = values) -> bool:
        return bool(np.allclose(rounding(values), values, FLOAT32_STEP, 0))

    # A logit or its distance from the denominator is at least half as large as the denominator.
    grids = _grids(computed := _before_printing(log_probs))
    is_on_grid = (grids < spacings / 2).sum() <= (1 - _ON_GRID) * np.isfinite(grids).sum()
    if is_on_grid and keeps(rounded, _values(computed)):
        return shifted
    return next(
        filter(keeps, (functools.partial(rounded, decimals=n) for n in (*_DECIMALS, None))), None
    )


def rounded_errors(
    expected: np.ndarray, errors: np.ndarray | float, rounding: Rounding
) -> np.ndarray:
    expected = np.maximum(expected, MILDEST_MASK)
    return np.asarray(rounding(expected + errors) - expected)


def greatest_shifts(log_probs: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """How far a rounded denominator may have moved each step, beside logits as large as these."""
    grids, sizes = _grids(_before_printing(log_probs)), abs(logits[np.isfinite(logits)])
    most = _spacings(sizes.max(initial=_USUAL_LOGIT), PRECISIONS["bf16"])
    if not len(sizes) and len(np.unique(log_probs[np.isfinite(log_probs)])) > _FEW_VALUES:
        most = np.maximum(most, grids.min())  # So many values lie on one grid by no accident.
    return np.asarray(np.minimum(grids, most))


def _values(log_probs: np.ndarray) -> np.ndarray:
    return np.asarray(log_probs[np.isfinite(log_probs) & (log_probs > MILDEST_MASK)])


def _before_printing(log_probs: np.ndarray) -> np.ndarray:
    """Multiples of a power of two, if the log-probs are those printed with a few decimals."""
    sample = _values(log_probs)[:_SAMPLE].astype(np.float64)
    is_printed = (abs(sample.round(_MOST_DECIMALS) - sample) <= -FLOAT32_STEP * sample).all()
    for grid, error in _PRINTED_GRIDS if is_printed else ():
        nearest = (sample / grid).round() * grid
        if (abs(nearest - sample) <= error).all() and len(np.unique(nearest)) > _FEW_VALUES + 1:
            every = (log_probs.astype(np.float64) / grid).round() * grid
            return np.where(np.isclose(every, log_probs, 0, error), every, log_probs)
    return log_probs


def _spacings(values: np.ndarray, precision: Precision) -> np.ndarray:
    """Between the numbers of that precision that lie around each value."""
    return np.asarray(np.ldexp(precision.eps, np.frexp(values)[1] - 1))


def _grids(log_probs: np.ndarray) -> np.ndarray:
    """The greatest power of two that divides all of a step's entries. It is infinite for zeros."""
    is_value = np.isfinite(log_probs) & (log_probs > MILDEST_MASK) & (log_probs != 0)
    fractions, exponents = np.frexp(np.where(is_value, log_probs, 1).astype(np.float64))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    grids = np.ldexp((digits & -digits).astype(np.float64), exponents - 53)
    return np.asarray(grids.min(-1, where=is_value, initial=np.inf))
