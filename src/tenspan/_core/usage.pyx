"""What a storage remembers of the streams that used it."""

cimport cython

from tenspan._core.driver cimport SUCCESS, Scope, cu, enter_gpu, leave_gpu
from tenspan._core.mark cimport mark_queued, record
from tenspan._core.stream cimport (
    LEGACY_STREAM, PER_THREAD_STREAM, Capture, same_stream, wrap_stream,
)


cdef list replacing(list marks, Mark latest):
    """`marks` with `latest` in place of its stream's earlier one, and without finished ones."""
    cdef Mark mark
    cdef list kept = [latest]
    for mark in marks:
        if not mark.finished and not (
            same_stream(mark.stream, latest.stream)
            and (mark.capture_id or not latest.capture_id)  # a captured mark covers no real work
        ):
            kept.append(mark)
    return kept


cdef bint includes(list streams, StreamRef wanted) except -1:
    for stream in streams:
        if same_stream(<StreamRef>stream, wanted):
            return True
    return False


# The lists are replaced, never changed in place: waiting releases the GIL in the middle of a loop.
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
        cdef list marks = self.writes + self.reads if writing else self.writes
        return marks if self.arrival is None else marks + [self.arrival]

    cdef int add_read(self, Mark mark) except -1:
        self.reads = replacing(self.reads, mark)
        return 0

    cdef int add_write(self, Mark mark) except -1:
        self.writes = replacing(self.writes, mark)
        return 0

    cdef int add_sole_write(self, Mark mark, list awaited) except -1:
        """Adds a write that follows `awaited`, and so stands for them from now on."""
        self.reads = [read for read in self.reads if read not in awaited]
        self.writes = [write for write in self.writes if write not in awaited]
        if self.arrival in awaited:
            self.arrival = None
        return self.add_write(mark)

    cdef int add_consumer(self, StreamRef stream, bint standing) except -1:
        """A `standing` consumer holds a bare address, so nothing tells when it has finished."""
        if stream.raw == <void*>PER_THREAD_STREAM:
            # Other threads cannot name it, but the legacy stream waits for it.
            stream = wrap_stream(LEGACY_STREAM, stream.device.index)
        if not includes(self.consumers, stream):
            self.consumers = self.consumers + [stream]
        if standing and not includes(self.standing_consumers, stream):
            self.standing_consumers = self.standing_consumers + [stream]
        return 0

    cdef int add_graph(self, GraphLife life) except -1:
        if life not in self.graphs:
            self.graphs = [old for old in self.graphs if not (<GraphLife>old).over()] + [life]
        return 0

    cdef bint idle(self, bint wait) except -1:
        """Whether dropped memory is free of work, after blocking for it if `wait`."""
        cdef Mark mark
        if self.consumers:
            self.consumers = [
                stream for stream in self.consumers if not took_leave(self, stream)
            ]
        for mark in self.writes + self.reads:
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
        for mark in self.writes + self.reads:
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
