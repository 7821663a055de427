"""Reading slices of many tensors into their destinations, as one stream of stages.

A stage holds pieces of as many tensors as fit. The threads fill it in one go, while the caller
sends the one before it and plans the next. The copy out of a stage does any cast.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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


class _Batch:
    """Ranges that are read together."""

    def __init__(self, ahead: ReadAhead) -> None:
        self._ahead = ahead
        self._ranges: list[Range] = []
        self._files: set[OpenFile] = set()
        self.nbytes = 0

    def add(self, source: Slice, view: Handle, address: int) -> None:
        self._ranges += source.ranges(view, address)
        self._files.add(source.entry.file)
        self.nbytes += view.nbytes

    def read(self, uncached: bool = False, other_work: Callable[[], None] = lambda: None) -> None:
        with self._ahead.reading(self.nbytes):
            is_complete = gather(self._ranges, uncached, lambda: self._ahead.untimed(other_work))
        for file in self._files:
            file.require_unchanged()
        if not is_complete:
            ends = {(each[0], each[1] + (each[3] - 1) * each[4] + each[2]) for each in self._ranges}
            for file in self._files:
                if (end := max(end for fd, end in ends if fd == file.descriptor)) > file.size:
                    raise file._truncated(end)
            raise next(iter(self._files))._overwritten()


def _read_ahead(views: Iterable[tuple[Slice, Handle]]) -> ReadAhead:
    return ReadAhead(each for source, view in views for each in source.ranges(view, 0))


def _straight(jobs: list[Job]) -> None:
    batch = _Batch(ahead := _read_ahead((source, source.view) for source, _ in jobs))
    for source, destination in jobs:
        host_access(destination, write=True)
        width = destination.dtype.bits // 8
        for start, key in pieces(destination.shape, DIRECT_BYTES // width):
            batch.add(source, source.view._select(key), destination.ptr + start * width)
            if batch.nbytes >= DIRECT_BYTES:
                batch.read()
                batch = _Batch(ahead)
    batch.read()


class _Part(NamedTuple):
    """`view` and `inner` are what `covering` gave for the rows of `destination`."""

    source: Slice
    view: Handle
    inner: tuple[int, ...]
    destination: Handle

    def cut(self, key: object) -> "_Part":
        return _Part(self.source, self.view._select(key), self.inner, self.destination._select(key))


class _Stage:
    """The memory in which a batch stops, and the copies that take it on from there."""

    def __init__(self, memory: Handle, ahead: ReadAhead, uncached: bool = False) -> None:
        host_access(memory, write=True)
        self._memory, self._batch, self._uncached = memory, _Batch(ahead), uncached
        self._copies: list[tuple[Handle, Handle]] = []
        self.used = 0

    @property
    def room(self) -> int:
        return self._memory.size - self.used

    def add(self, part: _Part) -> None:
        source, view, inner, destination = part
        place = self._memory._select(slice(self.used, self.used + view.nbytes))
        self._batch.add(source, view, place.ptr)
        place = place.view(view.dtype).reshape(view.shape)
        if inner:
            place = place._restride(destination.shape, place.strides[:-1] + inner)
        self._copies.append((destination, place))
        self.used += _padded(view.nbytes)

    def fill(self, other_work: Callable[[], None] = lambda: None) -> None:
        self._batch.read(self._uncached, other_work)

    def drain(self, stream: object) -> None:
        for destination, place in self._copies:
            copy_into(destination, place, False, stream)


def _padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _through_stages(jobs: list[Job], is_upload: bool, stream: object) -> None:
    turned = [(source, *ascending(source.view, whole)) for source, whole in jobs]
    parts = [_Part(source, *covering(view), destination) for source, view, destination in turned]
    nbytes = sum(_padded(part.view.nbytes) for part in parts)
    ahead = _read_ahead(part[:2] for part in parts)
    if is_upload:
        ring = staging.UploadRing(nbytes, stream_for(stream, jobs[0].destination))

        def next_stage(done: int) -> _Stage:
            # A disk needs many long reads at once, and the page cache a stage that stays cached.
            # One slow batch may be a hiccup, which does not repay pinning a larger buffer.
            size = ring.buffer_bytes if ahead.slow_batches > 1 else ring.piece_bytes
            return _Stage(ring.next((size,), uint8), ahead, ring.ends_soon(nbytes - done))

        _upload(_packed(parts, ring.piece_bytes, next_stage), stream)
    else:
        memory = empty(min(nbytes, staging.PIECE_BYTES), uint8)
        for stage in _packed(parts, memory.size, lambda _: _Stage(memory, ahead)):
            stage.fill()
            stage.drain(stream)


def _packed(parts: list[_Part], most: int, new: Callable[[int], _Stage]) -> Iterator[_Stage]:
    """`new` takes the bytes in earlier stages, and gives one with room for at least `most`."""
    stage = new(done := 0)
    for part in parts:
        # Its first rows fill what is left of the stage.
        if part.view.nbytes > stage.room >= LEAST_PIECE and (
            rows := stage.room * len(part.view) // part.view.nbytes
        ):
            stage.add(part.cut(slice(rows)))
            part = part.cut(slice(rows, None))
        for _, key in pieces(part.view.shape, most * 8 // part.view.dtype.bits):
            if (piece := part.cut(key)).view.nbytes > stage.room:
                yield stage
                stage = new(done := done + stage.used)
            stage.add(piece)
    yield stage


def _upload(stages: Iterator[_Stage], stream: object) -> None:
    """While the workers fill a stage, the caller sends the one before it and plans the next."""
    planned = [next(stages)]
    filled: list[_Stage] = []

    def send_and_plan() -> None:
        if filled:
            filled.pop().drain(stream)
        planned.extend(itertools.islice(stages, 1))

    while planned:
        (stage := planned.pop()).fill(send_and_plan)
        filled.append(stage)
    filled.pop().drain(stream)
