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
    cdef bint implicit

    cdef int capture(self, Capture* capture) except -1


cdef inline bint same_stream(StreamRef a, StreamRef b) noexcept:
    return a.identity == b.identity and a.device is b.device


cdef inline bint includes(list streams, StreamRef wanted) except -1:
    for stream in streams:
        if same_stream(<StreamRef>stream, wanted):
            return True
    return False


cpdef StreamRef wrap_stream(uintptr_t handle, int gpu, object owner=*)
cdef StreamRef implicit_stream(uintptr_t handle, int gpu, object owner)
cdef StreamRef named_stream(object spec, int gpu)
cpdef int refuse_capture(object stream, str work, str remedy) except -1
