cimport cython

from tenspan._core.driver cimport Scope
from tenspan._core.handle cimport Handle
from tenspan._core.event cimport CudaEvent
from tenspan._core.storage cimport Storage
from tenspan._core.stream cimport Capture, StreamRef


@cython.final
cdef class Queued:
    cdef StreamRef stream
    cdef tuple reads
    cdef tuple writes
    cdef list awaited
    cdef list followed  # the frameworks' streams, other than `stream`
    cdef bint ordered
    cdef bint blocks_host
    cdef bint is_guarded  # A check says whether the memory of one of its storages is still there.
    cdef Scope scope
    cdef Capture capture
    cdef readonly CudaEvent event

    cdef int open(self) except -1
    cdef int close(self, bint failing) except -1
    cdef int follow(self, tuple storages, bint writing) except -1
    cdef int follow_frameworks(self, Storage storage) except -1
    cdef int remember(self) except -1


ctypedef int (*Submit)(void* work, StreamRef stream) except -1

cdef Py_ssize_t guarded_calls() noexcept
cdef int queue_write(Handle dst, Handle src, StreamRef stream, Submit submit, void* work) except -1
cdef StreamRef stream_of(object spec, Handle first, Handle second)
