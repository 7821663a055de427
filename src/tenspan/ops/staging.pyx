"""The pinned memory in which data stops between a GPU and pageable memory or a file.

The CPU fills or drains one piece while the link moves another. Stages are ordinary tensors, so the
stream rules say when each may be touched, and their pool lends one again only when it is idle.
"""

from libc.stdint cimport int64_t

from tenspan._core.geometry cimport bytes_for
from tenspan._core.pool cimport BlockPool
from tenspan.ops.slots cimport free_slot

import functools
import math

from tenspan._core.allocate import empty
from tenspan._core.errors import DeviceError
from tenspan._core.mark import mark_queued
from tenspan._core.retire import collect
from tenspan.memory.pools import Pool

# Nothing overlaps the first piece or the last, but the threads must meet after each, and only one
# can fault in each huge page of a new array.
PIECE_BYTES = 32 << 20
RING_LENGTH = 3
# Uploads return before the link has caught up. Past this backlog, they wait for their stream.
BACKLOG_BYTES = 256 << 20

cdef enum:
    SMALLEST_BLOCK = 4096


@functools.cache
def pool():
    return Pool("pinned", cache_limit=2 * BACKLOG_BYTES)


cdef int refuse_capture(stream) except -1:
    if stream._capturing:
        raise DeviceError(
            "a copy to or from pageable memory or a file cannot be captured in a graph; "
            "use a pinned tensor"
        )
    return 0


cdef BlockPool pool_with_room(stream):
    cdef BlockPool stages = pool()
    cdef int64_t most = BACKLOG_BYTES
    if stages._used > most:
        collect()
        if stages._used > most and (mark := mark_queued(stream)):
            mark.wait()
    return stages


cdef int64_t block_bytes(int64_t nbytes) noexcept:
    """Pinning is slow, so transfers of every size share a few sizes of block."""
    cdef int64_t size = SMALLEST_BLOCK
    while size < nbytes:
        size *= 2
    return size


cpdef Handle lone_stage(Handle like, DType dtype, stream):
    """The stage of a transfer that is one piece, in the shape of `like`."""
    refuse_capture(stream)
    cdef Handle slot = free_slot(like, dtype)
    if slot is not None:
        return slot
    room = block_bytes(bytes_for(like.count, dtype.bits)) * 8 // dtype.bits
    return empty(like.shape, dtype, capacity=room, pool=pool_with_room(stream))


class Ring:
    """A transfer's stages, which need hold no more than `nbytes`, and have room for `least`."""

    def __init__(self, nbytes, stream, least=0):
        refuse_capture(stream)
        self._pool = pool_with_room(stream)
        self._buffers = []
        self.piece_bytes = min(max(PIECE_BYTES, least), block_bytes(nbytes))

    def next(self, shape, dtype):
        """A stage of at most `piece_bytes`, in the memory of the one `RING_LENGTH` before it."""
        if len(self._buffers) < RING_LENGTH:
            buffer = empty(self.piece_bytes, "uint8", pool=self._pool)
        else:
            buffer = self._buffers.pop(0)
        self._buffers.append(buffer)
        return buffer.view(dtype)[: math.prod(shape)].reshape(shape)
