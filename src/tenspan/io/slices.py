"""Where the elements of `tensor[index]` lie in a file, and what they are to be read into."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan.io.entry import Entry, about

# These are a descriptor, an offset, a run's bytes, the number of runs, their stride, an address.
Range = tuple[int, int, int, int, int, int]
MAX_COVERED_BYTES = 4 << 10


class Slice(NamedTuple):
    """`view` has the shape and strides of `tensor[index]`, and no memory that may be read.

    Its distance from `origin` is that of its first element from the tensor's.
    """

    entry: Entry
    key: object
    view: Handle
    origin: int

    @property
    def is_plain(self) -> bool:
        """Whether any part of it can be read without the rest."""
        return self.entry.plain_offset() is not None and self.view.dtype.bits >= 8

    def ranges(self, view: Handle, address: int) -> Iterator[Range]:
        """What to read to lay `view`, a part of this one without negative strides, at `address`."""
        width = view.dtype.bits // 8
        axes = [(width, 1)]  # Each has a length and a stride in bytes, and the first is the run.
        for length, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
            if stride * width == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * length, axes[-1][1]
            elif length > 1:
                axes.append((length, stride * width))
        run, (count, step) = axes[0][0], axes[1] if axes[1:] else (1, axes[0][0])
        first = (self.entry.offset or 0) + view.ptr - self.origin
        outer = (range(0, length * stride, stride) for length, stride in reversed(axes[2:]))
        for number, offsets in enumerate(itertools.product(*outer)):
            to = address + number * run * count
            yield self.entry.file.descriptor, first + sum(offsets), run, count, step, to


def sliced(entry: Entry, index: object) -> Slice:
    anchor = _anchor(entry.required_dtype())
    lengths = [1, *(max(length, 1) for length in entry.shape[:0:-1])][: len(entry.shape)]
    strides = tuple(itertools.accumulate(lengths, operator.mul))[::-1]
    try:
        view = anchor._restride(entry.shape, strides)._select(index)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(about(entry.name, f"{error} (its shape is {entry.shape})")) from None
    return Slice(entry, index, view, anchor.ptr)


@functools.cache
def _anchor(dtype: DType) -> Handle:
    return empty(1, dtype)


def covering(view: Handle) -> tuple[Handle, tuple[int, ...]]:
    """What to read for `view`, and the strides by which its last axes lie in the last one of that.

    Where several short axes have gaps, reading through them is far quicker than reading each run.
    """
    axis, span, gaps = view.ndim, 1, 0
    for length, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        wider = span + (length - 1) * stride
        if wider * view.dtype.bits > 8 * MAX_COVERED_BYTES:
            break
        axis, span, gaps = axis - 1, wider, gaps + (length > 1 and stride != span)
    outer_rows = math.prod(view.shape[:axis])
    if not gaps or outer_rows == 1:
        return view, ()
    cover = view._restride((*view.shape[:axis], span), (*view.strides[:axis], 1))
    return cover, view.strides[axis:]


def ascending(view: Handle, destination: Handle) -> tuple[Handle, Handle]:
    """Both, reversed along the axes on which the file would be read backwards."""
    if all(stride >= 0 for stride in view.strides):
        return view, destination
    key = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in view.strides)
    return view._select(key), destination._select(key)
