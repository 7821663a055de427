"""Comparing two tensors on the GPU."""

import struct
from functools import lru_cache
from typing import NamedTuple

from tenspan._core import dtype
from tenspan._core.allocate import empty
from tenspan._core.driver import launch
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access
from tenspan._core.stream import StreamRef
from tenspan.cuda.devices import properties
from tenspan.ops.gpu import kernels, reduction
from tenspan.ops.gpu.layout import (
    Axis,
    Layout,
    Operand,
    axes_of,
    ceil_div,
    locate,
    merged,
    needs_general_kernel,
    split_row,
)
from tenspan.ops.gpu.reduction import ACTUAL, COMPARISON, EXPECTED, LANES, REPORT, Arithmetic
from tenspan.ops.tally import LISTED_MISMATCHES, Tally

THREADS = 256
RESIDENT_BLOCKS = 2
PAIRS_PER_LANE = {
    Arithmetic.FLOAT: 16,
    Arithmetic.DOUBLE: 8,
    Arithmetic.INTEGER: 8,
    Arithmetic.COMPLEX: 2,
}

_WARPS = THREADS // LANES


class _Plan(NamedTuple):
    function: int
    finisher: int
    blocks: int
    description: bytes


def compare(
    actual: Handle, expected: Handle, atol: float, rtol: float, equal_nan: bool, stream: StreamRef
) -> Tally:
    """Compare on `stream`, and wait for that work alone."""
    actual_position, actual_operand = locate(actual)
    expected_position, expected_operand = locate(expected)
    arithmetic = reduction.arithmetic_for(actual.dtype, expected.dtype)
    plan = _plan(stream.device.index, actual.shape, actual_operand, expected_operand, arithmetic)
    warps = plan.blocks * _WARPS
    reports = empty(warps * REPORT.size, dtype.uint8, device=stream.device, stream=stream)
    result = empty(REPORT.size, dtype.uint8, device="pinned")
    head = COMPARISON.pack(
        actual_position, expected_position, 0, atol, rtol, equal_nan, reports.ptr
    )
    with Queued(stream, reads=(actual, expected), writes=(reports, result)):
        launch(plan.function, plan.blocks, THREADS, 0, stream.handle, head + plan.description)
        reduction.finish(
            plan.finisher, stream.handle, result.ptr, reports.ptr, warps, reduction.SplitRows()
        )
    host_access(result)
    return reduction.read_tally(memoryview(result))


@lru_cache(kernels.PLANS_KEPT)
def _plan(
    gpu: int, shape: tuple[int, ...], actual: Operand, expected: Operand, arithmetic: Arithmetic
) -> _Plan:
    def sparseness(axis: Axis) -> float:
        """Orders axes as memory does. A broadcast operand suits any order."""
        steps = abs(axis.strides[ACTUAL]) / actual.unit, abs(axis.strides[EXPECTED]) / expected.unit
        return min((step for step in steps if step), default=float("inf"))

    row, outer = split_row(merged(sorted(axes_of(shape, actual, expected), key=sparseness)))
    general = needs_general_kernel(shape, actual, expected)
    if general:
        reading = reduction.general_reading(arithmetic)
    else:
        pairs = PAIRS_PER_LANE[arithmetic]
        reading = reduction.specialised_reading(actual, expected, arithmetic, row, outer, pairs)
    layout = Layout(row, outer, ceil_div(row.size, reading.GROUP))
    function = kernels.load(
        "compare",
        gpu,
        **reading._asdict(),
        OUTER_AXES=layout.room(general),
        THREADS=THREADS,
        RESIDENT_BLOCKS=RESIDENT_BLOCKS,
        LISTED=LISTED_MISMATCHES,
    )
    resident = properties(gpu).multiprocessors * RESIDENT_BLOCKS
    blocks = min(ceil_div(layout.spans, THREADS * reading.UNROLL), resident)
    description = struct.pack("<ii", actual.code, expected.code) + layout.pack(general)
    return _Plan(function, reduction.finisher(gpu), blocks, description)
