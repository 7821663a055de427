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
# So many decimals still show this grid, and move a value by this much at most. The last entry
# stands for six significant digits too.
_PRINTED_GRIDS = {2: (2.0**-4, 5.1e-3), 3: (2.0**-7, 5.1e-4), 8: (2.0**-11, 5.5e-5)}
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

    def keeps(rounding: Rounding) -> bool:
        return bool(np.allclose(rounding(values), values, FLOAT32_STEP, 0))

    # A logit or its distance from the denominator is at least half as large as the denominator.
    grids = _grids(computed := _before_printing(log_probs))
    is_on_grid = _mostly((grids >= spacings / 2)[np.isfinite(grids)])
    if is_on_grid and _mostly(np.isclose(rounded(own := _values(computed)), own, FLOAT32_STEP, 0)):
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
    sample = _values(log_probs).astype(np.float64)
    fits = (n for n in _PRINTED_GRIDS if np.allclose(sample.round(n), sample, FLOAT32_STEP, 0))
    if (decimals := next(fits, None)) is None:
        return log_probs
    grid, error = _PRINTED_GRIDS[decimals]
    nearest = (log_probs.astype(np.float64) / grid).round() * grid
    is_near = np.isclose(nearest, log_probs, 0, error)
    shown = (nearest < 0) & (nearest > MILDEST_MASK)
    is_snapped = len(np.unique(nearest[shown])) > _FEW_VALUES and _mostly(is_near[shown])
    return np.where(is_near & is_snapped, nearest, log_probs)


def _mostly(flags: np.ndarray) -> bool:
    return bool(flags.sum() >= _ON_GRID * flags.size)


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
