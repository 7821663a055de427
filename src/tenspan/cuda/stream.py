"""Streams and events."""

import operator
import weakref
from collections import defaultdict
from typing import TYPE_CHECKING, Self

from tenspan._core.device import Device, as_device
from tenspan._core.driver import on_gpu
from tenspan._core.event import CudaEvent, record_event
from tenspan._core.retire import collect
from tenspan._core.stream import StreamRef, wrap_stream
from tenspan._core.stream_choice import as_stream, enter_stream, leave_stream
from tenspan.cuda.extra import call

if TYPE_CHECKING:
    import torch

_NON_BLOCKING = 1

# Handles are reused, never destroyed: a framework may still hold one, and recording an event on a
# destroyed stream crashes the process.
_spare_handles: defaultdict[tuple[int, int], list[int]] = defaultdict(list)


class Event:
    """A point in a stream's queue, from `Stream.record` or `copy_blocks`."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = CudaEvent()

    @classmethod
    def _at(cls, event: CudaEvent | None) -> Self:
        made = cls()
        made._event = event or made._event
        return made

    @property
    def done(self) -> bool:
        """Whether everything queued before it has finished. Never blocks."""
        return self._event.done()

    def synchronize(self) -> None:
        """Blocks until it is done."""
        self._event.wait()
        collect()


class Stream(StreamRef):
    """A non-blocking CUDA stream. Inside `with stream:`, the thread's tenspan calls use it.

    `device` is its GPU, by default the current one. A lower `priority` runs sooner.
    """

    __slots__ = ("__weakref__",)

    def __init__(self, device: object = None, priority: int = 0) -> None:
        gpu = _as_gpu(device)
        priority = operator.index(priority)
        spare = _spare_handles[gpu.index, priority]
        handle = _take_idle(spare, gpu.index)
        if handle is None:
            with on_gpu(gpu.index):
                handle = int(call("cuStreamCreateWithPriority", _NON_BLOCKING, priority))
        self._bind(handle, gpu)
        weakref.finalize(self, spare.append, handle)

    def __repr__(self) -> str:
        return f"tenspan.Stream(device={self.device}, handle={self.handle:#x})"

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __enter__(self) -> Self:
        enter_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        leave_stream()

    def record(self) -> Event:
        """An event that is done when all work queued so far is."""
        return Event._at(record_event(self))

    def synchronize(self) -> None:
        """Blocks until all work queued so far has finished."""
        if self._capturing:
            raise RuntimeError("cannot wait for a stream while it captures a graph")
        self.record().synchronize()

    def wait(self, stream_or_event: object) -> None:
        """Makes later work here wait for an `Event`, or for what any stream has queued so far."""
        if isinstance(stream_or_event, Event):
            event: CudaEvent | None = stream_or_event._event
        else:
            event = record_event(as_stream(stream_or_event, self.device.index))
        if event is not None:
            event.join(self)

    def to_torch(self) -> "torch.cuda.Stream":
        """The same stream, for `torch.cuda.stream`."""
        import torch

        stream = torch.cuda.ExternalStream(self.handle, device=self.device.index)
        stream._tenspan_stream = self  # or its handle could go to another Stream
        return stream


def _as_gpu(spec: object) -> Device:
    device = as_device(f"cuda:{spec}" if isinstance(spec, int) else spec or "cuda")
    if device.kind != "cuda":
        raise ValueError(f"a stream belongs to a GPU, not to {device}; pass device='cuda'")
    return device


def _take_idle(spare: list[int], gpu: int) -> int | None:
    """A spare handle with nothing queued, so that its new user waits for no stranger's work."""
    try:
        handle = spare.pop(0)
    except IndexError:
        return None
    if wrap_stream(handle, gpu)._idle:
        return handle
    spare.append(handle)
    return None
