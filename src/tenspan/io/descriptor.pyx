"""Reading tensors' bytes from a file that must not have changed."""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.stat cimport fstat, struct_stat

from tenspan._core.access cimport wait_on_host
from tenspan._core.device cimport CPU, PINNED
from tenspan._core.geometry cimport bytes_for, is_row_major
from tenspan._core.handle cimport Handle
from tenspan.io.parallel_read cimport read_fully

import os

cdef enum:
    # Short reads that follow each other share a system call, which costs more than their bytes.
    SHORT_READ = 8 << 10
    AHEAD_BYTES = 64 << 10


cdef class Descriptor:
    """The compiled base of `OpenFile`, which words the errors."""

    def __cinit__(self):
        self.descriptor, self.ahead = -1, b""

    def __init__(self, int descriptor):
        cdef struct_stat status = status_of(descriptor)
        self.descriptor, self.size = descriptor, status.st_size
        self.seconds, self.nanoseconds = status.st_mtim.tv_sec, status.st_mtim.tv_nsec

    cpdef read_into(self, int64_t offset, target, bint uncached=False):
        """Fills a buffer, or the caller's private tensor of any dtype, past the caches if asked."""
        cdef Py_buffer view
        cdef Handle t
        if isinstance(target, Handle):
            t = <Handle>target
            is_one_run = is_row_major(t.c_shape, t.c_strides, t.rank) and not t.nibble
            if t.c_readonly or not is_one_run or t.storage.device.code not in (CPU, PINNED):
                raise ValueError("a file is read only into writable, contiguous host memory")
            wait_on_host(t.storage, True)
            self.read_to(offset, t.data, bytes_for(t.count, t.element.bits), uncached)
            return
        PyObject_GetBuffer(target, &view, PyBUF_WRITABLE)
        try:
            self.read_to(offset, <char*>view.buf, view.len, uncached)
        finally:
            PyBuffer_Release(&view)

    cpdef require_unchanged(self):
        cdef struct_stat status = status_of(self.descriptor)
        if (
            status.st_size != self.size
            or status.st_mtim.tv_sec != self.seconds
            or status.st_mtim.tv_nsec != self.nanoseconds
        ):
            raise self._overwritten()

    cdef int read_to(self, int64_t offset, char* address, int64_t nbytes, bint uncached) except -1:
        cdef bint is_complete = (
            nbytes <= SHORT_READ and self.copy_from_ahead(offset, address, nbytes)
        ) or read_fully(self.descriptor, offset, <uintptr_t>address, nbytes, uncached)
        self.last_stop = offset + nbytes
        self.require_unchanged()
        if not is_complete:
            raise self._truncated(offset + nbytes)
        return 0

    cdef bint copy_from_ahead(self, int64_t offset, char* address, int64_t nbytes) except -1:
        cdef bytes ahead = self.ahead
        cdef int64_t start = self.ahead_start, length
        if not start <= offset <= start + len(ahead) - nbytes:
            start, length = offset, min(AHEAD_BYTES, self.size - offset)
            if offset != self.last_stop or length <= nbytes:
                return False
            ahead = PyBytes_FromStringAndSize(NULL, length)
            if not read_fully(self.descriptor, start, <uintptr_t>PyBytes_AS_STRING(ahead), length):
                return False
            self.ahead, self.ahead_start = ahead, start
        memcpy(address, PyBytes_AS_STRING(ahead) + (offset - start), nbytes)
        return True


cdef struct_stat status_of(int descriptor) except *:
    cdef struct_stat status
    cdef int failure
    with nogil:
        failure = errno if fstat(descriptor, &status) else 0
    if failure:
        raise OSError(failure, os.strerror(failure))
    return status
