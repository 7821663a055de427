"""The precisions that an engine may state, and how each one rounds."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

_MANTISSA_BITS = {"float32": 23, "float16": 10, "bfloat16": 7}


class Quantization(NamedTuple):
    """Values share a scale within a block, which is a whole row if `block` is None."""

    format: Literal["int8", "int4", "e4m3"]
    block: int | None


class Precision(NamedTuple):
    name: str
    description: str
    dtype: str  # Of the activations, and of whatever is not quantised.
    weights: Quantization | None = None
    inputs: Quantization | None = None  # Of each linear layer.

    @property
    def eps(self) -> float:
        """The step from 1 to the next value of `dtype`."""
        return 2.0 ** -_MANTISSA_BITS[self.dtype]

    def times(self, ratio: float) -> str:
        """An error in words, given its ratio to the noise."""
        digits = 0 if ratio >= 10 else 1 if ratio >= 0.95 else 2
        return f"{ratio:,.{digits}f} times {self.description}'s own rounding"


INT8_BLOCKS, INT4_BLOCKS = Quantization("int8", 32), Quantization("int4", 32)
_INT8_ROWS, _FP8_BLOCKS = Quantization("int8", None), Quantization("e4m3", 128)

# The finest comes first.
PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", "float32", "float32"),
        Precision("fp16", "float16", "float16"),
        Precision("bf16", "bfloat16", "bfloat16"),
        Precision("w8a16", "w8a16", "bfloat16", _INT8_ROWS),
        Precision("w8a8", "w8a8", "bfloat16", _INT8_ROWS, INT8_BLOCKS),
        Precision("fp8", "fp8", "bfloat16", _FP8_BLOCKS, _FP8_BLOCKS),
        Precision("w4a16", "w4a16", "bfloat16", INT4_BLOCKS),
    )
}


def as_precisions(names: str | Iterable[str]) -> list[Precision]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in PRECISIONS:
            raise ValueError(f"there is no precision {name!r}: choose from {', '.join(PRECISIONS)}")
    return [precision for name, precision in PRECISIONS.items() if name in names]
