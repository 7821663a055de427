"""Causes that show only across weights: two that changed places, and rescaled channels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tenspan._core.dtype import bfloat16
from tenspan.testing.conversion import judging
from tenspan.testing.conversion.rounding import Cast
from tenspan.testing.conversion.stored import Weight
from tenspan.testing.diffing.findings import TensorDiff

SAMPLE = 1024
ALIKE = 0.3  # Samples that differ by less than this share of their size are of one weight.
OPPOSED = -0.9  # A norm's factors and a matrix's undo each other if their logs correlate so.
UNEVEN = 0.02
FITS = 4
_FIT = Cast("bfloat16", bfloat16)  # The fit is no more exact than this.
MAX_KEPT = 4096


@dataclass
class _Failure:
    shape: tuple[int, ...]
    actual: np.ndarray
    expected: np.ndarray
    factors: np.ndarray | None  # If the weight was rescaled, these are its columns' factors.
    mistakes: list[str]  # These hints are proven, and need no other cause.


class Causes:
    """Keeps a little of each weight that fails."""

    def __init__(self, may_be_smoothed: bool, slack: float) -> None:
        self._failures: dict[str, _Failure] = {}
        self._may_be_smoothed, self._slack = may_be_smoothed, slack

    def add(self, name: str, weight: Weight, expected: np.ndarray) -> None:
        if weight.values.shape != expected.shape or len(self._failures) >= MAX_KEPT:
            return
        if not np.isfinite(weight.values).all():
            return
        places = np.linspace(0, expected.size - 1, min(SAMPLE, expected.size)).astype(np.intp)
        factors = self._factors(weight, expected) if self._may_be_smoothed else None
        samples = weight.values.flat[places], expected.flat[places]
        self._failures[name] = _Failure(expected.shape, *samples, factors, [*weight.misreadings])

    def _factors(self, weight: Weight, expected: np.ndarray) -> np.ndarray | None:
        actual = weight.values
        if expected.ndim == 1:
            return np.asarray(np.where(expected == 0, 1, actual / expected))
        if expected.ndim != 2:
            return None
        fitted, factors = expected.copy(), np.ones(expected.shape[1])
        for _ in range(FITS):
            for kept in "ji":
                pattern = f"ij,ij->{kept}"
                fit = np.einsum(pattern, actual, fitted) / np.einsum(pattern, fitted, fitted)
                fit = np.nan_to_num(fit, nan=1)
                fitted *= fit if kept == "j" else fit[:, None]
                factors *= fit if kept == "j" else 1
        # One factor for the whole weight is a wrong scale, and no smoothing.
        sizes = np.log(np.linalg.norm(fitted, axis=1) / np.linalg.norm(expected, axis=1))
        is_uneven = max(np.nanstd(sizes), np.nanstd(np.log(factors))) > UNEVEN
        rounding = _FIT if isinstance(weight.rounding, Cast) else weight.rounding
        fits = is_uneven and judging.passes(actual, fitted, rounding, self._slack)
        return factors if fits else None

    def is_smoothed(self) -> bool:
        """AWQ and SmoothQuant divide a norm's weight by what they multiply the next columns by."""
        scaled = [each for each in self._failures.values() if each.factors is not None]
        norms, matrices = ([f.factors for f in scaled if len(f.shape) == n][:16] for n in (1, 2))
        return any(
            np.corrcoef(np.log(norm), np.log(columns))[0, 1] < OPPOSED
            for norm in norms
            for columns in matrices
            if norm is not None and columns is not None and norm.shape == columns.shape
        )

    def explained(self, tensors: list[TensorDiff]) -> Iterator[TensorDiff]:
        is_smoothed = self.is_smoothed()
        for tensor in tensors:
            failure = self._failures.get(tensor.name)
            if failure is None or tensor.hint in failure.mistakes:
                yield tensor
            elif other := self._holding(failure):
                yield replace(tensor, hint=f"it holds the values of {other}")
            elif is_smoothed and failure.factors is not None and (failure.factors > 0).all():
                hint = "its channels were rescaled, as AWQ and SmoothQuant do"
                yield replace(tensor, hint=hint, is_doubtful=True)
            else:
                yield tensor

    def _holding(self, failure: _Failure) -> str | None:
        def distance(other: _Failure) -> float:
            return float(np.linalg.norm(failure.actual - other.expected))

        alike = {n: f for n, f in self._failures.items() if f.shape == failure.shape}
        nearest = min(alike, key=lambda name: distance(alike[name]))
        return nearest if distance(alike[nearest]) < ALIKE * distance(failure) else None
