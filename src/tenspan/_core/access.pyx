"""The stream rules at the edges: host access, exports and imports."""

from tenspan._core.device cimport CUDA, HOST
from tenspan._core.driver cimport Scope, enter_gpu, leave_gpu
from tenspan._core.event cimport CudaEvent, life_of_graph, record_event
from tenspan._core.frameworks cimport current_streams
from tenspan._core.storage cimport frameworks_of
from tenspan._core.stream cimport LEGACY_STREAM, Capture, same_stream
from tenspan._core.usage cimport Usage

from tenspan._core.errors import DeviceError


cdef list framework_streams(Storage storage, int gpu):
    """The current streams of the frameworks that can use the storage. Host memory takes `gpu`'s."""
    return current_streams(
        frameworks_of(storage), storage.device.index if storage.device.code == CUDA else gpu
    )


cdef int wait_on_host(Storage storage, bint writing, bint reads_now=True) except -1:
    """Blocks until the CPU may read, or write, the storage.

    A write that is still being captured has not run, which is an error if the CPU `reads_now`.
    """
    storage.validate()
    if storage.usage is None:
        return 0
    if storage.device is not HOST and frameworks_of(storage):
        wait_for_frameworks(storage, reads_now)
    for event in storage.usage.conflicts(writing, storage.is_exported(), None):
        (<CudaEvent>event).wait()
    return 0


cdef int wait_for_frameworks(Storage storage, bint reads_now) except -1:
    cdef CudaEvent queued
    for stream in framework_streams(storage, storage.usage.gpu):
        if stream._idle or (queued := record_event(stream)) is None:
            continue
        if reads_now and queued.capture_id and storage.usage.is_written_in(queued.capture_id):
            raise DeviceError(
                "reading on the host cannot be captured in a graph, and the captured write to this "
                "tensor has not run; read it after the graph's replay"
            )
        if not storage.usage.caller_orders:
            queued.wait()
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
    for event in usage.conflicts(True, storage.is_exported(), stream):
        if not event.finished and event.stream is not stream:
            event.delay(stream)
    if stream.raw != <void*>LEGACY_STREAM:  # which never captures
        hold_for_graph(storage, stream, consumers)
    usage.exported_to, usage.gpu = usage.exported_to | consumers, stream.device.index
    return usage.add_consumer(stream, standing)


cdef int hold_for_graph(Storage storage, StreamRef stream, Frameworks consumers) except -1:
    """If the consumer is capturing, each replay may use the memory again."""
    cdef Scope scope
    cdef Capture capture
    enter_gpu(stream.device.index, &scope)
    try:
        stream.capture(&capture)
        if capture.graph != NULL:
            storage.usage.add_graph(life_of_graph(&capture))
            storage.frameworks |= consumers
        return 0
    finally:
        leave_gpu(&scope)


cdef int note_arrival(Storage storage, StreamRef stream, Frameworks source) except -1:
    """Orders every use of a new import after what its producer's stream has queued."""
    storage.frameworks |= source
    storage.used().arrival, storage.usage.gpu = record_event(stream), stream.device.index
    return 0


cdef int note_write(Storage storage, StreamRef stream) except -1:
    """Counts what `stream` has queued so far as a write."""
    cdef CudaEvent event = record_event(stream)
    return 0 if event is None else storage.used().add_write(event)
