"""Describing tensors to the kernels: the Python side of layout.cuh and access.cuh."""

import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

from tenspan._core import dtype

ANY_TYPE = 0
VECTOR_BITS = 128
# Up to this many elements, one general kernel serves all dtypes and layouts: a specialised one
# would save a few microseconds and cost a compilation.
GENERAL_LIMIT = 1 << 17
# A row that does not divide into aligned groups must hold this many, or smaller groups are faster.
RAGGED_ROW_GROUPS = 8

_USUAL_AXES, _ALL_AXES = 4, 64
_PLAIN_CODES = {
    plain.bits: plain.onnx
    for plain in (
        dtype.uint4,
        dtype.uint8,
        dtype.uint16,
        dtype.uint32,
        dtype.uint64,
        dtype.complex128,
    )
}

Strides = tuple[int, int, int]


class Access(IntEnum):
    """How the elements of a group lie in memory."""

    STRIDED = 0
    SHIFTED = 1
    ALIGNED = 2


class Operand(NamedTuple):
    """All that a plan may know of a tensor but its shape. Plans are cached by these."""

    code: int  # the dtype's
    bits: int
    strides: tuple[int, ...]  # in elements
    phase: int  # as much of the first element's position as decides alignment

    @property
    def unit(self) -> int:
        """An element's size, in positions."""
        return max(self.bits // 8, 1)

    @property
    def is_aligned(self) -> bool:
        """Whether the GPU can load an element in one piece."""
        return self.phase % self.unit == 0


class Axis(NamedTuple):
    """An axis, with the stride of each of the three things that a layout follows."""

    size: int
    strides: Strides


def as_plain_bits(operand: Operand) -> Operand:
    """For work that only moves bits, so that dtypes of one width share a kernel."""
    return Operand(_PLAIN_CODES[operand.bits], *operand[1:])


def needs_general_kernel(shape: Sequence[int], first: Operand, second: Operand) -> bool:
    return prod(shape) <= GENERAL_LIMIT or not (first.is_aligned and second.is_aligned)


def axes_of(shape: Sequence[int], first: Operand, second: Operand) -> list[Axis]:
    """The axes from last to first, with strides in positions, and the flat index as the third."""
    axes = []
    index_stride = 1
    for size, one, other in reversed(list(zip(shape, first.strides, second.strides, strict=True))):
        axes.append(Axis(size, (one * first.unit, other * second.unit, index_stride)))
        index_stride *= size
    return axes


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk, fastest axis first, in as few axes as possible."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and axis.strides == scaled(result[-1].strides, result[-1].size):
            result[-1] = Axis(result[-1].size * axis.size, result[-1].strides)
        else:
            result.append(axis)
    return result


def split_row(axes: list[Axis]) -> tuple[Axis, list[Axis]]:
    """The fastest axis, and the others."""
    return (axes[0], axes[1:]) if axes else (Axis(1, (0, 0, 0)), [])


def scaled(strides: Strides, by: int) -> Strides:
    return strides[0] * by, strides[1] * by, strides[2] * by


def access(operand: Operand, track: int, row: Axis, outer: Sequence[Axis], group: int) -> Access:
    """How groups lie that are counted from the start of each row."""
    if group == 1 or row.strides[track] != operand.unit:
        return Access.STRIDED
    starts = (operand.phase, *(axis.strides[track] for axis in outer))
    if all(start % (group * operand.unit) == 0 for start in starts):
        return Access.ALIGNED
    return Access.SHIFTED


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


class Layout(NamedTuple):
    """Rows, each cut into equal spans."""

    row: Axis
    outer: Sequence[Axis]
    spans_per_row: int

    @property
    def spans(self) -> int:
        return self.spans_per_row * prod(axis.size for axis in self.outer)

    def axis_capacity(self, general: bool) -> int:
        """The OUTER_AXES to build with. Few values, for few builds; small ones launch faster."""
        if len(self.outer) > _USUAL_AXES:
            return _ALL_AXES
        return _USUAL_AXES if len(self.outer) > 1 or general else len(self.outer)

    def pack(self, general: bool) -> bytes:
        head = struct.pack("<Qqq", self.spans, self.row.size, len(self.outer))
        row = _pack_axis(Axis(self.spans_per_row, self.row.strides))
        outer = b"".join(map(_pack_axis, self.outer))
        return head + row + outer.ljust(len(row) * max(self.axis_capacity(general), 1), b"\0")


def _pack_axis(axis: Axis) -> bytes:
    shift = (axis.size - 1).bit_length()
    reciprocal = ceil_div(1 << 63 + shift, axis.size)
    return struct.pack("<3Q3q", axis.size, reciprocal, shift, *axis.strides)
