"""Planning a tiled copy or cast, for tensors whose fastest axes differ: transpose.cu."""

import struct

from tenspan.ops.gpu import kernels
from tenspan.ops.gpu.elementwise import DST, MAX_GROUP, SRC, walk_of
from tenspan.ops.gpu.launching import Kernel
from tenspan.ops.gpu.layout import (
    VECTOR_BITS,
    Access,
    Axis,
    Layout,
    Operand,
    access,
    ceil_div,
    needs_general_kernel,
    scaled,
)

THREADS = 256
TILE_WORDS = 4096  # of shared memory, in which an element takes at least one
TILE_SIDE = 64
MIN_FILL = 1 / 3  # matrices that leave tiles emptier are small enough for the cache to gather


def plan(gpu: int, shape: tuple[int, ...], dst: Operand, src: Operand) -> Kernel | None:
    """The launch, or None where tiles would not help."""
    if needs_general_kernel(shape, dst, src) or dst.bits == 4:
        return None
    walk = walk_of(shape, dst, src)
    across = walk.row
    denser = [axis for axis in walk.outer if 0 < abs(axis.strides[SRC]) < abs(across.strides[SRC])]
    if not denser:
        return None
    down = min(denser, key=lambda axis: abs(axis.strides[SRC]))
    others = [axis for axis in walk.outer if axis is not down]

    width, height = _tile_shape(across.size, down.size, TILE_WORDS // ceil_div(dst.bits, 32))
    tiles_down = Axis(ceil_div(down.size, height), scaled((*down.strides[:2], 1), height))
    layout = Layout(across, [tiles_down, *others], ceil_div(across.size, width))
    tiled_area = tiles_down.size * height * layout.spans_per_row * width
    if across.size * down.size < MIN_FILL * tiled_area:
        return None
    limit = min(width * height // THREADS, MAX_GROUP)
    function = kernels.load(
        "transpose",
        gpu,
        DST_TYPE=dst.code,
        SRC_TYPE=src.code,
        DST_GROUP=_group_size(walk.dst, DST, across, walk.outer, min(limit, width)),
        SRC_GROUP=_group_size(walk.src, SRC, down, [across, *others], min(limit, height)),
        TILE_WIDTH=width,
        TILE_HEIGHT=height,
        OUTER_AXES=layout.axis_capacity(general=False),
        THREADS=THREADS,
    )
    head = struct.pack("<iiq3q", dst.code, src.code, down.size, *down.strides)
    blocks = min(layout.spans, kernels.MAX_BLOCKS)
    description = head + layout.pack(general=False)
    return Kernel(function, blocks, THREADS, description, (walk.dst_offset, walk.src_offset))


def _tile_shape(columns: int, rows: int, elements: int) -> tuple[int, int]:
    """Square, unless an axis is short, as an image's three channels are."""
    if columns <= rows:
        width = min(1 << (columns - 1).bit_length(), TILE_SIDE)
        return width, elements // width
    height = min(1 << (rows - 1).bit_length(), TILE_SIDE)
    return elements // height, height


def _group_size(operand: Operand, track: int, row: Axis, outer: list[Axis], limit: int) -> int:
    """The largest group of which every one is aligned and whole."""
    group = min(VECTOR_BITS // operand.bits, limit)
    while group > 1 and (
        row.size % group or access(operand, track, row, outer, group) != Access.ALIGNED
    ):
        group //= 2
    return group
