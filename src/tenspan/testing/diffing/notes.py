"""Notes on a verdict that the limits may have got wrong."""

import math
from collections.abc import Iterator, Sequence

from tenspan._core.dtype import bfloat16, float16, float32
from tenspan.testing.diffing import limits
from tenspan.testing.diffing.errors import RelativeErrors
from tenspan.testing.diffing.findings import TensorDiff, first_failure, relative_errors

# Both are multiples of a limit. They come from examples/check_limits.py.
NARROW_MISS = 2
SHARP_JUMP = 1.5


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


def _in_limits(tensor: TensorDiff) -> float:
    """The highest of its errors over that error's limit."""
    errors, allowed = relative_errors(tensor), tensor.limits
    if errors is None or allowed is None or tensor.nonfinite_mismatches or not all(allowed):
        return 0.0 if tensor.ok else math.inf
    return max(error / limit for error, limit in zip(errors, allowed, strict=True))


def _is_rounding(tensor: TensorDiff, allowed: RelativeErrors) -> bool:
    if (errors := relative_errors(tensor)) is None or tensor.nonfinite_mismatches or tensor.hint:
        return False
    return any(tensor.limits or ()) and not limits.over_limits(errors, allowed)
