"""Refusing a copy whose result would depend on the order of its blocks."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tenspan._core.handle import Handle
from tenspan.ops.blocks.indices import first_repeat
from tenspan.ops.blocks.layers import Indices, Layer

_REMEDY = "give each destination block memory of its own, or copy in two calls"


def require_apart(layers: Sequence[Layer], dst_index: Indices, src_index: Indices) -> None:
    """Exact, for any views of the same memory. Tensors that lie apart cost next to nothing."""
    if (repeat := first_repeat(dst_index)) is not None:
        raise ValueError(f"dst_index repeats block {repeat}; {_REMEDY}")
    same_pools = []
    for written, read in _neighbourhoods(layers):
        if len(written) > 1 or _may_overlap_itself(written[0].shape, written[0].strides):
            _compare_runs(written, read, dst_index, src_index)
        elif all(_has_same_blocks(written[0], t) for t in read):
            same_pools += read
        else:
            _compare_runs(written, read, dst_index, src_index)
    if same_pools and (common := dst_index[np.isin(dst_index, src_index)]).size:
        raise ValueError(f"block {common[0]} is both a destination and a source; {_REMEDY}")


def _neighbourhoods(layers: Sequence[Layer]) -> list[tuple[list[Handle], list[Handle]]]:
    """The destinations and the sources of each chain of tensors whose spans meet."""
    tensors = [(t._span, side, t) for layer in layers for side, t in enumerate(layer)]
    chains: list[tuple[list[Handle], list[Handle]]] = []
    reach = 0
    for (start, stop), side, t in sorted(tensors, key=lambda entry: entry[0]):
        if start >= reach:
            chains.append(([], []))
        chains[-1][side].append(t)
        reach = max(reach, stop)
    return [chain for chain in chains if chain[0]]


@lru_cache(256)
def _may_overlap_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 1
    for step, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and step < reach:
            return True
        reach += step * (extent - 1)
    return False


def _has_same_blocks(one: Handle, other: Handle) -> bool:
    return (one.ptr, one.dtype, one.shape, one.strides) == (
        other.ptr,
        other.dtype,
        other.shape,
        other.strides,
    )


def _compare_runs(
    written: list[Handle], read: list[Handle], dst_index: Indices, src_index: Indices
) -> None:
    # Runs that are apart are in the same order by their starts and by their stops.
    starts, stops = np.sort(np.hstack([_runs(t, dst_index) for t in written]))
    if (starts[1:] < stops[:-1]).any():
        raise ValueError(f"two destinations are the same memory; {_REMEDY}")
    for t in read:
        first, last = _runs(t, src_index)
        if (np.searchsorted(stops, first, "right") < np.searchsorted(starts, last)).any():
            raise ValueError(f"a destination's memory is also a source block's; {_REMEDY}")


def _runs(t: Handle, index: Indices) -> Indices:
    """The starts and the stops, in half bytes, of the unbroken runs of these blocks."""
    run = unit = t.dtype.bits // 4
    starts = 2 * t.ptr + t._nibble + index * (t.strides[0] * unit)
    for step, extent in sorted(zip(t.strides[1:], t.shape[1:], strict=True)):
        if step * unit == run:
            run *= extent
        else:
            starts = np.add.outer(starts, np.arange(extent) * (step * unit)).ravel()
    return np.stack([starts, starts + run])
