"""References to CUDA streams, ours or anyone's."""

from tenspan._core.device cimport CUDA, from_code
from tenspan._core.driver cimport (
    CAPTURE_IMPLICIT, MAX_GPUS, SUCCESS, Scope, check, cu, current_gpu, enter_gpu,
    gpu_of_context, leave_gpu, require_gpu,
)

import operator

from tenspan._core.errors import DeviceError


cdef extern from "<pthread.h>" nogil:
    unsigned long pthread_self()

cdef enum:
    NOT_CAPTURING = 0
    CAPTURE_INVALIDATED = 2

cdef list named_legacy = [None] * MAX_GPUS
cdef list implicit_legacy = [None] * MAX_GPUS


cdef class StreamRef:
    """A stream handle with its GPU, and the object that keeps it alive.

    An `implicit` one was not named by the caller. Work on it is ordered as a framework's own
    operation would be: see `Queued`.
    """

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
        capture.blocked = status == CAPTURE_IMPLICIT or state == CAPTURE_INVALIDATED
        if capture.blocked or state == NOT_CAPTURING:
            capture.id, capture.graph = 0, NULL
        return 0


cdef inline StreamRef refer_to(uintptr_t handle, int gpu, object owner, bint implicit):
    cdef StreamRef stream
    cdef list legacy = implicit_legacy if implicit else named_legacy
    require_gpu(gpu)
    if handle <= LEGACY_STREAM and legacy[gpu] is not None:
        return legacy[gpu]
    stream = StreamRef.__new__(StreamRef)
    stream.device, stream.implicit = from_code(CUDA, gpu), implicit
    if handle <= LEGACY_STREAM:
        handle = LEGACY_STREAM
        legacy[gpu] = stream
    else:
        stream.owner = owner
    stream.raw = <void*>handle
    stream.identity = pthread_self() if handle == PER_THREAD_STREAM else handle
    return stream


cpdef StreamRef wrap_stream(uintptr_t handle, int gpu, object owner=None):
    """A reference to a stream known to be on `gpu`."""
    return refer_to(handle, gpu, owner, False)


cdef StreamRef implicit_stream(uintptr_t handle, int gpu, object owner):
    return refer_to(handle, gpu, owner, True)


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
    if type(spec).__module__.startswith("cupy.") and hasattr(spec, "ptr"):  # likewise CuPy
        return foreign_handle(operator.index(spec.ptr))
    raise TypeError(
        "stream must be a tenspan, torch, CuPy or cuda.core stream, or a raw handle, "
        f"not {type(spec).__name__}"
    )


cdef StreamRef named_stream(object spec, int gpu):
    """Any library's stream, or a raw handle. Default streams are those of `gpu`, if not -1."""
    cdef void* context = NULL
    if isinstance(spec, StreamRef):
        if (<StreamRef>spec).device is None:
            raise ValueError("this stream was never initialised")
        return spec
    cdef uintptr_t handle = foreign_handle(spec)
    if handle <= PER_THREAD_STREAM:
        return wrap_stream(handle, gpu if gpu >= 0 else current_gpu())
    require_gpu(0)
    check(cu.StreamGetCtx(<void*>handle, &context), "cuStreamGetCtx")
    return wrap_stream(handle, gpu_of_context(context), spec)


cpdef int refuse_capture(object stream, str work, str remedy) except -1:
    """For work that the host takes part in, which a graph's replay could not repeat."""
    if stream._capturing:
        raise DeviceError(f"{work} cannot be captured in a graph; {remedy}")
    return 0
