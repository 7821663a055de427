"""Notes on a verdict that may not mean what it seems to."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tenspan._core.dtype import DType, bfloat16, float16, float32
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors
from tenspan.testing.diffing.findings import TensorDiff, first_failure, relative_errors
from tenspan.testing.diffing.rules import ByPrecision

# Both are multiples of a limit. They come from examples/check_limits.py.
NARROW_MISS = 2
SHARP_JUMP = 1.5

LISTED_FILES = 3
PRECISIONS: tuple[DType, ...] = (float32, float16, bfloat16)  # The finest comes first.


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


def passing_precisions(
    precisions: tuple[DType, ...], tensor: TensorDiff, errors: Errors | None
) -> tuple[DType, ...]:
    """Those of `precisions` under which `tensor` would pass. A hint rules out rounding."""
    if errors is None or tensor.hint:
        return precisions if tensor.ok else ()
    return tuple(dtype for dtype in precisions if ByPrecision(dtype).judge(errors).problem is None)


def coarser_precision(passing: Sequence[DType]) -> Iterator[str]:
    """The dumps may only be stored more finely than the engine computed."""
    for dtype in passing[:1]:
        also = ", or in float32 with other kernels" if dtype is float16 else ""
        yield f"--precision {dtype} would pass; it suits an engine that works in {dtype}{also}"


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
    """The highest of its relative errors, as a multiple of that error's limit."""
    errors, limits = relative_errors(tensor), tensor.limits
    if tensor.nonfinite_mismatches or not (tensor.ok or tensor.exceeded):
        return math.inf
    if errors is None or limits is None or not all(limits):
        return 0.0 if tensor.ok else math.inf
    return float(max(error / limit for error, limit in zip(errors, limits, strict=True)))
