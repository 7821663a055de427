"""The stream rules at the edges: host access, exports and imports."""

from tenspan._core.device cimport CUDA, HOST
from tenspan._core.driver cimport Scope, current_gpu, enter_gpu, leave_gpu
from tenspan._core.event cimport CudaEvent, life_of_graph, record_event
from tenspan._core.frameworks cimport current_streams
from tenspan._core.storage cimport frameworks_of
from tenspan._core.stream cimport LEGACY_STREAM, Capture, same_stream
from tenspan._core.usage cimport Usage


cdef list framework_streams(Storage storage, int gpu):
    """The current streams of the frameworks that can use the storage. Host memory takes `gpu`'s."""
    return current_streams(
        frameworks_of(storage), storage.device.index if storage.device.code == CUDA else gpu
    )


cdef int wait_on_host(Storage storage, bint writing) except -1:
    """Blocks until the CPU may read, or write, the storage."""
    storage.validate()
    if storage.device is not HOST and frameworks_of(storage):
        for stream in framework_streams(storage, current_gpu()):
            if not stream._idle and (queued := record_event(stream)) is not None:
                queued.wait()
    if storage.usage is not None:
        for event in storage.usage.conflicts(writing, storage.exports > 0, None):
            (<CudaEvent>event).wait()
    return 0


cdef int hand_to_stream(
    Storage storage, StreamRef stream, Frameworks consumers, bint standing
) except -1:
    """Makes a consumer's stream wait, and from now on counts what it queues as a write.

    `consumers` has the frameworks that may be taking the export, with `stream` as their current.
    """
    cdef CudaEvent event
    cdef StreamRef other
    storage.validate()
    if storage.device is HOST:
        return 0
    cdef Usage usage = storage.used()
    if frameworks_of(storage) & ~consumers:
        for other in framework_streams(storage, stream.device.index):
            if not same_stream(other, stream) and (event := record_event(other)) is not None:
                event.delay(stream)
    for event in usage.conflicts(True, storage.exports > 0, stream):
        if not event.finished and event.stream is not stream:
            event.delay(stream)
    if stream.raw != <void*>LEGACY_STREAM:  # which never captures
        hold_for_graph(usage, stream)
    usage.exported_to, usage.export_gpu = usage.exported_to | consumers, stream.device.index
    return usage.add_consumer(stream, standing)


cdef int hold_for_graph(Usage usage, StreamRef stream) except -1:
    """If the consumer is capturing, each replay may use the memory again."""
    cdef Scope scope
    cdef Capture capture
    enter_gpu(stream.device.index, &scope)
    try:
        stream.capture(&capture)
        return 0 if capture.graph == NULL else usage.add_graph(life_of_graph(&capture))
    finally:
        leave_gpu(&scope)


cdef int note_arrival(Storage storage, StreamRef stream, Frameworks source) except -1:
    """Orders every use of a new import after what its producer's stream has queued."""
    storage.frameworks |= source
    storage.used().arrival = record_event(stream)
    return 0


cdef int note_write(Storage storage, StreamRef stream) except -1:
    """Counts what `stream` has queued so far as a write."""
    cdef CudaEvent event = record_event(stream)
    return 0 if event is None else storage.used().add_write(event)
