"""Holding one converted weight to the error that its format explains."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tenspan._core.dtype import bfloat16, float16
from tenspan.interop.intake import asarray, operand
from tenspan.testing.conversion.rounding import Cast, Rounding
from tenspan.testing.conversion.stored import Weight, as_float32
from tenspan.testing.diffing.errors import Errors, RelativeErrors
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.judging import judge_pair
from tenspan.testing.diffing.limits import MAX_LIMIT, Judgement, nonfinite_problem, percent

# Plain rounding has a ratio of 1. GPTQ and an importance matrix accept more error in the weights
# for less in the outputs, and most of all in some columns.
FACTORS = RelativeErrors(3, 6, 8)
ELEMENT_FACTOR = 16
CLIPPED = 0.5  # A quantiser may clip an outlier by this share of its size.
SCALE_ROUNDING = 0.005  # A scale may itself be stored in bfloat16.
TILE_ELEMENTS = 1 << 18


class Excess(NamedTuple):
    """Errors over what rounding explains."""

    ratios: RelativeErrors
    row: int
    column: int
    noise: float  # This is the rel L2 that rounding explains.
    rel_l2: float
    slope: float  # This is the factor by which the original best fits the converted weight.
    outlier: tuple[int, int] | None

    def problem(self, rounding: Rounding, count: int, slack: float) -> str | None:
        places = "its error", f"the error of row {self.row}", f"the error of column {self.column}"
        for place, ratio, factor in zip(places, self.ratios, FACTORS, strict=True):
            if not ratio <= slack * factor:
                return f"{place} is {ratio:,.1f} times what {rounding.name} explains"
        if self.rel_l2 > max(MAX_LIMIT, slack * 1.2 * self.noise):
            return f"it is {percent(self.rel_l2)} off"
        if self.outlier is not None:
            return f"element {self.outlier} is further off than {rounding.name} explains"
        # The best fit of a coarse grid shrinks the weights by the square of its error.
        drift = 1.5 * self.rel_l2**2 + self.noise / 20 + 6 * self.rel_l2 / math.sqrt(count)
        if abs(self.slope - 1) > slack * (drift + SCALE_ROUNDING):
            return f"it is scaled by {self.slope:.3f}, which rounding does not explain"
        return None


def _tiles(rounding: Rounding, *matrices: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
    step = max(TILE_ELEMENTS // matrices[0].shape[1] // rounding.rows, 1) * rounding.rows
    for start in range(0, len(matrices[0]), step):
        yield start, [each[start : start + step] for each in matrices]


def excess(actual: np.ndarray, expected: np.ndarray, rounding: Rounding, slack: float) -> Excess:
    actual, expected = (t.reshape(-1, t.shape[-1] if t.ndim else 1) for t in (actual, expected))
    peak = max(-float(expected.min()), float(expected.max()))
    if peak == math.inf:  # A mask's infinities that agree are no error.
        actual, expected = (np.where(np.isinf(expected), 0, t) for t in (actual, expected))
    rows, columns = np.zeros((2, len(expected))), np.zeros((2, expected.shape[1]))
    size = product = 0.0
    outlier = None
    for start, (a, e) in _tiles(rounding, actual, expected):
        errors, noise = abs(a - e), rounding.noise(e, peak)
        for number, each in enumerate((errors, noise)):
            squares = np.square(each, dtype=np.float64)
            rows[number, start : start + len(e)] = squares.sum(1)
            columns[number] += squares.sum(0)
        size += float(np.einsum("ij,ij", e, e, dtype=np.float64))
        product += float(np.einsum("ij,ij", a, e, dtype=np.float64))
        typical = np.sqrt(rows[1, start : start + len(e), None] / e.shape[1]).astype(np.float32)
        allowed = np.maximum(slack * ELEMENT_FACTOR * np.maximum(noise, typical), CLIPPED * abs(e))
        if outlier is None and (is_far := errors > allowed).any():
            row, column = divmod(int(is_far.argmax()), e.shape[1])
            outlier = start + row, column
    error, noise = np.sqrt(rows.sum(1))
    # A float's noise follows its column's size, but GPTQ spreads errors over all columns.
    columns[1] = np.maximum(columns[1], np.median(columns[1]))
    by_row, by_column = (_ratios(*np.sqrt(each)) for each in (rows, columns))
    return Excess(
        RelativeErrors(float(_ratios(error, noise)), float(by_row.max()), float(by_column.max())),
        int(by_row.argmax()),
        int(by_column.argmax()),
        float(_ratios(noise, math.sqrt(size))),
        float(_ratios(error, math.sqrt(size))),
        product / size if size else 1.0,
        outlier,
    )


def _ratios(errors: np.ndarray | float, sizes: np.ndarray | float) -> np.ndarray:
    return np.where(errors == 0, 0, np.divide(errors, sizes))


def passes(actual: np.ndarray, expected: np.ndarray, rounding: Rounding, slack: float) -> bool:
    if actual.shape != expected.shape:
        return False
    return excess(actual, expected, rounding, slack).problem(rounding, actual.size, slack) is None


def _as_rounded(weight: Weight, expected: np.ndarray) -> Rounding:
    """A converter may load the model in 16 bits, and then store some of it in more."""
    if not isinstance(weight.rounding, Cast):
        return weight.rounding
    sample, original = (t.reshape(-1)[:TILE_ELEMENTS] for t in (weight.values, expected))
    for dtype in (bfloat16, float16):
        is_exact = (np.array_equal(t, as_float32(asarray(t, dtype))) for t in (sample, original))
        if next(is_exact) and not next(is_exact):
            return Cast(dtype.name, dtype)
    return weight.rounding


def judged(
    name: str,
    actual_name: str,
    weight: Weight,
    expected: np.ndarray,
    mistakes: Mapping[str, Callable[[], np.ndarray]],
    slack: float,
) -> TensorDiff:
    """`mistakes` give what the weight would be expected to hold after each, by its hint."""
    actual, rounding = weight.values, weight.rounding
    found = None
    if actual.size and np.squeeze(actual).shape == np.squeeze(expected).shape:
        rounding = _as_rounded(weight, expected)
        found = excess(actual.reshape(expected.shape), expected, rounding, slack)
    judge = functools.partial(_judgement, found, rounding, slack)
    pair = judge_pair(name, actual_name, operand(actual), operand(expected), judge, extremes=False)
    tensor = replace(
        pair.hinted(),
        actual_dtype=rounding.name,
        noise_ratio=found and found.ratios.rel_l2,
        token_errors=None,
    )
    if tensor.ok:
        return tensor
    for hint, wrong in {"transposed": lambda: expected.T, **mistakes}.items():
        if passes(actual, wrong(), rounding, slack):
            return replace(tensor, hint=hint)
    for hint, reread in weight.misreadings.items():
        if passes(reread(), expected, rounding, slack):
            return replace(tensor, hint=hint)
    return tensor


def _judgement(found: Excess | None, rounding: Rounding, slack: float, errors: Errors) -> Judgement:
    assert found is not None
    problem = nonfinite_problem(errors.tally)
    problem = problem or found.problem(rounding, math.prod(errors.shape), slack)
    each = zip(RelativeErrors._fields, found.ratios, FACTORS, strict=True)
    exceeded = tuple(name for name, ratio, factor in each if ratio > slack * factor)
    return Judgement(problem, RelativeErrors(*(slack * f * found.noise for f in FACTORS)), exceeded)
