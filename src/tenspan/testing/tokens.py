"""Small helpers for writing an engine's tests."""

import numpy as np

from tenspan._core.dtype import as_dtype, float32
from tenspan.functions import compare
from tenspan.interop.intake import asarray, operand
from tenspan.interop.values import on_host
from tenspan.ops.comparison.tolerances import LOGITS_TOLERANCE
from tenspan.tensor import Tensor
from tenspan.testing.arguments import as_integer


def almost_equal(
    a: object, b: object, atol: float = LOGITS_TOLERANCE.atol, rtol: float = LOGITS_TOLERANCE.rtol
) -> bool:
    """Whether `|a − b| ≤ atol + rtol·|b|`, for numbers or tensors. A NaN equals nothing."""
    return compare(a, b, atol=atol, rtol=rtol).ok


def prompt_lengths(tokens: object, pad_id: int) -> list[int]:
    """The length of each row of a matrix padded on the right. A pad inside a prompt counts."""
    rows = on_host(operand(tokens))
    if rows.ndim != 2:
        raise ValueError(f"tokens must have a row for each prompt, not shape {rows.shape}")
    ends = np.where(rows != as_integer("pad_id", pad_id), np.arange(1, rows.shape[1] + 1), 0)
    return list(ends.max(axis=1, initial=0).tolist())


def consecutive_tokens(length: int, vocab_size: int, first: int = 0) -> list[int]:
    """`first`, `first + 1` and so on, wrapping round at `vocab_size`."""
    vocab_size, first = as_integer("vocab_size", vocab_size, 1), as_integer("first", first, 0)
    return [(first + step) % vocab_size for step in range(as_integer("length", length, 0))]


def random_logits(vocab_size: int, dtype: object = float32, *, seed: int | None = None) -> Tensor:
    """A row drawn from `seed`, of values that are 0 or more and sum to 1 before `dtype` rounds."""
    if as_dtype(dtype)._category != "float":
        raise TypeError(f"values that sum to 1 need a floating-point dtype, not {as_dtype(dtype)}")
    weights = np.ones(as_integer("vocab_size", vocab_size, 1))
    return asarray(np.random.default_rng(seed).dirichlet(weights), dtype)
