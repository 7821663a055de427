"""Notes on a verdict that may not mean what it seems to."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from tenspan._core.dtype import DType, bfloat16, float16, float32
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.names import listed
from tenspan.testing.diffing.rules import ByPrecision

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
        yield from about_unread_files(dump)
    yield from about_unrecorded_results(expected, actual)


def about_unrecorded_results(*dumps: Dump) -> Iterator[str]:
    """No later tensor shows a fault in a result that `Trace.watch` left out."""
    listings = (inputs.unrecorded for dump in dumps if (inputs := dump.inputs()))
    left_out = dict.fromkeys(name for listing in listings for name in listing)
    names = [name for name in left_out if not any(name in dump.names for dump in dumps)]
    if names:
        yield f"watch did not record {listed(names)}, so a fault there needs Trace.add to show"


def about_unread_files(dump: Dump) -> Iterator[str]:
    if others := dump.unread_files:
        yield f"only one checkpoint in {dump.label} was compared, and not {listed(others)}"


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
        yield f"--precision {dtype} would pass; it suits an engine that works in {dtype}"


def about_spare_outputs(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"only one dump has these further outputs, which were not compared: {listed(names)}"


def about_padding(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"the rows that the attention_mask marks as padding were left out of {listed(names)}"


def about_experts(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"the baseline chose other experts, so it sets no limits for {listed(names)}"


def about_idle_experts(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"other experts were chosen, so only one dump has {listed(names)}"


def about_residuals(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"a residual that is returned apart was added to its update: {listed(names)}"


def replay_command(actual: Dump) -> str:
    """What to run when two dumps cannot settle it."""
    if actual.path is None:
        return (
            "replay(model, actual) in Python, or save the dump and run: tenspan replay MODEL DUMP"
        )
    prompt = "" if actual.inputs_of_model() else " --prompt TEXT"
    return f"tenspan replay MODEL {shlex.quote(actual.path)}{prompt}"
