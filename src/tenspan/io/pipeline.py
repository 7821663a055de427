"""Reading slices of many tensors into their destinations, as one stream of stages.

A stage holds pieces of as many tensors as fit. The threads fill it in one go, while PCIe moves the
one before it, and the copy out of it does any cast.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tenspan._core.allocate import empty
from tenspan._core.device import as_device
from tenspan._core.dtype import uint8
from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access, stream_for
from tenspan._core.stream import refuse_capture
from tenspan.io.gather import gather
from tenspan.io.opened import OpenFile
from tenspan.io.read_ahead import ReadAhead
from tenspan.io.reading import HOST_KINDS, read_tensor
from tenspan.io.slices import Range, Slice, ascending, covering
from tenspan.ops.copy import copy_into
from tenspan.ops.pieces import pieces
from tenspan.ops.transfer import staging

ALIGNMENT = 256  # Each piece starts on such a boundary of its stage, for the kernels' sake.
DIRECT_BYTES = 128 << 20  # So much is read between two looks for Ctrl-C.
LEAST_PIECE = 1 << 20  # A tensor is not cut to fill less of a stage than this.


class Job(NamedTuple):
    source: Slice
    destination: Handle


def run(jobs: Sequence[Job], stream: object) -> None:
    """Nothing is written unless every job can start."""
    direct, on_host, on_gpu, decoded = [], [], [], []
    for job in jobs:
        source, destination = job
        destination._storage.validate()
        source.entry.file.require_unchanged()
        if destination.device.kind not in HOST_KINDS:
            work = "reading a file into GPU memory"
            refuse_capture(stream_for(stream, destination), work, "read it before the capture")
        if not destination.size:
            continue
        if not source.is_plain:
            decoded.append(job)
        elif destination.device.kind not in HOST_KINDS:
            on_gpu.append(job)
        elif _needs_no_stage(job):
            direct.append(job)
        else:
            on_host.append(job)
    for group in (on_gpu, on_host):
        if group:
            _through_stages(sorted(group, key=_place), group is on_gpu, stream)
    _straight(sorted(direct, key=_place))
    for source, destination in decoded:
        whole = read_tensor(as_device("cpu"), None, source.entry)
        copy_into(destination, whole._select(source.key), False, stream)


def _place(job: Job) -> tuple[int, int]:
    """A disk is fastest when it is read in order."""
    return job.source.entry.file.descriptor, job.source.entry.offset or 0


def _needs_no_stage(job: Job) -> bool:
    view, destination = job.source.view, job.destination
    is_forward = all(stride >= 0 for stride in view.strides)
    is_alike = view.dtype is destination.dtype and destination.is_contiguous
    return is_alike and is_forward and not covering(view)[1]


class _Reads:
    """Batches of ranges that are read together. `views` are all that they will cover, in order."""

    def __init__(self, views: Iterable[tuple[Slice, Handle]]) -> None:
        self.ahead = ReadAhead(each for source, view in views for each in source.ranges(view, 0))
        self._ranges: list[Range] = []
        self._files: set[OpenFile] = set()

    def add(self, source: Slice, view: Handle, address: int) -> None:
        self._ranges += source.ranges(view, address)
        self._files.add(source.entry.file)

    def finish(self, uncached: bool = False) -> None:
        with self.ahead.reading(sum(each[2] * each[3] for each in self._ranges)):
            is_complete = gather(self._ranges, uncached)
        for file in self._files:
            file.require_unchanged()
        if not is_complete:
            ends = {(each[0], each[1] + (each[3] - 1) * each[4] + each[2]) for each in self._ranges}
            for file in self._files:
                if (end := max(end for fd, end in ends if fd == file.descriptor)) > file.size:
                    raise file._truncated(end)
            raise next(iter(self._files))._overwritten()
        self._ranges, self._files = [], set()


def _straight(jobs: list[Job]) -> None:
    reads, pending = _Reads((source, source.view) for source, _ in jobs), 0
    for source, destination in jobs:
        host_access(destination, write=True)
        width = destination.dtype.bits // 8
        for start, key in pieces(destination.shape, DIRECT_BYTES // width):
            view = source.view._select(key)
            reads.add(source, view, destination.ptr + start * width)
            if (pending := pending + view.nbytes) >= DIRECT_BYTES:
                reads.finish()
                pending = 0
    reads.finish()


class _Stages:
    def __init__(
        self, nbytes: int, reads: _Reads, ring: staging.UploadRing | None, stream: object
    ) -> None:
        self._left, self._ring, self._stream = nbytes, ring, stream
        self.capacity = ring.piece_bytes if ring else min(nbytes, staging.PIECE_BYTES)
        self._stage: Handle | None = None
        self._used, self._reads = 0, reads
        self._copies: list[tuple[Handle, Handle]] = []

    @property
    def room(self) -> int:
        return self.capacity - self._used

    def add(self, source: Slice, view: Handle, destination: Handle, inner: tuple[int, ...]) -> None:
        """`view` and `inner` are a piece of what `covering` gave."""
        if view.nbytes > self.room:
            self.flush()
        if self._stage is None:
            self.capacity = max(self.capacity, view.nbytes)
            shape = (self.capacity,)
            self._stage = self._ring.next(shape, uint8) if self._ring else empty(shape, uint8)
        part = self._stage._select(slice(self._used, self._used + view.nbytes))
        self._reads.add(source, view, part.ptr)
        part = part.view(view.dtype).reshape(view.shape)
        if inner:
            part = part._restride(destination.shape, part.strides[:-1] + inner)
        self._copies.append((destination, part))
        self._used += _padded(view.nbytes)

    def flush(self) -> None:
        if self._stage is None:
            return
        host_access(self._stage, write=True)
        self._reads.finish(self._ring is not None and self._ring.ends_soon(self._left))
        if self._ring is not None:
            # A disk needs many long reads at once, and the page cache a stage that stays cached.
            is_disk = self._reads.ahead.is_disk
            self.capacity = self._ring.buffer_bytes if is_disk else self._ring.piece_bytes
        for destination, part in self._copies:
            copy_into(destination, part, False, self._stream)
        self._left -= self._used
        self._stage, self._used, self._copies = None, 0, []


def _padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _through_stages(jobs: list[Job], is_upload: bool, stream: object) -> None:
    turned = [(source, *ascending(source.view, whole)) for source, whole in jobs]
    parts = [(source, *covering(view), destination) for source, view, destination in turned]
    nbytes = sum(_padded(view.nbytes) for _, view, _, _ in parts)
    ring = (
        staging.UploadRing(nbytes, stream_for(stream, jobs[0].destination)) if is_upload else None
    )
    stages = _Stages(nbytes, _Reads(part[:2] for part in parts), ring, stream)
    most = stages.capacity
    for source, view, inner, destination in parts:
        # Its first rows fill what is left of the stage.
        if view.nbytes > stages.room >= LEAST_PIECE and (
            rows := stages.room * len(view) // view.nbytes
        ):
            stages.add(source, view._select(slice(rows)), destination._select(slice(rows)), inner)
            view, destination = (t._select(slice(rows, None)) for t in (view, destination))
        for _, key in pieces(view.shape, most * 8 // view.dtype.bits):
            stages.add(source, view._select(key), destination._select(key), inner)
    stages.flush()
