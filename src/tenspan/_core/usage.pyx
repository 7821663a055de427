"""What a storage remembers of the streams that used it."""

cimport cython

from tenspan._core.driver cimport SUCCESS, Scope, cu, enter_gpu, leave_gpu
from tenspan._core.event cimport record_event, record
from tenspan._core.frameworks cimport current_streams
from tenspan._core.stream cimport (
    LEGACY_STREAM, PER_THREAD_STREAM, Capture, includes, same_stream, wrap_stream,
)

from tenspan._core.errors import DeviceError


cdef list replacing(list kept, list events):
    """Adds to `[latest]` the `events` that are unfinished, and that it does not stand for."""
    cdef CudaEvent event, latest = kept[0]
    for event in events:
        if not event.finished and not (
            same_stream(event.stream, latest.stream)
            and (event.capture_id or not latest.capture_id)  # a captured event covers no real work
        ):
            kept.append(event)
    return kept


cdef list events_of(Usage usage, bint with_reads):
    cdef list events = [event for event in usage.writes]
    if with_reads and usage.reads:
        events.extend(usage.reads)
    return events


cdef bint is_among(object event, list events) noexcept:
    for other in events:
        if other is event:
            return True
    return False


# The lists are replaced, never changed in place: waiting releases the GIL in the middle of a loop.
# Each new list is made before the old one is read: on Python 3.11, making it can run the collector,
# whose finalisers let other threads in.
cdef list NONE = []


@cython.no_gc
@cython.final
@cython.freelist(16)
cdef class Usage:
    """The latest write and read on each stream, and the streams that exports went to.

    `arrival` is what an import's producer had queued. Uses wait for it, but a release need not,
    since the producer orders its own stream. `exported_to` has the frameworks that took exports.
    `gpu` is that of the latest use, and `caller_orders` says that this use was not `ordered`.
    """

    def __cinit__(self):
        self.writes = self.reads = self.consumers = self.standing_consumers = self.graphs = NONE

    cdef list conflicts(self, bint writing, bint exported, StreamRef spared):
        """The events that a new read or write must follow.

        Whatever consumers have queued counts as a write, except on the stream `spared`.
        """
        cdef StreamRef stream
        cdef CudaEvent event
        if self.exported_to and not exported:
            self.end_exports()
        for stream in self.consumers:
            if spared is not None and same_stream(stream, spared):
                continue
            event = record_event(stream)
            if event is None:
                continue
            self.add_write(event)
            if not (exported or event.capture_id or includes(self.standing_consumers, stream)):
                self.consumers = [other for other in self.consumers if other is not stream]
        cdef list events = events_of(self, writing)
        if self.arrival is not None:
            events.append(self.arrival)
        return events

    cdef bint is_written_in(self, uint64_t capture_id) noexcept:
        cdef CudaEvent event
        for event in self.writes:
            if event.is_own and event.capture_id == capture_id:
                return True
        return False

    cdef int add_read(self, CudaEvent event) except -1:
        self.reads = replacing([event], self.reads)
        return 0

    cdef int add_write(self, CudaEvent event) except -1:
        self.writes = replacing([event], self.writes)
        return 0

    cdef int add_sole_write(self, CudaEvent event, list awaited) except -1:
        """Adds a write that follows `awaited`, and so stands for them from now on."""
        if self.reads:
            self.reads = [read for read in self.reads if not is_among(read, awaited)]
        if self.writes:
            self.writes = [write for write in self.writes if not is_among(write, awaited)]
        if is_among(self.arrival, awaited):
            self.arrival = None
        return self.add_write(event)

    cdef int add_consumer(self, StreamRef stream, bint standing) except -1:
        """A `standing` consumer holds a bare address, so nothing tells when it has finished."""
        if stream.raw == <void*>PER_THREAD_STREAM:
            # Other threads cannot name it, but the legacy stream waits for it.
            stream = wrap_stream(LEGACY_STREAM, stream.device.index)
        if not includes(self.consumers, stream):
            self.consumers = [stream, *self.consumers]
        if standing and not includes(self.standing_consumers, stream):
            self.standing_consumers = [stream, *self.standing_consumers]
        return 0

    cdef int end_exports(self) except -1:
        """A framework may have used its export until just now, on the stream that it moved to."""
        for stream in current_streams(self.exported_to, self.gpu):
            self.add_consumer(stream, False)
        self.exported_to = 0
        return 0

    cdef void end_exports_quietly(self) noexcept:
        try:
            self.end_exports()
        except DeviceError:  # this is a forked child, where no work can follow
            pass

    cdef int add_graph(self, GraphLife life) except -1:
        if life not in self.graphs:
            graphs = [old for old in self.graphs if not (<GraphLife>old).over()]
            graphs.append(life)
            self.graphs = graphs
        return 0

    cdef bint idle(self, bint wait) except -1:
        """Whether dropped memory is free of work, after blocking for it if `wait`."""
        cdef CudaEvent event
        if self.consumers:
            self.consumers = [
                stream for stream in self.consumers if not record_final_consumer_write(self, stream)
            ]
        for event in events_of(self, True):
            if wait:
                event.wait()
            elif not event.done():
                return False
        for life in self.graphs:
            if not (<GraphLife>life).over():
                return False
        return not self.consumers

    cdef bint only_on(self, StreamRef stream) except -1:
        """Whether all pending work is queued on `stream`."""
        cdef CudaEvent event
        for event in events_of(self, True):
            if not event.finished and not same_stream(event.stream, stream):
                return False
        return not (self.consumers or self.graphs or self.exported_to)


cdef bint record_final_consumer_write(Usage usage, StreamRef consumer) except -1:
    """Counts a consumer's queue as a write for the last time. A capture puts that off."""
    cdef Scope scope
    cdef Capture capture
    enter_gpu(consumer.device.index, &scope)
    try:
        consumer.capture(&capture)
        if capture.id or capture.blocked:
            return False
        # An event on an idle stream would still take a moment, and hold up a deleter that is due.
        if cu.StreamQuery(consumer.raw) != SUCCESS:
            usage.add_write(record(consumer, &capture))
        return True
    finally:
        leave_gpu(&scope)
