"""What a storage remembers of the streams that used it."""

cimport cython

from tenspan._core.driver cimport SUCCESS, Scope, cu, enter_gpu, leave_gpu
from tenspan._core.mark cimport mark_queued, record
from tenspan._core.stream cimport (
    LEGACY_STREAM, PER_THREAD_STREAM, Capture, same_stream, wrap_stream,
)


cdef list replacing(list kept, list marks):
    """Adds to `[latest]` the `marks` that are unfinished, and that it does not stand for."""
    cdef Mark mark, latest = kept[0]
    for mark in marks:
        if not mark.finished and not (
            same_stream(mark.stream, latest.stream)
            and (mark.capture_id or not latest.capture_id)  # a captured mark covers no real work
        ):
            kept.append(mark)
    return kept


cdef list marks_of(Usage usage, bint with_reads):
    cdef list marks = [mark for mark in usage.writes]
    if with_reads and usage.reads:
        marks.extend(usage.reads)
    return marks


cdef bint is_among(object mark, list marks) noexcept:
    for other in marks:
        if other is mark:
            return True
    return False


cdef bint includes(list streams, StreamRef wanted) except -1:
    for stream in streams:
        if same_stream(<StreamRef>stream, wanted):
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

    `arrival` is what an import's producer had queued. Uses wait for it, but letting go need not,
    since the producer orders its own stream.
    """

    def __cinit__(self):
        self.writes = self.reads = self.consumers = self.standing_consumers = self.graphs = NONE

    cdef list conflicts(self, bint writing, bint exported, StreamRef spared):
        """The marks that a new read or write must follow.

        Whatever consumers have queued counts as a write, except on the stream `spared`.
        """
        cdef StreamRef stream
        cdef Mark mark
        for stream in self.consumers:
            if spared is not None and same_stream(stream, spared):
                continue
            mark = mark_queued(stream)
            if mark is None:
                continue
            self.add_write(mark)
            if not (exported or mark.capture_id or includes(self.standing_consumers, stream)):
                self.consumers = [other for other in self.consumers if other is not stream]
        cdef list marks = marks_of(self, writing)
        if self.arrival is not None:
            marks.append(self.arrival)
        return marks

    cdef int add_read(self, Mark mark) except -1:
        self.reads = replacing([mark], self.reads)
        return 0

    cdef int add_write(self, Mark mark) except -1:
        self.writes = replacing([mark], self.writes)
        return 0

    cdef int add_sole_write(self, Mark mark, list awaited) except -1:
        """Adds a write that follows `awaited`, and so stands for them from now on."""
        if self.reads:
            self.reads = [read for read in self.reads if not is_among(read, awaited)]
        if self.writes:
            self.writes = [write for write in self.writes if not is_among(write, awaited)]
        if is_among(self.arrival, awaited):
            self.arrival = None
        return self.add_write(mark)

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

    cdef int add_graph(self, GraphLife life) except -1:
        if life not in self.graphs:
            graphs = [old for old in self.graphs if not (<GraphLife>old).over()]
            graphs.append(life)
            self.graphs = graphs
        return 0

    cdef bint idle(self, bint wait) except -1:
        """Whether dropped memory is free of work, after blocking for it if `wait`."""
        cdef Mark mark
        if self.consumers:
            self.consumers = [
                stream for stream in self.consumers if not took_leave(self, stream)
            ]
        for mark in marks_of(self, True):
            if wait:
                mark.wait()
            elif not mark.done():
                return False
        for life in self.graphs:
            if not (<GraphLife>life).over():
                return False
        return not self.consumers

    cdef bint only_on(self, StreamRef stream) except -1:
        """Whether all pending work is queued on `stream`."""
        cdef Mark mark
        for mark in marks_of(self, True):
            if not mark.finished and not same_stream(mark.stream, stream):
                return False
        return not self.consumers and not self.graphs


cdef bint took_leave(Usage usage, StreamRef consumer) except -1:
    """Counts a consumer's queue as a write for the last time. A capture puts that off."""
    cdef Scope scope
    cdef Capture capture
    enter_gpu(consumer.device.index, &scope)
    try:
        consumer.capture(&capture)
        if capture.id or capture.blocked:
            return False
        # A mark on an idle stream would still take a moment, and hold up a deleter that is due.
        if cu.StreamQuery(consumer.raw) != SUCCESS:
            usage.add_write(record(consumer, &capture))
        return True
    finally:
        leave_gpu(&scope)
