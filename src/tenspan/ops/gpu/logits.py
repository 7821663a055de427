"""Comparing rows of logits on the GPU."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tenspan._core import dtype
from tenspan._core.allocate import empty
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access
from tenspan._core.stream import StreamRef
from tenspan.cuda.devices import properties
from tenspan.ops.cpu.kernels import convert as convert_on_cpu
from tenspan.ops.gpu import kernels, reduction
from tenspan.ops.gpu.launching import Kernel, Plans
from tenspan.ops.gpu.layout import (
    VECTOR_BITS,
    Layout,
    Operand,
    axes_of,
    ceil_div,
    merged,
    needs_general_kernel,
    split_row,
)
from tenspan.ops.gpu.reduction import COMPARISON, HUGE_RTOL, LANES, REPORT, Arithmetic
from tenspan.ops.pieces import one_ahead, pieces
from tenspan.ops.tally import LISTED_MISMATCHES, ROW_METRICS, Tally, merge

THREADS = 128
RESIDENT_BLOCKS = 4
FLOAT_PAIRS_PER_LANE = 16
WIDE_PAIRS_PER_LANE = 2
PREFETCH_STEPS = 2  # how far ahead a warp asks for its data; 0 for not at all
PIECE_OVERHEAD = 3  # starting and ending a piece of a row costs about this many steps
MAX_WAVES = 16  # of pieces over the resident warps: this bounds the scratch
FEW_ROWS = 1 << 14  # whose records one thread copies to fresh pages soon enough
ROWS_AT_ONCE = 1 << 16  # this bounds the pinned memory

_WARPS = THREADS // LANES
_MAX_STEPS = 1 << 20  # in a piece, whose tokens are counted in 32 bits
_PIECE_BYTES = 128  # a RowPiece of rows.cuh
_FIELD_BYTES = 8  # in a record
_OWN_ARGUMENTS = struct.Struct("<QQQQq")


class _Plan(NamedTuple):
    kernel: Kernel
    rows: int
    pieces_per_row: int
    piece_length: int


def compare_logits(
    actual: Handle, expected: Handle, atol: float, rtol: float, record: np.dtype, stream: StreamRef
) -> tuple[Tally, np.ndarray]:
    """The tally, and a `record` for each row. Waits for this work alone."""
    arithmetic = reduction.arithmetic_for(actual.dtype, expected.dtype, rtol > HUGE_RTOL)

    def queue(*sides: Handle) -> tuple[Handle, Handle]:
        plan, at_actual, at_expected = _plans.find(sides[0], sides[1], stream, arithmetic)
        return _queue(plan, sides, (at_actual, at_expected, 0), atol, rtol, record, stream)

    *leading, columns = actual.shape
    rows = math.prod(leading)
    if rows <= FEW_ROWS:
        result, _scratch = queue(actual, expected)
        records = _records(result, record)
        return reduction.read_tally(memoryview(result)), records

    # Pooled pages, and threads to fill them while the GPU works on the next rows.
    all_records = empty(rows * record.itemsize, dtype.uint8)
    runs = (
        (first, *queue(actual._select(key), expected._select(key)))
        for first, key in pieces(tuple(leading), ROWS_AT_ONCE)
    )
    tallies = []
    for first, result, _scratch in one_ahead(runs):
        host_access(result)
        part = result[REPORT.size :]
        convert_on_cpu(all_records[first * record.itemsize :][: part.size], part, False)
        tallies.append((reduction.read_tally(memoryview(result)), (first * columns).__add__))
    return merge(tallies), np.frombuffer(memoryview(all_records), record)


def queue_rows(
    pairs: Sequence[tuple[Handle, Handle]], atol: float, rtol: float, stream: StreamRef
) -> Callable[[], np.ndarray]:
    """Starts one kernel on many pairs of matrices. The function waits for their ROW_METRICS.

    The pairs must agree in their dtypes, of 8 bits or more, and in their last axes.
    """
    sides = pairs[0]
    counts = np.array([len(actual) for actual, _ in pairs])
    rows = int(counts.sum())
    table = empty((rows, 2), dtype.int64, device="pinned")
    row_starts = np.frombuffer(memoryview(table), np.int64).reshape(rows, 2)
    row_in_pair = np.arange(rows) - np.repeat(counts.cumsum() - counts, counts)
    operands = []
    for side, t in enumerate(sides):
        firsts = np.repeat([pair[side].ptr for pair in pairs], counts)
        steps = np.repeat([pair[side].strides[0] for pair in pairs], counts) * (t.dtype.bits // 8)
        row_starts[:, side] = starts = firsts + row_in_pair * steps
        worst_phase = int(np.bitwise_or.reduce(starts)) % (VECTOR_BITS // 8)
        operands.append(Operand(t.dtype.onnx, t.dtype.bits, (0, t.strides[1]), worst_phase))
    del row_starts  # while this export lives, queuing the kernel would wait for it to finish
    arithmetic = reduction.arithmetic_for(sides[0].dtype, sides[1].dtype, rtol > HUGE_RTOL)
    plan = _plan_of_table(stream.device.index, (rows, sides[0].shape[1]), *operands, arithmetic)
    reads = [table, *itertools.chain.from_iterable(pairs)]
    held = *_queue(plan, reads, (0, 0, table.ptr), atol, rtol, ROW_METRICS, stream), table
    return lambda: _records(held[0], ROW_METRICS)


def _queue(
    plan: _Plan,
    reads: Sequence[Handle],
    positions: tuple[int, int, int],
    atol: float,
    rtol: float,
    record: np.dtype,
    stream: StreamRef,
) -> tuple[Handle, Handle]:
    """The result and the scratch, which is cheaper to drop once it is idle.

    `positions` has those of both first elements, or else the address of each row's.
    """
    reduction.require_eager(stream)
    at_actual, at_expected, row_starts = positions
    kernel, rows, pieces_per_row, piece_length = plan
    split_rows = rows if pieces_per_row > 1 else 0
    reports_bytes = kernel.blocks * REPORT.size
    scratch_bytes = reports_bytes + split_rows * pieces_per_row * _PIECE_BYTES
    scratch = empty(scratch_bytes, dtype.uint8, device=stream.device, stream=stream)
    result = empty(REPORT.size + rows * record.itemsize, dtype.uint8, device="pinned")

    reports, records = scratch.ptr, (result.ptr + REPORT.size, record.itemsize // _FIELD_BYTES)
    row_pieces = reports + reports_bytes
    own = _OWN_ARGUMENTS.pack(*records, row_pieces, row_starts, piece_length)
    own += COMPARISON.pack(atol, rtol, False, reports)
    with Queued(stream, reads, (scratch, result)):
        kernel.queue(own, at_actual, at_expected, stream)
        split = *records, row_pieces, split_rows, pieces_per_row
        reduction.finish(stream, result.ptr, reports, kernel.blocks, split)
    return result, scratch


def _records(result: Handle, record: np.dtype) -> np.ndarray:
    """A copy, so that a kept report holds no pinned memory."""
    host_access(result)
    return np.frombuffer(bytearray(memoryview(result)[REPORT.size :]), record)


def _plan(
    gpu: int, shape: tuple[int, ...], actual: Operand, expected: Operand, variant: int
) -> _Plan:
    arithmetic = Arithmetic(variant)
    row, outer = split_row(axes_of(shape, actual, expected))
    outer = merged(outer)
    general = needs_general_kernel(shape, actual, expected)
    if general:
        reading = reduction.general_reading(arithmetic)
    else:
        limit = FLOAT_PAIRS_PER_LANE if arithmetic == Arithmetic.FLOAT else WIDE_PAIRS_PER_LANE
        enough_for_row = 1 << (ceil_div(row.size, LANES) - 1).bit_length()
        pairs = min(limit, enough_for_row)
        reading = reduction.specialised_reading(actual, expected, arithmetic, row, outer, pairs)

    rows = math.prod(axis.size for axis in outer)
    resident = properties(gpu).multiprocessors * RESIDENT_BLOCKS
    stretch = LANES * reading.GROUP * reading.UNROLL
    piece_length = stretch * _steps_per_piece(rows, ceil_div(row.size, stretch), resident * _WARPS)
    layout = Layout(row, outer, ceil_div(row.size, piece_length))
    function = kernels.load(
        "logits",
        gpu,
        **reading._asdict(),
        OUTER_AXES=layout.axis_capacity(
            general=True
        ),  # rows are found too seldom to specialise for one
        THREADS=THREADS,
        RESIDENT_BLOCKS=RESIDENT_BLOCKS,
        PREFETCH_STEPS=PREFETCH_STEPS,
        LISTED=LISTED_MISMATCHES,
    )
    blocks = min(ceil_div(layout.spans, _WARPS), resident)
    description = struct.pack("<ii", actual.code, expected.code) + layout.pack(general=True)
    kernel = Kernel(function, blocks, THREADS, description)
    return _Plan(kernel, rows, layout.spans_per_row, piece_length)


def _steps_per_piece(rows: int, steps_per_row: int, warps: int) -> int:
    """The cut of the rows that lets the busiest warp finish soonest."""

    def duration(steps: int) -> int:
        waves = ceil_div(rows * ceil_div(steps_per_row, steps), warps)
        return waves * (steps + PIECE_OVERHEAD)

    fewest = ceil_div(steps_per_row, _MAX_STEPS)
    cuts = (max(waves * warps // rows, fewest) for waves in range(1, MAX_WAVES + 1))
    return min((ceil_div(steps_per_row, cut) for cut in cuts), key=duration)


_plans = Plans(_plan)
_plan_of_table = functools.lru_cache(kernels.PLANS_KEPT)(_plan)
