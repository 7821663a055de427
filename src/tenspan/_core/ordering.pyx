"""Ordering tenspan's own work on a tensor after all earlier work that conflicts with it."""

cimport cython

from tenspan._core.access cimport hand_to_stream, note_arrival, note_write, wait_on_host
from tenspan._core.device cimport CUDA
from tenspan._core.driver cimport enter_gpu, leave_gpu
from tenspan._core.event cimport GraphLife, life_of_graph, record
from tenspan._core.storage cimport Storage
from tenspan._core.stream cimport as_stream

from tenspan._core.errors import DeviceError


def host_access(Handle t not None, bint write=False):
    """Blocks until the CPU may read, or write, this tensor."""
    cdef Storage storage = t.storage
    wait_on_host(storage, write)


def export_to_stream(Handle t not None, StreamRef stream not None, bint standing=False):
    """Makes `stream` wait for the tensor's work, and counts what it queues as a write.

    `t`, a private view, counts as an export from now on, or another use could forget `stream`
    before the real export is made.
    """
    cdef Storage storage = t.storage
    t._hold_storage(storage)
    hand_to_stream(storage, stream, standing)


def record_use(Handle t not None, StreamRef stream not None):
    """Counts what `stream` has queued so far as a write."""
    cdef Storage storage = t.storage
    note_write(storage, stream)


def record_arrival(Handle t not None, StreamRef stream not None):
    """Orders every use of a new import after what its producer's `stream` has queued."""
    cdef Storage storage = t.storage
    note_arrival(storage, stream)


cdef StreamRef stream_on_gpu_of(object spec, Handle t):
    cdef StreamRef stream = as_stream(spec, t.storage.device.index)
    if stream.device is not t.storage.device:
        raise ValueError(
            f"the stream is on {stream.device} but the tensor is on {t.storage.device}; "
            "pass a stream of the tensor's GPU"
        )
    return stream


cdef StreamRef stream_of(object spec, Handle first, Handle second):
    """`stream_for`, of two tensors."""
    cdef Handle t = first if first.storage.device.code == CUDA else second
    return stream_on_gpu_of(spec, t) if t.storage.device.code == CUDA else as_stream(spec)


def stream_for(spec, *tensors):
    """The stream that `stream=spec` means, for work on the GPU of the first tensor on one."""
    cdef Handle t
    for t in tensors:
        if t.storage.device.code == CUDA:
            return stream_on_gpu_of(spec, t)
    return as_stream(spec)


cdef int queue_write(Handle dst, Handle src, StreamRef stream, Submit submit, void* work) except -1:
    """Calls `submit` inside `Queued`, at a fraction of the cost of `with`. `src` may be None."""
    cdef Queued queued = Queued.__new__(Queued)
    cdef bint failing = True
    queued.stream, queued.ordered = stream, True
    queued.reads, queued.writes = () if src is None else (src.storage,), (dst.storage,)
    queued.open()
    try:
        submit(work, stream)
        failing = False
    finally:
        queued.close(failing)
    return 0


# It holds storages only from its making to its `close`, so no cycle through it lasts.
@cython.no_gc
@cython.final
@cython.freelist(4)
cdef class Queued:
    """Work queued on `stream` inside `with` follows earlier conflicting work, and is remembered.

    Work that is not `ordered` follows only the memory's arrival.
    """

    def __init__(self, StreamRef stream not None, reads=(), writes=(), bint ordered=True):
        self.stream, self.ordered = stream, ordered
        self.reads = tuple([(<Handle?>t).storage for t in reads])
        self.writes = tuple([(<Handle?>t).storage for t in writes])

    def __enter__(self):
        self.open()
        return self

    def __exit__(self, *exception):
        self.close(exception[0] is not None)

    cdef int open(self) except -1:
        cdef bint opened = False
        self.awaited = []
        enter_gpu(self.stream.device.index, &self.scope)
        try:
            self.stream.capture(&self.capture)
            if self.capture.blocked:
                raise DeviceError(
                    "the default stream cannot be used while a blocking stream captures a graph; "
                    "pass stream="
                )
            self.follow(self.reads, False)
            self.follow(self.writes, True)
            opened = True
        finally:
            if not opened:
                leave_gpu(&self.scope)
        return 0

    cdef int follow(self, tuple storages, bint writing) except -1:
        cdef Storage storage
        cdef CudaEvent event
        for storage in storages:
            storage.validate()
            if storage.usage is None:
                continue
            if self.ordered:
                for event in storage.usage.conflicts(writing, storage.exports > 0, None):
                    event.precede(self.stream, &self.capture)
                    self.awaited.append(event)
            elif storage.usage.arrival is not None:
                event = storage.usage.arrival
                event.precede(self.stream, &self.capture)
        return 0

    cdef int close(self, bint failing) except -1:
        try:
            self.remember()  # after an error too: part of the work may be queued
        except DeviceError:
            if not failing:
                raise
        finally:
            leave_gpu(&self.scope)
            self.reads = self.writes = self.awaited = None
        return 0

    cdef int remember(self) except -1:
        cdef Storage storage
        cdef GraphLife life
        self.event = record(self.stream, &self.capture)
        for storage in self.reads:
            storage.used().add_read(self.event)
        for storage in self.writes:
            storage.used().add_sole_write(self.event, self.awaited)
        if self.capture.graph != NULL:  # each replay uses the memory again
            life = life_of_graph(&self.capture)
            for storage in self.reads + self.writes:
                storage.usage.add_graph(life)
        return 0
