"""Planning and launching the kernels that write each element from one other: elementwise.cuh."""

import struct
from typing import NamedTuple

from tenspan.ops.gpu import kernels
from tenspan.ops.gpu.launching import Kernel
from tenspan.ops.gpu.layout import (
    ANY_TYPE,
    RAGGED_ROW_GROUPS,
    VECTOR_BITS,
    Access,
    Axis,
    Layout,
    Operand,
    access,
    axes_of,
    ceil_div,
    merged,
    needs_general_kernel,
    scaled,
    split_row,
)

DST, SRC = 0, 1
THREADS = 128
MAX_GROUP = 16
UNROLL = 4


class Walk(NamedTuple):
    """The elements in the order of the destination's addresses, from the lowest."""

    dst: Operand
    src: Operand
    dst_offset: int
    src_offset: int
    row: Axis
    outer: list[Axis]


def walk_of(shape: tuple[int, ...], dst: Operand, src: Operand) -> Walk:
    axes = []
    dst_offset = src_offset = 0
    for size, (dst_stride, src_stride, _) in axes_of(shape, dst, src):
        strides = (dst_stride, src_stride, 0)
        if dst_stride <= 0:
            dst_offset += (size - 1) * dst_stride
            src_offset += (size - 1) * src_stride
            strides = scaled(strides, -1)
        if dst_stride != 0:  # of elements that share a place, only the last is written
            axes.append(Axis(size, strides))
    return Walk(
        dst._replace(phase=dst.phase + dst_offset),
        src._replace(phase=src.phase + src_offset),
        dst_offset,
        src_offset,
        *split_row(merged(sorted(axes, key=lambda axis: axis.strides[DST]))),
    )


def plan(name: str, gpu: int, shape: tuple[int, ...], dst: Operand, src: Operand) -> Kernel:
    """The launch of `<name>.cu` for these operands."""
    walk = walk_of(shape, dst, src)
    general = needs_general_kernel(shape, dst, src)
    group = 1 if general else _group_size(walk)
    source_access = _source_access(walk, group)
    unroll = 1 if general else UNROLL * (2 if group == 1 else 1)
    if source_access == Access.SHIFTED:
        unroll //= 2  # each group takes two loads
    lead = _lead(walk, group)
    layout = Layout(walk.row, walk.outer, ceil_div(lead + walk.row.size, group))
    function = kernels.load(
        name,
        gpu,
        DST_TYPE=ANY_TYPE if general else dst.code,
        SRC_TYPE=ANY_TYPE if general else src.code,
        SRC_ACCESS=source_access,
        GROUP=group,
        UNROLL=unroll,
        OUTER_AXES=layout.axis_capacity(general),
        THREADS=THREADS,
    )
    blocks, threads = min(ceil_div(layout.spans, THREADS * unroll), kernels.MAX_BLOCKS), THREADS
    if dst.bits == 4 and _interleaves(walk):
        blocks = threads = 1  # nibbles of one byte are far apart in the walk: threads would race
    description = struct.pack("<ii", dst.code, src.code) + layout.pack(general)
    return Kernel(function, blocks, threads, description, (walk.dst_offset, walk.src_offset))


def _group_size(walk: Walk) -> int:
    if walk.row.strides[DST] != walk.dst.unit:
        return 1
    group = min(VECTOR_BITS // max(walk.dst.bits, walk.src.bits), MAX_GROUP)
    while group > 1 and walk.row.size < RAGGED_ROW_GROUPS * group and _is_ragged(walk, group):
        group //= 2
    return group


def _is_ragged(walk: Walk, group: int) -> bool:
    if walk.row.size % group or _lead(walk, group):
        return True
    return _source_access(walk, group) == Access.SHIFTED


def _rows_align_alike(walk: Walk, group: int) -> bool:
    return all(axis.strides[DST] % (group * walk.dst.unit) == 0 for axis in walk.outer)


def _lead(walk: Walk, group: int) -> int:
    """The most columns by which a row's first aligned group starts before the row."""
    return walk.dst.phase // walk.dst.unit % group if _rows_align_alike(walk, group) else group - 1


def _source_access(walk: Walk, group: int) -> Access:
    """Groups are cut where the destination is aligned: the source's place beside it counts."""
    dst, src = walk.dst, walk.src

    def relative(dst_positions: int, src_positions: int) -> int:
        return src_positions - dst_positions // dst.unit * src.unit

    outer = [Axis(size, (0, relative(one, other), 0)) for size, (one, other, _) in walk.outer]
    return access(src._replace(phase=relative(dst.phase, src.phase)), SRC, walk.row, outer, group)


def _interleaves(walk: Walk) -> bool:
    """Whether an axis steps into the run of the faster ones, as only hand-made strides do."""
    reach = 0
    for size, strides in (walk.row, *walk.outer):
        if size > 1 and strides[DST] <= reach:
            return True
        reach += (size - 1) * strides[DST]
    return False
