"""The error that storing a weight in some format is bound to cause."""

import abc
import math
from dataclasses import dataclass

import numpy as np

from tenspan._core.dtype import DType
from tenspan.testing.diffing.limits import eps_of

_UNIFORM = 1 / math.sqrt(12)  # Rounding to a grid leaves this share of a step, on average.
_SUPERBLOCK = 256
_CODEBOOK_TOP = 127  # The entries of ggml's codebooks are bytes.
# A float's step is between half its eps and its eps, relative to the value.
_MEAN_STEP = 0.72
_FP8_RANGE = 2.0**-17  # This is about its least value over its largest.
_LEAST_STEP = {"float16": 2.0**-24, "bfloat16": 2.0**-133}


@dataclass(frozen=True)
class Rounding(abc.ABC):
    name: str

    @property
    def rows(self) -> int:
        """So many rows share a scale."""
        return 1

    @abc.abstractmethod
    def noise(self, rows: np.ndarray, peak: float) -> np.ndarray:
        """The typical error of each element. `peak` is the whole tensor's largest magnitude."""


@dataclass(frozen=True)
class Cast(Rounding):
    dtype: DType

    def noise(self, rows: np.ndarray, peak: float) -> np.ndarray:
        steps = abs(rows) * np.float32(_MEAN_STEP * max(eps_of(self.dtype), 2.0**-23))
        return _UNIFORM * np.maximum(steps, _LEAST_STEP.get(self.dtype.name, 0))


@dataclass(frozen=True)
class Scaled(Rounding):
    """Codes that share a scale within a `block`. A length of 0 is the whole axis."""

    block: tuple[int, int]

    @property
    def rows(self) -> int:
        return max(self.block[0], 1)

    def _peaks(self, rows: np.ndarray, peak: float) -> np.ndarray:
        if self.block == (0, 0):
            return np.full(rows.shape, peak, np.float32)
        return _over_blocks(np.maximum, abs(rows), self.block)


@dataclass(frozen=True)
class Integers(Scaled):
    """`steps` lie between zero and a block's peak, or with an offset, between its two ends.

    A K-quant's scales are integers too, with `scale_steps` up to the largest in 256 elements.
    """

    steps: float
    has_offset: bool = False
    scale_steps: float = math.inf

    def noise(self, rows: np.ndarray, peak: float) -> np.ndarray:
        spans = self._peaks(rows, peak) * (2 if self.has_offset else 1)
        if self.has_offset and self.block != (0, 0):
            high, low = (_over_blocks(each, rows, self.block) for each in (np.maximum, np.minimum))
            spans = np.maximum(high, 0) - np.minimum(low, 0)
        step = spans / np.float32(self.steps)
        if self.scale_steps < math.inf:
            coarsest = _over_blocks(np.maximum, abs(rows), (1, _SUPERBLOCK)) / self.scale_steps
            step = np.hypot(step, coarsest if self.has_offset else coarsest / 2)
        # The scale of a nearly dead block underflows, if it is stored in float16.
        top = _CODEBOOK_TOP if self.name.startswith("IQ") else self.steps
        codes = top * (self.scale_steps if self.scale_steps < math.inf else 1)
        lost = np.minimum(np.float32(codes * _LEAST_STEP["float16"]), spans / _UNIFORM)
        return np.asarray(_UNIFORM * np.maximum(step, lost))


@dataclass(frozen=True)
class Floats(Scaled):
    """Narrow floats, whose finest step is `finest` times their block's peak."""

    eps: float
    finest: float

    def noise(self, rows: np.ndarray, peak: float) -> np.ndarray:
        relative = abs(rows) * np.float32(_MEAN_STEP * self.eps)
        peaks = self._peaks(rows, peak)
        # The scale of a nearly dead block underflows, if it is itself an 8-bit float.
        lost = np.minimum(np.float32(peak * _FP8_RANGE), peaks / _UNIFORM)
        least = np.maximum(peaks * np.float32(self.finest), lost)
        return np.asarray(_UNIFORM * np.maximum(relative, least))


def narrow_floats(bits: int, block: tuple[int, int], is_e5m2: bool = False) -> Floats:
    # A scale that is a power of two may leave the top half of the range unused.
    if bits <= 4:
        return Floats("fp4", block, 1 / 2, 1 / 8)
    if bits <= 6:
        return Floats("fp6", block, 1 / 4, 1 / 32)
    return (
        Floats("fp8", block, 1 / 4, 2.0**-30)
        if is_e5m2
        else Floats("fp8", block, 1 / 8, _FP8_RANGE)
    )


def _over_blocks(extreme: np.ufunc, rows: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    """For each element, the extreme of its block. The last block of an axis may be short."""
    found, lengths = rows, [size or length for size, length in zip(block, rows.shape, strict=True)]
    for axis in (1, 0):
        if lengths[axis] > 1:
            found = extreme.reduceat(found, np.arange(0, rows.shape[axis], lengths[axis]), axis)
    return spread(found, (lengths[0], lengths[1]), rows.shape)


def spread(scales: np.ndarray, block: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    """A value for each block of the last two axes, as one for each element."""
    return scales.repeat(block[0], -2)[..., : shape[-2], :].repeat(block[1], -1)[..., : shape[-1]]


def _ggml(name: str, block: int, steps: float, *rest: float) -> tuple[str, Rounding]:
    has_offset = name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
    return name, Integers(name, (1, block), steps, has_offset, *rest)


# A codebook has no grid, so it is listed with the grid that has as many bits.
GGML: dict[str, Rounding] = dict(
    [
        _ggml("Q8_0", 32, 127),
        _ggml("Q5_0", 32, 16),
        _ggml("Q5_1", 32, 31),
        _ggml("Q4_0", 32, 8),
        _ggml("Q4_1", 32, 15),
        _ggml("Q6_K", 16, 32, 127),
        _ggml("Q5_K", 32, 31, 63),
        _ggml("Q4_K", 32, 15, 63),
        _ggml("Q3_K", 16, 4, 32),
        _ggml("Q2_K", 16, 3, 15),
        _ggml("IQ4_NL", 32, 8),
        _ggml("IQ4_XS", 32, 8, 32),
        *(_ggml(f"IQ3_{size}", 32, 3.5, 16) for size in ("S", "XXS")),
        *(_ggml(f"IQ2_{size}", 32, 2, 16) for size in ("S", "XS", "XXS")),
        *(_ggml(name, 32, 1.25, 8) for name in ("IQ1_S", "IQ1_M")),
        *(_ggml(name, 256, 1) for name in ("TQ1_0", "TQ2_0")),
        ("MXFP4", narrow_floats(4, (1, 32))),
        ("NVFP4", narrow_floats(4, (1, 16))),
    ]
)
