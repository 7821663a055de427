"""Notes on a verdict that the limits may have got wrong."""

import math
from collections.abc import Iterator, Sequence

from tenspan._core.dtype import bfloat16, float16, float32
from tenspan.testing.diffing import limits
from tenspan.testing.diffing.limits import Figures
from tenspan.testing.diffing.result import TensorDiff, first_failure

# Both in limits. They come from examples/check_limits.py.
NARROW_MISS = 2
SHARP_JUMP = 1.5

MASK_NORM = 1e9  # the smallest of the usual finite stand-ins for -inf in float32


def coarser_precision(tensors: Sequence[TensorDiff]) -> Iterator[str]:
    """The dumps may only be stored more finely than the engine computed."""
    if all(tensors):
        return
    inexact = [tensor for tensor in tensors if tensor.max_abs_error or not tensor.ok]
    for dtype in (float32, float16, bfloat16):
        if all(_is_rounding(tensor, limits.for_precision(dtype)) for tensor in inexact):
            also = ", or in float32 with other kernels" if dtype is float16 else ""
            yield f"--precision {dtype} would pass; it suits an engine that works in {dtype}{also}"
            return


def narrow_miss(tensors: Sequence[TensorDiff]) -> Iterator[str]:
    """In a deep model, rounding may cross a limit first, and so hide a later fault."""
    first = first_failure(tensors)
    if first is None or first.hint or not _in_limits(first) < NARROW_MISS:
        return
    yield (
        f"{first.name} is only at {_in_limits(first):.2f} times a limit, which rounding can reach; "
        "--baseline and --slack set limits that suit the model"
    )
    highest, jumps = 1.0, []
    for tensor in tensors:
        if (level := _in_limits(tensor)) > highest:
            jumps.append((level / highest, tensor.name))
            highest = level
    jump, name = max(jumps, default=(0, ""))
    if jump > SHARP_JUMP and name != first.name:
        yield f"the error jumps most at {name}, so look there too"


def drowned(tensors: Sequence[TensorDiff]) -> Iterator[str]:
    """Huge values that are not plainly masks swell the norms that every error is divided by."""
    for tensor in tensors:
        is_huge = tensor._expected_norm >= MASK_NORM
        if tensor.ok and tensor.limits and tensor.max_abs_error and is_huge:
            yield (
                f"{tensor.name} passes with an error of {tensor.max_abs_error:.3g}, but beside "
                "huge values, such as a mask's; --atol and --rtol judge each element"
            )
            return


def _in_limits(tensor: TensorDiff) -> float:
    """The highest of its figures over that figure's limit."""
    figures, allowed = tensor._figures, tensor.limits
    if figures is None or allowed is None or tensor.nonfinite_mismatches or not all(allowed):
        return 0.0 if tensor.ok else math.inf
    return max(figure / limit for figure, limit in zip(figures, allowed, strict=True))


def _is_rounding(tensor: TensorDiff, allowed: Figures) -> bool:
    if (figures := tensor._figures) is None or tensor.nonfinite_mismatches or tensor.hint:
        return False
    return any(tensor.limits or ()) and not figures._beyond(allowed)
