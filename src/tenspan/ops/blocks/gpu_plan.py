"""Copying scattered blocks on the GPU: by the copy engine where runs are long, else by a kernel."""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

from tenspan._core import dtype
from tenspan._core.allocate import empty
from tenspan._core.driver import launch
from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.blocks.indices import address_bits, merged_runs
from tenspan.ops.blocks.layers import Indices, Layer, Walk
from tenspan.ops.gpu import kernels
from tenspan.ops.gpu.batch import copy_runs, takes_batches
from tenspan.ops.gpu.layout import Axis, Layout, ceil_div

THREADS, UNROLL, LANES = 256, 8, 32
# The threads and the thread blocks that just fill PCIe. More would only queue their stores in the
# memory system, where the model's own loads then wait behind them. A second block would take a
# second multiprocessor from the model.
UPLOAD, DOWNLOAD = (1024, 1), (512, 1)
# From this average size on, the copy engine keeps PCIe full, and takes no multiprocessor.
LONG_RUN_BYTES = 32 << 10
LONG_LONE_RUN_BYTES = 1 << 20  # It needs longer runs where each is a call of its own.

_WIDEST_UNIT = 16
_HEAD = struct.Struct("<QQ")


class Plan(NamedTuple):
    run: Callable[[StreamRef], None]  # queues the copy on a stream
    reads: tuple[Handle, ...] = ()  # what must outlast it


def plan(starts: Indices, group: list[Layer], walk: Walk, stream: StreamRef) -> Plan:
    """`starts` has the destination's and the source's address of each block, layer by layer."""
    from_host, to_host = (t.device.kind == "pinned" for t in (group[0].src, group[0].dst))
    if not walk.axes:
        long = LONG_RUN_BYTES if takes_batches(stream) else LONG_LONE_RUN_BYTES
        most = max(len(starts) * walk.run // long, 1) if from_host or to_host else 1
        if (runs := merged_runs(starts, len(group), walk.run, most)) is not None:
            return Plan(partial(copy_runs, runs))
    shape = UPLOAD if from_host else DOWNLOAD if to_host else (THREADS, kernels.MAX_BLOCKS)
    return _by_kernel(starts, walk, *shape, stream.device.index)


def _by_kernel(starts: Indices, walk: Walk, threads: int, most: int, gpu: int) -> Plan:
    misalignment = address_bits(starts) % _WIDEST_UNIT
    function, spans_per_block, layout = _kernel(walk, misalignment, threads, gpu)
    spans = len(starts) * spans_per_block
    grid = min(ceil_div(spans, threads // LANES), most)
    # Read in place: an upload would queue behind other streams' on the copy engine.
    table = empty(starts.nbytes, dtype.uint8, device="pinned")
    memoryview(table)[:] = starts.data.cast("B")
    arguments = _HEAD.pack(table.ptr, spans) + layout
    return Plan(lambda on: launch(function, grid, threads, 0, on.handle, arguments), (table,))


@lru_cache(kernels.PLANS_KEPT)
def _kernel(walk: Walk, misalignment: int, threads: int, gpu: int) -> tuple[int, int, bytes]:
    sizes = _WIDEST_UNIT | misalignment | walk.run
    for _, to, origin in walk.axes:
        sizes |= to | origin
    unit = sizes & -sizes
    axes = [Axis(extent, (to, origin, 0)) for extent, to, origin in walk.axes]
    if walk.run > unit or not axes:
        axes.insert(0, Axis(walk.run // unit, (unit, unit, 0)))
    units = prod(axis.size for axis in axes)
    layout = Layout(Axis(units, (0, 0, 0)), axes, ceil_div(units, LANES * UNROLL))
    function = kernels.load(
        "blocks",
        gpu,
        THREADS=threads,
        UNROLL=UNROLL,
        OUTER_AXES=layout.axis_capacity(False),
        UNIT_BYTES=unit,
    )
    return function, layout.spans_per_row, layout.pack(False)
