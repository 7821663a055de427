"""Timing a stretch of work."""

import time
import weakref
from collections import defaultdict
from typing import Self

from tenspan._core.driver import device_count, on_gpu
from tenspan._core.event import CudaEvent, record_event
from tenspan._core.retire import collect
from tenspan._core.stream_choice import as_stream
from tenspan.cuda.extra import call

_WITH_TIMING = 0

# Pairs of events, by GPU. None is destroyed, since a finaliser may still use a collected timer.
_spare_events: defaultdict[int, list[list[object]]] = defaultdict(list)


class _HostClock:
    def __init__(self) -> None:
        self._start = self._stop = time.perf_counter()

    def stop(self) -> None:
        self._stop = time.perf_counter()

    def elapsed_ms(self) -> float:
        return (self._stop - self._start) * 1e3


class _GpuClock:
    def __init__(self, stream: object) -> None:
        self._stream = as_stream(stream)
        spares = _spare_events[self._stream.device.index]
        try:
            self._events = spares.pop()
        except IndexError:
            with on_gpu(self._stream.device.index):
                self._events = [call("cuEventCreate", _WITH_TIMING) for _ in range(2)]
        weakref.finalize(self, spares.append, self._events)
        self._stopped = CudaEvent()
        self._record(self._events[0])

    def _record(self, event: object) -> None:
        if self._stream._capturing:
            raise RuntimeError("nothing runs during graph capture; time the graph's replay")
        with on_gpu(self._stream.device.index):
            call("cuEventRecord", event, self._stream.handle)

    def stop(self) -> None:
        self._record(self._events[1])
        self._stopped = record_event(self._stream) or self._stopped

    def elapsed_ms(self) -> float:
        self._stopped.wait()
        with on_gpu(self._stream.device.index):
            elapsed = float(call("cuEventElapsedTime", *self._events))
        collect()
        return elapsed


class Timer:
    """Times the work that `stream` runs between `start()` and `stop()`, or inside `with`.

    It uses GPU events, or the host's clock where there is no GPU.
    """

    def __init__(self, stream: object = None) -> None:
        self._stream = None if stream is None else as_stream(stream)
        self._clock: _HostClock | _GpuClock | None = None
        self._stopped = False

    def start(self) -> None:
        """Starts a new measurement."""
        self._clock = _GpuClock(self._stream) if device_count() else _HostClock()
        self._stopped = False

    def stop(self) -> None:
        """Ends the measurement, without waiting for the GPU."""
        if self._clock is None:
            raise RuntimeError("the timer was not started; call start() first")
        self._clock.stop()
        self._stopped = True

    @property
    def elapsed_ms(self) -> float:
        """The measured time. Reading it waits for the timed work."""
        if self._clock is None or not self._stopped:
            raise RuntimeError("the timer has no measurement yet; call start() and stop() first")
        return self._clock.elapsed_ms()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
