"""What the two comparisons share: planning their loads (pairs.cuh) and finishing (finish.cu)."""

import math
import struct
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from tenspan._core import dtype
from tenspan._core.driver import launch
from tenspan._core.dtype import DType
from tenspan._core.stream import StreamRef, refuse_capture
from tenspan.ops.gpu import kernels
from tenspan.ops.gpu.layout import (
    ANY_TYPE,
    RAGGED_ROW_GROUPS,
    VECTOR_BITS,
    Access,
    Axis,
    Operand,
    access,
    ceil_div,
)
from tenspan.ops.tally import LISTED_MISMATCHES, Tally

ACTUAL, EXPECTED = 0, 1
LANES = 32
MAX_GROUP = 8
FINISH_THREADS = 256
HUGE_RTOL = 1e30  # the float32 screening needs one that float32 can hold

# A Report of metrics.cuh, and the start of a Comparison of pairs.cuh.
REPORT = struct.Struct(f"<4Q 3dq di4x di4x di4x d {LISTED_MISMATCHES}q")
COMPARISON = struct.Struct("<ddQ Q")

_FINISH = struct.Struct("<8Q")
_NO_INDEX = 2**63 - 1


class Arithmetic(IntEnum):
    """What holds both dtypes' values."""

    FLOAT = 0
    DOUBLE = 1
    INTEGER = 2
    COMPLEX = 3


class Reading(NamedTuple):
    """The macros of pairs.cuh."""

    ACTUAL_TYPE: int
    EXPECTED_TYPE: int
    ACTUAL_ACCESS: Access
    EXPECTED_ACCESS: Access
    ARITHMETIC: Arithmetic
    GROUP: int
    UNROLL: int


@cache
def arithmetic_for(actual: DType, expected: DType, rtol_is_huge: bool) -> Arithmetic:
    pair = (actual, expected)
    categories = {each._category for each in pair}
    if "complex" in categories:
        return Arithmetic.COMPLEX
    if "float" not in categories and max(actual.bits, expected.bits) == 64:
        return Arithmetic.INTEGER  # narrower integers differ by an exact float64
    if all(each.bits <= 16 or each is dtype.float32 for each in pair) and not rtol_is_huge:
        return Arithmetic.FLOAT
    return Arithmetic.DOUBLE


def general_reading(arithmetic: Arithmetic) -> Reading:
    widened = max(arithmetic, Arithmetic.DOUBLE)
    return Reading(ANY_TYPE, ANY_TYPE, Access.STRIDED, Access.STRIDED, widened, 1, 1)


def specialised_reading(
    actual: Operand,
    expected: Operand,
    arithmetic: Arithmetic,
    row: Axis,
    outer: list[Axis],
    pairs_per_lane: int,
) -> Reading:
    """The widest loads that suit the rows, enough of them for about `pairs_per_lane` pairs."""

    def accesses(group: int) -> tuple[Access, Access]:
        return access(actual, ACTUAL, row, outer, group), access(
            expected, EXPECTED, row, outer, group
        )

    def is_ragged(group: int) -> bool:
        return row.size % group != 0 or Access.SHIFTED in accesses(group)

    group = min(VECTOR_BITS // max(actual.bits, expected.bits), MAX_GROUP, pairs_per_lane)
    while group > 1 and row.size < RAGGED_ROW_GROUPS * group and is_ragged(group):
        group //= 2
    if accesses(group) == (Access.STRIDED, Access.STRIDED):
        group = 1  # neighbouring lanes then read neighbouring elements
    unroll = min(pairs_per_lane // group, 4)
    return Reading(actual.code, expected.code, *accesses(group), arithmetic, group, unroll)


@cache
def finisher(gpu: int) -> int:
    return kernels.load("finish", gpu, THREADS=FINISH_THREADS, LISTED=LISTED_MISMATCHES)


def require_eager(stream: StreamRef) -> None:
    """A captured kernel has not run when the host reads its report."""
    refuse_capture(stream, "a comparison", "compare after the graph's replay")


def finish(
    stream: StreamRef,
    result: int,
    reports: int,
    count: int,
    split_rows: tuple[int, int, int, int, int] = (0, 0, 0, 0, 0),
) -> None:
    """Queue merging the `count` Reports at `reports` into one at `result`.

    `split_rows`, for logits whose pieces are still to be joined, has the records' address and
    number of fields, the pieces' address, the number of rows, and the pieces in each.
    """
    blocks = 1 + ceil_div(split_rows[3], FINISH_THREADS // LANES)
    arguments = _FINISH.pack(result, reports, count, *split_rows)
    launch(finisher(stream.device.index), blocks, FINISH_THREADS, 0, stream.handle, arguments)


def read_tally(report: memoryview) -> Tally:
    (
        mismatches,
        nan_pairs,
        both_nan_pairs,
        nonfinite_mismatches,
        max_error,
        max_rel_error,
        passing_atol,
        max_index,
        error_squares,
        error_exponent,
        actual_squares,
        actual_exponent,
        expected_squares,
        expected_exponent,
        cross,
        *first_mismatches,
    ) = REPORT.unpack_from(report)
    # Still scaled, as `cross` is, so the cosine survives norms that float64 cannot hold.
    actual_norm, expected_norm = math.sqrt(actual_squares), math.sqrt(expected_squares)
    return Tally(  # by position, which takes half the time
        mismatches,
        nan_pairs,
        both_nan_pairs,
        nonfinite_mismatches,
        first_mismatches[:mismatches],
        max(max_error, 0.0),
        -1 if max_index == _NO_INDEX else max_index,
        max_rel_error,
        passing_atol,
        math.sqrt(error_squares) * 2.0**error_exponent,
        actual_norm * 2.0**actual_exponent,
        expected_norm * 2.0**expected_exponent,
        cross / actual_norm / expected_norm if actual_norm and expected_norm else 0.0,
    )
