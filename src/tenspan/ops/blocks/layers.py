"""What `copy_blocks` is given, checked and described."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenspan._core.handle import Handle
from tenspan.ops.blocks.indices import plain_indices
from tenspan.ops.copy import require_writable

Indices = NDArray[np.int64]


class Layer(NamedTuple):
    """Two tensors whose first axes count blocks."""

    dst: Handle
    src: Handle


def pair_up(dst: Sequence[Handle], src: Sequence[Handle], axis: int) -> list[Layer]:
    if len(dst) != len(src):
        raise ValueError(f"dst has {len(dst)} layers but src has {len(src)}; pass as many of each")
    layers = []
    for number, pair in enumerate(zip(dst, src, strict=True)):
        to, origin = _blocks_first(pair[0], axis), _blocks_first(pair[1], axis)
        require_writable(to)
        if to.dtype is not origin.dtype or to.shape[1:] != origin.shape[1:]:
            raise ValueError(
                f"cannot copy {origin.dtype} blocks of shape {origin.shape[1:]} into {to.dtype} "
                f"blocks of shape {to.shape[1:]} (layer {number}, axis={axis}); nothing is cast "
                "or broadcast, so make the two alike"
            )
        to._storage.validate()
        origin._storage.validate()
        layers.append(Layer(to, origin))
    return layers


def _blocks_first(t: Handle, axis: int) -> Handle:
    rank = t.ndim
    if not -rank <= operator.index(axis) < rank:
        raise np.exceptions.AxisError(axis, rank, f"no blocks to copy in shape {t.shape}")
    axis %= rank
    return t.permute(axis, *range(axis), *range(axis + 1, rank)) if axis else t


def checked_indices(given: object, blocks: int, name: str) -> Indices:
    """A private copy, so that no other thread can change an index after its check."""
    if (plain := plain_indices(given, blocks)) is not None:
        return plain
    index = np.array(given)
    if index.ndim != 1:
        raise ValueError(f"{name} must be a flat sequence of integers, not of shape {index.shape}")
    if index.size == 0:
        return index.astype(np.int64)
    if index.dtype.kind not in "iu":
        # NumPy turns integers that fit no single type into floats or objects.
        index = np.array(given, object)
        if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in index):
            raise TypeError(f"{name} must hold integers, not {np.array(given).dtype} values")
    if index.min() < 0 or index.max() >= blocks:
        place = int(np.argmax((index < 0) | (index >= blocks)))
        raise IndexError(
            f"{name}[{place}] is {index[place]}, but there are {blocks} blocks, counted from 0"
        )
    return index.astype(np.int64, copy=False)


class Walk(NamedTuple):
    """A block as runs of `run` bytes, along axes of (length, dst and src stride), fastest first."""

    run: int
    axes: tuple[tuple[int, int, int], ...]
    dst_stride: int  # from one block to the next
    src_stride: int


def walk_of(layer: Layer) -> Walk | None:
    """None for 4-bit blocks that share bytes with their neighbours."""
    dst, src = layer
    if dst._nibble or src._nibble:
        return None
    return _walk(dst.shape[1:], dst.strides, src.strides, dst.dtype.bits)


@lru_cache(256)
def _walk(
    block: tuple[int, ...], dst: tuple[int, ...], src: tuple[int, ...], bits: int
) -> Walk | None:
    axes = [(bits, 1, 1)]  # in bits for now; the first is the run
    spread = zip(block, (step * bits for step in dst[1:]), (s * bits for s in src[1:]), strict=True)
    for extent, to, origin in sorted(spread, key=lambda axis: abs(axis[1])):
        inner, inner_to, inner_origin = axes[-1]
        if (to, origin) == (inner * inner_to, inner * inner_origin):
            axes[-1] = (inner * extent, inner_to, inner_origin)
        elif extent > 1:
            axes.append((extent, to, origin))
    (run, _, _), *outer = axes
    steps = dst[0] * bits, src[0] * bits
    if any(size % 8 for size in (run, *steps, *(step for axis in outer for step in axis[1:]))):
        return None
    in_bytes = tuple((extent, to // 8, origin // 8) for extent, to, origin in outer)
    return Walk(run // 8, in_bytes, steps[0] // 8, steps[1] // 8)
