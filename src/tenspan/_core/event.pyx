"""CUDA events, and the lifetimes of CUDA graphs."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport usleep

from tenspan._core.driver cimport (
    MAX_GPUS, NOT_READY, Scope, check, cu, enter_gpu, leave_gpu,
)
from tenspan._core.stream cimport PER_THREAD_STREAM, same_stream

import threading


cdef extern from *:
    """
    #define load_flag(flag) __atomic_load_n(flag, __ATOMIC_ACQUIRE)
    #define raise_flag(flag) __atomic_store_n(flag, 1, __ATOMIC_RELEASE)
    """
    int load_flag(int* flag) nogil
    void raise_flag(int* flag) nogil

cdef enum:
    SPARE_EVENTS = 256
    EVENT_WITHOUT_TIMING = 2
    NO_DESTRUCTOR_SYNC = 1
    MOVE_REFERENCE = 1
    SIGNAL_INTERVAL = 50_000_000  # nanoseconds, as is the next
    SHORTEST_SLEEP = 500_000
    PAUSE_FRACTION = 512

cdef void* spare_events[MAX_GPUS][SPARE_EVENTS]
cdef int spare_count[MAX_GPUS]
cdef GraphLife latest_graph = None
cdef long main_thread = <long><unsigned long>threading.main_thread().ident


cdef int64_t nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * <int64_t>1_000_000_000 + now.tv_nsec


cdef int poll(void* event, int64_t since) noexcept nogil:
    """The event's status, once it is reached or signals are due a look.

    The driver's own wait spins too, but nothing can interrupt it. Pauses, a small part of the time
    waited so far, leave the driver's locks to other threads.
    """
    cdef int64_t now = nanoseconds(), pause
    cdef int64_t deadline = now + SIGNAL_INTERVAL
    cdef int status = cu.EventQuery(event)
    while status == NOT_READY and now < deadline:
        pause = min((now - since) // PAUSE_FRACTION, <int64_t>SIGNAL_INTERVAL)
        if pause >= SHORTEST_SLEEP:
            usleep(pause // 1000)
        else:
            while nanoseconds() < now + pause:
                pass
        status = cu.EventQuery(event)
        now = nanoseconds()
    return status


@cython.no_gc
@cython.final
@cython.freelist(16)
cdef class CudaEvent:
    """Everything that a stream had queued at one moment.

    An event made during graph capture orders work within that capture alone: to everything else it
    counts as done, since nothing has run.
    """

    def __dealloc__(self):
        if self.raw == NULL:
            return
        cdef int gpu = self.stream.device.index
        if self.capture_id or spare_count[gpu] == SPARE_EVENTS:
            cu.EventDestroy(self.raw)
        else:
            spare_events[gpu][spare_count[gpu]] = self.raw
            spare_count[gpu] += 1

    cpdef bint done(self) except -1:
        cdef Scope scope
        if self.finished or self.raw == NULL or self.capture_id:
            return True
        enter_gpu(self.stream.device.index, &scope)
        cdef int status = cu.EventQuery(self.raw)
        leave_gpu(&scope)
        if status != NOT_READY:
            check(status, "cuEventQuery")
            self.finished = True
        return self.finished

    cpdef int wait(self) except -1:
        """Blocks the host until the event is reached, or a signal's handler raises."""
        cdef Scope scope
        cdef int status = NOT_READY
        if self.done():
            return 0
        cdef bint hears_signals = PyThread_get_thread_ident() == main_thread
        cdef int64_t since = nanoseconds()
        while status == NOT_READY:
            PyErr_CheckSignals()
            enter_gpu(self.stream.device.index, &scope)
            with nogil:
                if hears_signals:
                    status = poll(self.raw, since)
                else:
                    status = cu.EventSynchronize(self.raw)
            leave_gpu(&scope)
        check(status, "cuEventSynchronize")
        self.finished = True
        return 0

    cdef int precede(self, StreamRef stream, Capture* capture) except -1:
        """Makes later work on `stream` wait for the event. Call it inside `enter_gpu`."""
        if self.finished or self.raw == NULL:
            return 0
        if self.capture_id != capture.id or capture.blocked:
            return self.wait()  # a capturing stream may not wait on an outside event
        if self.stream is stream or (
            same_stream(self.stream, stream) and stream.raw != <void*>PER_THREAD_STREAM
        ):  # a thread's number can pass to a new thread, which has a stream of its own
            return 0
        return check(cu.StreamWaitEvent(stream.raw, self.raw, 0), "cuStreamWaitEvent")

    def join(self, StreamRef stream not None):
        """As `delay`, but an event in a capture that is still open draws `stream` into it."""
        cdef Scope scope
        cdef Capture capture
        if not self.capture_id:
            return self.delay(stream)
        enter_gpu(stream.device.index, &scope)
        try:
            self.stream.capture(&capture)
            if capture.id == self.capture_id:
                self.precede(stream, &capture)
        finally:
            leave_gpu(&scope)

    cpdef delay(self, StreamRef stream):
        """Makes later work on `stream` wait for the event."""
        cdef Scope scope
        cdef Capture capture
        enter_gpu(stream.device.index, &scope)
        try:
            stream.capture(&capture)
            self.precede(stream, &capture)
        finally:
            leave_gpu(&scope)


cdef CudaEvent record(StreamRef stream, Capture* capture):
    """Call it inside `enter_gpu`."""
    cdef int gpu = stream.device.index
    cdef CudaEvent event = CudaEvent.__new__(CudaEvent)
    event.stream, event.capture_id = stream, capture.id
    if spare_count[gpu]:
        spare_count[gpu] -= 1
        event.raw = spare_events[gpu][spare_count[gpu]]
    else:
        check(cu.EventCreate(&event.raw, EVENT_WITHOUT_TIMING), "cuEventCreate")
    check(cu.EventRecord(event.raw, stream.raw), "cuEventRecord")
    return event


cpdef CudaEvent record_event(StreamRef stream):
    """An event after what `stream` has queued; None if recording it would invalidate a capture."""
    cdef Scope scope
    cdef Capture capture
    enter_gpu(stream.device.index, &scope)
    try:
        stream.capture(&capture)
        return None if capture.blocked else record(stream, &capture)
    finally:
        leave_gpu(&scope)


cdef void note_destruction(void* flag) noexcept nogil:
    raise_flag(<int*>flag)  # on a driver thread, which may call neither CUDA nor Python


@cython.no_gc
@cython.final
cdef class GraphLife:
    """Lasts until a captured graph, and every instance of it, has been destroyed."""

    def __dealloc__(self):
        if self.destroyed != NULL and self.over():  # else the driver has yet to write there
            free(self.destroyed)

    cdef bint over(self) noexcept:
        return load_flag(self.destroyed)


cdef GraphLife life_of_graph(Capture* capture):
    """Call it inside `enter_gpu`."""
    global latest_graph
    cdef void* token
    if latest_graph is not None and latest_graph.capture_id == capture.id:
        return latest_graph
    cdef GraphLife life = GraphLife.__new__(GraphLife)
    life.capture_id = capture.id
    life.destroyed = <int*>calloc(1, sizeof(int))
    if life.destroyed == NULL:
        raise MemoryError
    check(
        cu.UserObjectCreate(&token, life.destroyed, note_destruction, 1, NO_DESTRUCTOR_SYNC),
        "cuUserObjectCreate",
    )
    check(
        cu.GraphRetainUserObject(capture.graph, token, 1, MOVE_REFERENCE),
        "cuGraphRetainUserObject",
    )
    latest_graph = life
    return life
