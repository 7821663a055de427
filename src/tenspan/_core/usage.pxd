from libc.stdint cimport uint64_t

from tenspan._core.event cimport GraphLife, CudaEvent
from tenspan._core.frameworks cimport Frameworks
from tenspan._core.stream cimport StreamRef


cdef class Usage:
    cdef list writes
    cdef list reads
    cdef list consumers
    cdef list standing_consumers
    cdef list graphs
    cdef CudaEvent arrival
    cdef Frameworks exported_to
    cdef int gpu
    cdef bint caller_orders

    cdef list conflicts(self, bint writing, bint exported, StreamRef spared)
    cdef bint is_written_in(self, uint64_t capture_id) noexcept
    cdef int add_read(self, CudaEvent event) except -1
    cdef int add_write(self, CudaEvent event) except -1
    cdef int add_sole_write(self, CudaEvent event, list awaited) except -1
    cdef int add_consumer(self, StreamRef stream, bint standing) except -1
    cdef int end_exports(self) except -1
    cdef void end_exports_quietly(self) noexcept
    cdef int add_graph(self, GraphLife life) except -1
    cdef bint idle(self, bint wait) except -1
    cdef bint only_on(self, StreamRef stream) except -1
