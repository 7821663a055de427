"""Ordering tenspan's own work on a tensor after all earlier work that conflicts with it."""

cimport cython

from tenspan._core.access cimport (
    framework_streams, hand_to_stream, note_arrival, note_write, wait_on_host,
)
from tenspan._core.device cimport CUDA, Device
from tenspan._core.driver cimport enter_gpu, leave_gpu
from tenspan._core.event cimport GraphLife, life_of_graph, record, record_event
from tenspan._core.frameworks cimport Frameworks, frameworks_on
from tenspan._core.retire cimport collect_some, waiting
from tenspan._core.storage cimport frameworks_of
from tenspan._core.stream cimport includes, same_stream
from tenspan._core.stream_choice cimport as_stream

from tenspan._core.errors import DeviceError

cdef Py_ssize_t guarded = 0


cdef Py_ssize_t guarded_calls() noexcept:
    """How many threads have found such memory to be there, and not yet queued their work on it."""
    return guarded


cdef inline void count_guarded(Queued queued, bint is_guarded) noexcept:
    global guarded
    guarded += is_guarded - queued.is_guarded
    queued.is_guarded = is_guarded


def host_access(Handle t not None, bint write=False):
    """Blocks until the CPU may read, or write, this tensor."""
    cdef Storage storage = t.storage
    wait_on_host(storage, write)


def export_to_stream(
    Handle t not None, StreamRef stream not None, Frameworks consumers=0, bint standing=False
):
    """Makes `stream` wait for the tensor's work, and counts what it queues as a write.

    `t`, a private view, counts as an export from now on, or another use could forget `stream`
    before the real export is made.
    """
    cdef Storage storage = t.storage
    t._hold_storage(storage)
    hand_to_stream(storage, stream, consumers, standing)


def expose(Handle t not None):
    """Notes that code outside tenspan has the bare address, for as long as the storage lives."""
    t.storage.is_private = False


def record_use(Handle t not None, StreamRef stream not None):
    """Counts what `stream` has queued so far as a write."""
    cdef Storage storage = t.storage
    note_write(storage, stream)


def record_arrival(Handle t not None, StreamRef stream not None, Frameworks source=0):
    """Orders every use of a new import after what its producer's `stream` has queued."""
    cdef Storage storage = t.storage
    note_arrival(storage, stream, source)
    note_import(t)


def note_import(Handle t not None):
    """Has a wrapped address checked as any import's is, in case its pool sleeps."""
    if t.storage.start == NULL:
        t.storage.start = t.storage.stop = t.data


def forget_arrival(Handle t not None):
    """Lets unordered work on a new import start before its framework's queued work has run."""
    if t.storage.frameworks and t.storage.usage is not None:
        t.storage.usage.arrival = None


cdef StreamRef stream_on(object spec, Device device, Frameworks frameworks):
    if device.code != CUDA:
        return as_stream(spec, -1, frameworks)
    cdef StreamRef stream = as_stream(spec, device.index, frameworks)
    if stream.device is not device:
        raise ValueError(
            f"the stream is on {stream.device} but the tensor is on {device}; "
            "pass a stream of the tensor's GPU"
        )
    return stream


cdef StreamRef stream_of(object spec, Handle first, Handle second):
    """`stream_for`, of two tensors."""
    cdef Handle t = first if first.storage.device.code == CUDA else second
    return stream_on(
        spec, t.storage.device, frameworks_of(first.storage) | frameworks_of(second.storage)
    )


def stream_for(spec, Handle first not None, *others):
    """The stream that `stream=spec` means for work on these tensors, on the first one's GPU."""
    cdef Handle t
    cdef Device device = first.storage.device
    cdef Frameworks frameworks = frameworks_of(first.storage)
    for t in others:
        frameworks |= frameworks_of(t.storage)
        if device.code != CUDA:
            device = t.storage.device
    return stream_on(spec, device, frameworks)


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

    It also follows the current stream of each framework that can use the memory. On an implicit
    stream it behaves as those frameworks' own operation would: their streams then wait for it, and
    so does the host if others can reach host memory that it uses.

    Work that is not `ordered`, on a named stream, follows only the memory's arrival.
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
            if waiting:  # else a loop that never allocates would hold every import that it drops
                for _ in range(len(self.reads) + len(self.writes)):
                    collect_some(True)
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
                count_guarded(self, False)
                leave_gpu(&self.scope)
        return 0

    cdef int follow(self, tuple storages, bint writing) except -1:
        cdef Storage storage
        cdef CudaEvent event
        for storage in storages:
            if storage.check_unmoved != NULL or storage.start != NULL:
                count_guarded(self, True)
            storage.validate()
            storage.used().gpu = self.stream.device.index
            storage.usage.caller_orders = not (self.ordered or self.stream.implicit)
            if frameworks_of(storage) and not storage.usage.caller_orders:
                self.follow_frameworks(storage)
            if storage.device.code != CUDA and self.stream.implicit and storage.others_can_reach():
                self.blocks_host = True
            if self.ordered:
                for event in storage.usage.conflicts(writing, storage.is_exported(), None):
                    event.precede(self.stream, &self.capture)
                    self.awaited.append(event)
            elif storage.usage.arrival is not None:
                event = storage.usage.arrival
                event.precede(self.stream, &self.capture)
        return 0

    cdef int follow_frameworks(self, Storage storage) except -1:
        cdef StreamRef other
        cdef CudaEvent event
        for other in framework_streams(storage, self.stream.device.index):
            if same_stream(other, self.stream):
                continue
            if self.followed is None:
                self.followed = []
            if not includes(self.followed, other) and (event := record_event(other)) is not None:
                if event.capture_id and event.capture_id != self.capture.id:
                    raise DeviceError(
                        "the framework that owns this memory is capturing a graph, which this "
                        "call's stream is no part of, so no replay would repeat the call; leave "
                        "out stream=, or first make that stream wait for the capturing one"
                    )
                event.precede(self.stream, &self.capture)
                self.followed.append(other)
        return 0

    cdef int close(self, bint failing) except -1:
        try:
            self.remember()  # after an error too, since part of the work may be queued
            if self.followed is not None and self.stream.implicit:
                for other in self.followed:
                    self.event.delay(other)
        except DeviceError:
            if not failing:
                raise
        finally:
            count_guarded(self, False)
            leave_gpu(&self.scope)
            self.reads = self.writes = self.awaited = self.followed = None
        return self.event.wait() if self.blocks_host and not failing else 0

    cdef int remember(self) except -1:
        cdef Storage storage
        cdef GraphLife life
        cdef Frameworks replaying
        self.event = record(self.stream, &self.capture)
        self.event.is_own = True
        for storage in self.reads:
            storage.usage.add_read(self.event)
        for storage in self.writes:
            storage.usage.add_sole_write(self.event, self.awaited)
        if self.capture.graph != NULL:  # each replay uses the memory again
            life, replaying = life_of_graph(&self.capture), frameworks_on(self.stream)
            for storage in self.reads + self.writes:
                storage.usage.add_graph(life)
                storage.frameworks |= replaying
        return 0
