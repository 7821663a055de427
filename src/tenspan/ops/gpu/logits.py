"""Comparing rows of logits on the GPU."""

import struct
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from tenspan._core import dtype
from tenspan._core.allocate import empty
from tenspan._core.driver import launch
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access
from tenspan._core.stream import StreamRef
from tenspan.cuda.devices import properties
from tenspan.ops.gpu import kernels, reduction
from tenspan.ops.gpu.layout import (
    Layout,
    Operand,
    axes_of,
    ceil_div,
    locate,
    merged,
    needs_general_kernel,
    split_row,
)
from tenspan.ops.gpu.reduction import COMPARISON, LANES, REPORT, Arithmetic
from tenspan.ops.tally import LISTED_MISMATCHES, ROW_FIGURES, Tally

THREADS = 128
RESIDENT_BLOCKS = 3
FLOAT_PAIRS_PER_LANE = 16
WIDE_PAIRS_PER_LANE = 2
PREFETCH_STEPS = 2  # how far ahead a warp asks for its data; 0 for not at all
PIECE_OVERHEAD = 3  # starting and ending a piece of a row costs about this many steps
MAX_WAVES = 16  # of pieces over the resident warps: this bounds the scratch

_WARPS = THREADS // LANES
_PIECE_BYTES = 128  # a RowPiece of rows.cuh
_OWN_ARGUMENTS = struct.Struct("<QQq")


class _Plan(NamedTuple):
    function: int
    finisher: int
    blocks: int
    rows: int
    pieces_per_row: int
    piece_length: int
    description: bytes


def compare_logits(
    actual: Handle, expected: Handle, atol: float, rtol: float, stream: StreamRef
) -> tuple[Tally, np.ndarray]:
    """The tally, and a record of ROW_FIGURES for each row. Waits for this work alone."""
    actual_position, actual_operand = locate(actual)
    expected_position, expected_operand = locate(expected)
    arithmetic = reduction.arithmetic_for(actual.dtype, expected.dtype)
    plan = _plan(stream.device.index, actual.shape, actual_operand, expected_operand, arithmetic)

    warps = plan.blocks * _WARPS
    split_rows = plan.rows if plan.pieces_per_row > 1 else 0
    scratch_bytes = warps * REPORT.size + split_rows * plan.pieces_per_row * _PIECE_BYTES
    scratch = empty(scratch_bytes, dtype.uint8, device=stream.device, stream=stream)
    result = empty(REPORT.size + plan.rows * ROW_FIGURES.itemsize, dtype.uint8, device="pinned")
    pieces, records = scratch.ptr + warps * REPORT.size, result.ptr + REPORT.size

    arguments = (
        _OWN_ARGUMENTS.pack(records, pieces, plan.piece_length)
        + COMPARISON.pack(actual_position, expected_position, 0, atol, rtol, False, scratch.ptr)
        + plan.description
    )
    split = reduction.SplitRows(records, pieces, split_rows, plan.pieces_per_row)
    with Queued(stream, reads=(actual, expected), writes=(scratch, result)):
        launch(plan.function, plan.blocks, THREADS, 0, stream.handle, arguments)
        reduction.finish(plan.finisher, stream.handle, result.ptr, scratch.ptr, warps, split)
    host_access(result)
    finished = memoryview(result)
    # A copy, so that a kept report holds no pinned memory. As bytes, since records copy slowly.
    rows = np.frombuffer(finished, np.uint8, offset=REPORT.size).copy().view(ROW_FIGURES)
    return reduction.read_tally(finished), rows


@lru_cache(kernels.PLANS_KEPT)
def _plan(
    gpu: int, shape: tuple[int, ...], actual: Operand, expected: Operand, arithmetic: Arithmetic
) -> _Plan:
    row, outer = split_row(axes_of(shape, actual, expected))
    outer = merged(outer)
    general = needs_general_kernel(shape, actual, expected)
    if general:
        reading = reduction.general_reading(arithmetic)
    else:
        most = FLOAT_PAIRS_PER_LANE if arithmetic == Arithmetic.FLOAT else WIDE_PAIRS_PER_LANE
        enough_for_row = 1 << (ceil_div(row.size, LANES) - 1).bit_length()
        pairs = min(most, enough_for_row)
        reading = reduction.specialised_reading(actual, expected, arithmetic, row, outer, pairs)

    rows = prod(axis.size for axis in outer)
    resident = properties(gpu).multiprocessors * RESIDENT_BLOCKS
    stretch = LANES * reading.GROUP * reading.UNROLL
    piece_length = stretch * _steps_per_piece(rows, ceil_div(row.size, stretch), resident * _WARPS)
    layout = Layout(row, outer, ceil_div(row.size, piece_length))
    function = kernels.load(
        "logits",
        gpu,
        **reading._asdict(),
        OUTER_AXES=layout.room(general=True),  # rows are found too seldom to specialise for one
        THREADS=THREADS,
        RESIDENT_BLOCKS=RESIDENT_BLOCKS,
        PREFETCH_STEPS=PREFETCH_STEPS,
        LISTED=LISTED_MISMATCHES,
    )
    return _Plan(
        function,
        reduction.finisher(gpu),
        min(ceil_div(layout.spans, _WARPS), resident),
        rows,
        layout.spans_per_row,
        piece_length,
        struct.pack("<ii", actual.code, expected.code) + layout.pack(general=True),
    )


def _steps_per_piece(rows: int, steps_per_row: int, warps: int) -> int:
    """The cut of the rows that lets the busiest warp finish soonest."""

    def duration(steps: int) -> int:
        waves = ceil_div(rows * ceil_div(steps_per_row, steps), warps)
        return waves * (steps + PIECE_OVERHEAD)

    cuts = (max(waves * warps // rows, 1) for waves in range(1, MAX_WAVES + 1))
    return min((ceil_div(steps_per_row, pieces) for pieces in cuts), key=duration)
