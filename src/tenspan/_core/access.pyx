"""The stream rules at the edges: host access, exports and imports."""

from tenspan._core.device cimport HOST
from tenspan._core.event cimport CudaEvent, record_event
from tenspan._core.usage cimport Usage


cdef int wait_on_host(Storage storage, bint writing) except -1:
    """Blocks until the CPU may read, or write, the storage."""
    storage.validate()
    if storage.usage is not None:
        for event in storage.usage.conflicts(writing, storage.exports > 0, None):
            (<CudaEvent>event).wait()
    return 0


cdef int hand_to_stream(Storage storage, StreamRef stream, bint standing) except -1:
    """Makes a consumer's stream wait, and from now on counts what it queues as a write."""
    cdef CudaEvent event
    storage.validate()
    if storage.device is HOST:
        return 0
    cdef Usage usage = storage.used()
    for event in usage.conflicts(True, storage.exports > 0, stream):
        if not event.finished and event.stream is not stream:
            event.delay(stream)
    return usage.add_consumer(stream, standing)


cdef int note_arrival(Storage storage, StreamRef stream) except -1:
    """Orders every use of a new import after what its producer's stream has queued."""
    storage.used().arrival = record_event(stream)
    return 0


cdef int note_write(Storage storage, StreamRef stream) except -1:
    """Counts what `stream` has queued so far as a write."""
    cdef CudaEvent event = record_event(stream)
    return 0 if event is None else storage.used().add_write(event)
