"""The pinned memory in which data stops between a GPU and pageable memory or a file.

The CPU fills or drains one piece while PCIe moves another. Stages are ordinary tensors, so the
stream rules say when each may be touched, and their pool lends one again only when it is idle.

PCIe is several times slower on lines that a core still holds in its cache. Each direction has a
ring that keeps clear of them.
"""

from libc.stdint cimport int64_t

from tenspan._core.geometry cimport bytes_for
from tenspan._core.pool cimport BlockPool
from tenspan._core.stream cimport refuse_capture
from tenspan.ops.transfer.slots cimport free_slot

import contextlib
import functools
import math
import weakref

from tenspan._core.allocate import empty
from tenspan._core.errors import OutOfMemoryError
from tenspan._core.event import record_event
from tenspan._core.retire import collect
from tenspan.memory.pools import Pool

# Nothing overlaps the first piece or the last, but the threads must meet after each, and only one
# can fault in each huge page of a new array.
PIECE_BYTES = 32 << 20
RING_LENGTH = 3
# Uploads return before PCIe has caught up. Past this backlog, they wait for their stream.
BACKLOG_BYTES = 256 << 20

cdef enum:
    SMALLEST_BLOCK = 4096
    LONG_UPLOADS_PIECE = 12 << 20
    SHORTEST_QUARTER = 1 << 20  # a shorter piece's calls cost more than the overlap saves
    LONGEST_FIXED = 256 << 10  # a download that loses too little to deserve whole buffers

cdef object mover = None  # a weak reference to the last DownloadRing whose stages moved
cdef int64_t next_start = 0


@functools.cache
def pool():
    return Pool("pinned", cache_limit=2 * BACKLOG_BYTES)


cdef int require_eager(stream) except -1:
    return refuse_capture(
        stream, "a copy to or from pageable memory or a file", "use a pinned tensor"
    )


cdef BlockPool pool_with_room(stream):
    cdef BlockPool stages = pool()
    cdef int64_t most = BACKLOG_BYTES
    if stages._used > most:
        collect()
        if stages._used > most and (event := record_event(stream)):
            event.wait()
    return stages


cdef int64_t block_bytes(int64_t nbytes) noexcept:
    """Pinning is slow, so transfers of every size share a few sizes of block."""
    cdef int64_t size = SMALLEST_BLOCK
    while size < nbytes:
        size *= 2
    return size


cpdef Handle lone_stage(Handle like, DType dtype, stream):
    """The stage of a transfer that is one piece, in the shape of `like`."""
    require_eager(stream)
    cdef Handle slot = free_slot(like, dtype)
    if slot is not None:
        return slot
    capacity = block_bytes(bytes_for(like.count, dtype.bits)) * 8 // dtype.bits
    return empty(like.shape, dtype, capacity=capacity, pool=pool_with_room(stream))


class Ring:
    """A transfer's stages, which need hold no more than `nbytes`, and have room for `least`."""

    def __init__(self, nbytes, stream, least=0):
        require_eager(stream)
        self._pool = pool_with_room(stream)
        self._buffers = []
        self.piece_bytes = self.buffer_bytes = min(max(PIECE_BYTES, least), block_bytes(nbytes))

    def next(self, shape, dtype):
        """A stage of at most `buffer_bytes`, in the buffer of the one `RING_LENGTH` before it."""
        count = math.prod(shape)
        nbytes = bytes_for(count, dtype.bits)
        buffer = self._buffers.pop(0) if len(self._buffers) == RING_LENGTH else None
        if buffer is None or buffer.size < nbytes:
            buffer = self._new_buffer(nbytes)
        self._buffers.append(buffer)
        start = self._place(nbytes, buffer.size) * 8 // dtype.bits
        return buffer.view(dtype)[start : start + count].reshape(shape)

    def _new_buffer(self, nbytes):
        return empty(self.buffer_bytes, "uint8", pool=self._pool)

    def _place(self, nbytes, capacity):
        return 0


class UploadRing(Ring):
    """Gives a long upload short pieces, so that the ring stays in the cache that cores share."""

    def __init__(self, nbytes, stream):
        super().__init__(nbytes, stream)
        if not self.ends_soon(nbytes):
            self.piece_bytes = min(self.piece_bytes, LONG_UPLOADS_PIECE)

    def ends_soon(self, bytes_left):
        """Whether to write the next stage past the caches, as too little follows to evict it."""
        return bytes_left <= RING_LENGTH * self.piece_bytes

    def _new_buffer(self, nbytes):
        """Pinning room that short pieces never use would slow a process's first load."""
        if nbytes <= self.piece_bytes:
            return empty(self.piece_bytes, "uint8", pool=self._pool)
        return super()._new_buffer(nbytes)


class DownloadRing(Ring):
    """Cuts a download in quarters, so that draining overlaps PCIe.

    Its stages move on through whole buffers, from one download to the next too, so the cores have
    dropped a line by the time it is written again. One ring at a time does so, lest each of many
    threads pin whole buffers.
    """

    def __init__(self, nbytes, stream, least=0):
        global mover
        quarter = max(-(-nbytes // 4), SHORTEST_QUARTER, least)
        super().__init__(min(quarter, nbytes), stream, least)
        self.piece_bytes = min(self.piece_bytes, quarter)
        self._moves = nbytes > LONGEST_FIXED and (mover is None or mover() is None)
        if self._moves:
            mover = weakref.ref(self)

    def _new_buffer(self, nbytes):
        if self._moves:
            with contextlib.suppress(OutOfMemoryError):  # the room only buys speed
                return empty(max(self.buffer_bytes, PIECE_BYTES), "uint8", pool=self._pool)
        return super()._new_buffer(nbytes)

    def _place(self, nbytes, capacity):
        global next_start
        if not self._moves:
            return 0
        start = next_start if next_start + nbytes <= capacity else 0
        next_start = (start + nbytes + SMALLEST_BLOCK - 1) & -SMALLEST_BLOCK
        return start
