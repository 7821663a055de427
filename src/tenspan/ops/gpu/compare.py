"""Comparing two tensors on the GPU."""

import struct

from tenspan._core import dtype
from tenspan._core.allocate import empty
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access
from tenspan._core.stream import StreamRef
from tenspan.cuda.devices import properties
from tenspan.ops.gpu import kernels, reduction
from tenspan.ops.gpu.launching import Kernel, Plans
from tenspan.ops.gpu.layout import (
    Axis,
    Layout,
    Operand,
    axes_of,
    ceil_div,
    merged,
    needs_general_kernel,
    split_row,
)
from tenspan.ops.gpu.reduction import ACTUAL, COMPARISON, EXPECTED, HUGE_RTOL, REPORT, Arithmetic
from tenspan.ops.tally import LISTED_MISMATCHES, Tally

THREADS = 256
RESIDENT_BLOCKS = 2
PAIRS_PER_LANE = {
    Arithmetic.FLOAT: 16,
    Arithmetic.DOUBLE: 8,
    Arithmetic.INTEGER: 8,
    Arithmetic.COMPLEX: 2,
}
TILE_COLUMNS = 16
# One block takes this many steps sooner than a second kernel could merge the reports of several.
LONE_BLOCK_STEPS = 4


def compare(
    actual: Handle, expected: Handle, atol: float, rtol: float, equal_nan: bool, stream: StreamRef
) -> Tally:
    """Compare on `stream`, and wait for that work alone."""
    reduction.require_eager(stream)
    arithmetic = reduction.arithmetic_for(actual.dtype, expected.dtype, rtol > HUGE_RTOL)
    kernel, at_actual, at_expected = _plans.find(actual, expected, stream, arithmetic)
    result = reports = empty(REPORT.size, dtype.uint8, device="pinned")
    if kernel.blocks > 1:
        size = kernel.blocks * REPORT.size
        reports = empty(size, dtype.uint8, device=stream.device, stream=stream)
    own = COMPARISON.pack(atol, rtol, equal_nan, reports.ptr)
    with Queued(stream, (actual, expected), (result, reports)):
        kernel.queue(own, at_actual, at_expected, stream)
        if reports is not result:
            reduction.finish(stream, result.ptr, reports.ptr, kernel.blocks)
    host_access(result)
    return reduction.read_tally(memoryview(result))


def _plan(
    gpu: int, shape: tuple[int, ...], actual: Operand, expected: Operand, variant: int
) -> Kernel:
    arithmetic = Arithmetic(variant)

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
    groups_per_row, tile_spans = ceil_div(row.size, reading.GROUP), 0
    if not general and (down := _crossing_axis(row, outer)):
        outer = [down, *(axis for axis in outer if axis is not down)]
        tile_spans = max(TILE_COLUMNS // reading.GROUP, 1)
    layout = Layout(row, outer, ceil_div(groups_per_row, tile_spans or 1))
    function = kernels.load(
        "compare",
        gpu,
        **reading._asdict(),
        OUTER_AXES=layout.axis_capacity(general),
        THREADS=THREADS,
        RESIDENT_BLOCKS=RESIDENT_BLOCKS,
        TILE_SPANS=tile_spans,
        LISTED=LISTED_MISMATCHES,
    )
    resident = properties(gpu).multiprocessors * RESIDENT_BLOCKS
    steps = ceil_div(layout.spans * (tile_spans or 1), THREADS * reading.UNROLL)
    blocks = 1 if steps <= LONE_BLOCK_STEPS else min(steps, resident)
    description = struct.pack("<ii", actual.code, expected.code) + layout.pack(general)
    return Kernel(function, blocks, THREADS, description)


def _crossing_axis(row: Axis, outer: list[Axis]) -> Axis | None:
    """An axis along which one tensor is denser than along the row, if tiles suit the row."""
    denser = [
        (abs(axis.strides[side]), axis)
        for axis in outer
        for side in (ACTUAL, EXPECTED)
        if 0 < abs(axis.strides[side]) < abs(row.strides[side])
    ]
    return min(denser)[1] if denser and row.size >= TILE_COLUMNS else None


_plans = Plans(_plan)
