"""Notes on a verdict that may not mean what it seems to."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tenspan._core.dtype import bfloat16, float16, float32
from tenspan.testing.diffing import limits
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import RelativeErrors
from tenspan.testing.diffing.findings import TensorDiff, first_failure, relative_errors

# Both are multiples of a limit. They come from examples/check_limits.py.
NARROW_MISS = 2
SHARP_JUMP = 1.5

LISTED_FILES = 3


def about_dumps(
    expected: Dump, actual: Dump, baseline: Dump | None, partners: Mapping[str, str]
) -> Iterator[str]:
    """The files that were given may not be the ones that were meant."""
    is_renamed = any(name != partner for name, partner in partners.items())
    if expected.identity == actual.identity and not is_renamed:
        yield "expected and actual are the same dump, so each tensor is compared with itself"
    if baseline is not None and baseline.identity == actual.identity:
        yield "the baseline is the actual dump itself, so its errors are not being judged"
    for dump in (expected, actual):
        if others := dump.unread_files:
            listed = ", ".join(others[:LISTED_FILES]) + ", ..." * (len(others) > LISTED_FILES)
            yield f"only one checkpoint in {dump.label} was compared, and not {listed}"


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
