from libc.stdint cimport uint64_t

from tenspan._core.stream cimport Capture, StreamRef


cdef class CudaEvent:
    cdef readonly StreamRef stream
    cdef void* raw
    cdef uint64_t capture_id
    cdef bint finished
    cdef bint is_own  # it follows tenspan's work, and not merely a consumer's queue

    cpdef bint done(self) except -1
    cpdef int wait(self) except -1
    cdef int precede(self, StreamRef stream, Capture* capture) except -1
    cpdef delay(self, StreamRef stream)


cdef class GraphLife:
    cdef int* destroyed
    cdef uint64_t capture_id

    cdef bint over(self) noexcept


cdef CudaEvent record(StreamRef stream, Capture* capture)
cpdef CudaEvent record_event(StreamRef stream)
cdef GraphLife life_of_graph(Capture* capture)
