"""Copies that need a stop on the way: pageable memory to and from a GPU, and GPU to GPU.

Pageable memory goes through a small ring of pinned pieces. The CPU's threads fill or drain one
piece, casting and gathering as they go, while the link moves another.
"""

import functools
from collections import deque
from collections.abc import Iterator

from tenspan._core.allocate import empty
from tenspan._core.errors import DeviceError
from tenspan._core.handle import Handle
from tenspan._core.mark import mark_queued
from tenspan._core.ordering import Queued, stream_for
from tenspan._core.retire import collect
from tenspan._core.stream import StreamRef, as_stream
from tenspan.cuda.devices import primary_context
from tenspan.cuda.extra import call
from tenspan.memory.pools import Pool
from tenspan.ops.direct import copy_on_cpu, copy_on_gpu, is_whole_bytes
from tenspan.ops.pieces import pieces

PIECE_BYTES = 32 << 20
RING_LENGTH = 3
# Uploads return before the link has caught up. Past this backlog, they wait for their stream.
BACKLOG_BYTES = 256 << 20


@functools.cache
def staging_pool() -> Pool:
    return Pool("pinned", cache_limit=2 * BACKLOG_BYTES)


def _stages(gpu_side: Handle, stream: StreamRef) -> Iterator[tuple[tuple[slice, ...], Handle]]:
    """The key of each piece, with the ring's next pinned buffer in that piece's shape."""
    if stream._capturing:
        raise DeviceError(
            "a copy to or from pageable memory cannot be captured in a graph; use a pinned tensor"
        )
    most = min(PIECE_BYTES * 8 // gpu_side.dtype.bits, gpu_side.size)
    ring: list[Handle] = []
    for number, (_, key) in enumerate(pieces(gpu_side.shape, most)):
        if number < RING_LENGTH:
            ring.append(empty(most, gpu_side.dtype, pool=staging_pool()))
        piece = gpu_side._select(key)
        yield key, ring[number % RING_LENGTH][: piece.size].reshape(piece.shape)


def upload(dst: Handle, src: Handle, saturate: bool, stream: StreamRef) -> None:
    if staging_pool()._used > BACKLOG_BYTES:
        collect()
        if staging_pool()._used > BACKLOG_BYTES and (mark := mark_queued(stream)):
            mark.wait()
    for key, stage in _stages(dst, stream):
        copy_on_cpu(stage, src._select(key), saturate)
        copy_on_gpu(dst._select(key), stage, False, stream)


def download(dst: Handle, src: Handle, saturate: bool, stream: StreamRef) -> None:
    in_flight: deque[tuple[Handle, Handle]] = deque()
    for key, stage in _stages(src, stream):
        copy_on_gpu(stage, src._select(key), False, stream)
        in_flight.append((dst._select(key), stage))
        if len(in_flight) == RING_LENGTH:
            copy_on_cpu(*in_flight.popleft(), saturate)
    for piece, stage in in_flight:
        copy_on_cpu(piece, stage, saturate)


def between_gpus(dst: Handle, src: Handle, saturate: bool, spec: object) -> None:
    """A peer copy of whole bytes, gathered before and scattered after as needed.

    Kernels cannot count on reaching another GPU's memory, but the driver's copy always can.
    """
    stream = stream_for(None, dst) if spec is None else as_stream(spec)
    sent = src
    if not is_whole_bytes(src):
        sent = empty(src.shape, src.dtype, device=src.device)
        copy_on_gpu(sent, src, False, on_gpu_of(src, stream))
    as_is = dst.dtype is src.dtype and not saturate and is_whole_bytes(dst)
    received = dst if as_is else empty(src.shape, src.dtype, device=dst.device)
    with Queued(stream, reads=(sent,), writes=(received,)):
        call(
            "cuMemcpyPeerAsync",
            received.ptr,
            primary_context(dst.device.index),
            sent.ptr,
            primary_context(src.device.index),
            sent.nbytes,
            stream.handle,
        )
    if not as_is:
        copy_on_gpu(dst, received, saturate, on_gpu_of(dst, stream))


def on_gpu_of(t: Handle, stream: StreamRef) -> StreamRef:
    return stream if stream.device == t.device else stream_for(None, t)
