"""Bringing the far side of a comparison to the GPU that makes it, a small piece at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tenspan._core.allocate import empty
from tenspan._core.device import Device
from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.copy import copy_into
from tenspan.ops.pieces import pieces

PIECE_BYTES = 8 << 20


class Piece(NamedTuple):
    """The same run of flat indices from both sides, where the GPU can read them."""

    actual: Handle
    expected: Handle
    place: Callable[[int], int]  # from a flat index of the piece to that of the whole


def readable_pieces(
    actual: Handle, expected: Handle, stream: StreamRef, *, whole_rows: bool = False
) -> Iterator[Piece]:
    """Both tensors, in row-major order. A piece is overwritten by the next.

    The GPU is that of the first side that is on one, so at most one side is out of its reach.
    """
    sides = (actual, expected)
    gpu = next((t.device for t in sides if t.device.kind == "cuda"), actual.device)
    far = next((t for t in sides if not _is_readable(t, gpu)), None)
    if far is None:
        yield Piece(actual, expected, (0).__add__)
        return

    shape, row = (far.shape[:-1], far.shape[-1]) if whole_rows else (far.shape, 1)
    most = min(max(PIECE_BYTES * 8 // (far.dtype.bits * row), 1), math.prod(shape))
    buffer = empty(most * row, far.dtype, device=gpu, stream=stream)

    def fetch(t: Handle, key: object) -> Handle:
        part = t._select(key)
        if t is not far:
            return part
        near = buffer[: part.size].reshape(part.shape)
        copy_into(near, part, stream=stream)
        return near

    for start, key in pieces(shape, most):
        yield Piece(fetch(actual, key), fetch(expected, key), (start * row).__add__)


def _is_readable(t: Handle, gpu: Device) -> bool:
    return t.device.kind in ("pinned", "managed") or t.device == gpu
