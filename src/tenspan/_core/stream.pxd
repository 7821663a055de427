from libc.stdint cimport uint64_t, uintptr_t

from tenspan._core.device cimport Device

cdef enum:
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2

# A stream's part in a graph capture. `id` is 0 outside one.
cdef struct Capture:
    uint64_t id
    void* graph
    bint blocked  # the legacy stream, unusable while a blocking stream captures


cdef class StreamRef:
    cdef readonly Device device
    cdef void* raw
    cdef uintptr_t identity
    cdef object owner

    cdef int capture(self, Capture* capture) except -1


cdef inline bint same_stream(StreamRef a, StreamRef b) noexcept:
    return a.identity == b.identity and a.device is b.device


cpdef StreamRef wrap_stream(uintptr_t handle, int gpu, object owner=*)
cpdef StreamRef as_stream(object spec, int gpu=*)
cdef bint any_capture_seen(object spec) except -1
