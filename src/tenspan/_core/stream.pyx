"""References to CUDA streams, ours or anyone's, and each thread's current one."""

from tenspan._core.device cimport CUDA, from_code
from tenspan._core.driver cimport (
    CAPTURE_IMPLICIT, MAX_GPUS, SUCCESS, Scope, check, cu, current_gpu, enter_gpu,
    gpu_of_context, leave_gpu, require_gpu,
)

import operator
import threading


cdef extern from "<pthread.h>" nogil:
    unsigned long pthread_self()

cdef enum:
    NOT_CAPTURING = 0
    CAPTURE_VOIDED = 2

cdef list legacy_streams = [None] * MAX_GPUS

# Each gives a framework's current stream, or None. The interop modules add them.
framework_streams = []

# As `stream=`, it names the thread's current stream, where None would name none.
cdef object current = object()
CURRENT = current


class _ThreadState(threading.local):
    entered = ()


cdef object thread_state = _ThreadState()
cdef Py_ssize_t entered_in_all = 0  # by all threads: reading a thread's own state is slow


cdef class StreamRef:
    """A stream handle with its GPU, and the object that keeps it alive."""

    def _bind(self, uintptr_t handle, Device device not None):
        self.raw, self.identity, self.device = <void*>handle, handle, device

    @property
    def handle(self):
        """The driver's `CUstream`, as an int."""
        return <uintptr_t>self.raw

    @property
    def _capturing(self):
        cdef Scope scope
        cdef Capture capture
        enter_gpu(self.device.index, &scope)
        try:
            self.capture(&capture)
        finally:
            leave_gpu(&scope)
        return capture.id != 0 or capture.blocked

    @property
    def _idle(self):
        cdef Scope scope
        if self._capturing:
            return False
        enter_gpu(self.device.index, &scope)
        cdef int status = cu.StreamQuery(self.raw)
        leave_gpu(&scope)
        return status == SUCCESS

    cdef int capture(self, Capture* capture) except -1:
        """Call it inside `enter_gpu`."""
        cdef int state = 0
        cdef int status = cu.StreamGetCaptureInfo(
            self.raw, &state, &capture.id, &capture.graph, NULL, NULL
        )
        if status != CAPTURE_IMPLICIT:
            check(status, "cuStreamGetCaptureInfo")
        capture.blocked = status == CAPTURE_IMPLICIT or state == CAPTURE_VOIDED
        if capture.blocked or state == NOT_CAPTURING:
            capture.id, capture.graph = 0, NULL
        return 0


cpdef StreamRef wrap_stream(uintptr_t handle, int gpu, object owner=None):
    """A reference to a stream known to be on `gpu`."""
    cdef StreamRef stream
    require_gpu(gpu)
    if handle <= LEGACY_STREAM and legacy_streams[gpu] is not None:
        return legacy_streams[gpu]
    stream = StreamRef.__new__(StreamRef)
    stream.device = from_code(CUDA, gpu)
    if handle <= LEGACY_STREAM:
        handle = LEGACY_STREAM
        legacy_streams[gpu] = stream
    else:
        stream.owner = owner
    stream.raw = <void*>handle
    stream.identity = pthread_self() if handle == PER_THREAD_STREAM else handle
    return stream


cdef object foreign_handle(object spec):
    if isinstance(spec, int) and not isinstance(spec, bool):
        if not 0 <= spec < 1 << 64 or PER_THREAD_STREAM < spec < 4096:
            raise ValueError(f"stream={spec} is not a stream handle; pass a stream or its address")
        return spec
    protocol = getattr(spec, "__cuda_stream__", None)
    if protocol is not None:
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"__cuda_stream__ version {version!r} is unknown; tenspan reads 0")
        return foreign_handle(operator.index(handle))
    if hasattr(spec, "cuda_stream"):  # torch, before it spoke the protocol
        return foreign_handle(operator.index(spec.cuda_stream))
    raise TypeError(
        "stream must be a tenspan, torch, CuPy or cuda.core stream, or a raw handle, "
        f"not {type(spec).__name__}"
    )


cpdef StreamRef as_stream(object spec, int gpu=-1):
    """The stream that a `stream=` argument means. Default streams are those of `gpu`, if given."""
    cdef StreamRef stream
    cdef void* context = NULL
    if isinstance(spec, StreamRef):
        if (<StreamRef>spec).device is None:
            raise ValueError("this stream was never initialised")
        return spec
    if spec is current:
        spec = None
    if spec is None and entered_in_all:
        for stream in <tuple>thread_state.entered:
            if gpu < 0 or stream.device.index == gpu:
                return stream
    cdef uintptr_t handle = 0 if spec is None else foreign_handle(spec)
    if handle <= PER_THREAD_STREAM:
        return wrap_stream(handle, gpu if gpu >= 0 else current_gpu())
    require_gpu(0)
    check(cu.StreamGetCtx(<void*>handle, &context), "cuStreamGetCtx")
    return wrap_stream(handle, gpu_of_context(context), spec)


def enter_stream(stream):
    """Makes `stream` the thread's current one, until `leave_stream`."""
    global entered_in_all
    thread_state.entered = (as_stream(stream), *thread_state.entered)
    entered_in_all += 1


def leave_stream():
    global entered_in_all
    if thread_state.entered:
        thread_state.entered = thread_state.entered[1:]
        entered_in_all -= 1


cdef bint any_capture_seen(object spec) except -1:
    """Whether `spec`, or a framework's current stream, is capturing a graph."""
    for stream in [spec, *[probe() for probe in framework_streams]]:
        if as_stream(stream)._capturing:
            return True
    return False
