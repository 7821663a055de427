"""Reading a range of a file on several threads: one cannot copy as fast as the page cache gives."""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uintptr_t
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport pread

from tenspan._core.access cimport wait_on_host
from tenspan._core.device cimport CPU, PINNED
from tenspan._core.geometry cimport bytes_for, is_row_major
from tenspan._core.handle cimport Handle
from tenspan._core.threads cimport run_parallel

import os

from tenspan._core.threads import get_num_threads

cdef enum:
    # A read of `MANY_BYTES` or more repays waking every thread. Less is shared among a few.
    MANY_BYTES = 1 << 20
    SMALLEST_SHARE = 32 << 10
    SHARE_OF_FEW = 256 << 10
    LARGEST_SHARE = 2 << 20  # a huge page, so that one thread alone faults it in
    SHARES_A_THREAD = 4  # a thread that wakes late then delays nobody
    ROUND_BYTES = 128 << 20  # between two looks for Ctrl-C
    ENDED_EARLY = -1


cdef struct Job:
    int descriptor
    int64_t offset
    uintptr_t start
    uintptr_t end
    size_t share
    int failure


cdef void read_share(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef uintptr_t boundary = (job.start // job.share + number) * job.share
    cdef uintptr_t address = max(boundary, job.start), end = min(boundary + job.share, job.end)
    cdef ssize_t count
    while address < end:
        count = pread(
            job.descriptor, <void*>address, end - address, job.offset + (address - job.start)
        )
        if count > 0:
            address += count
        elif count == 0 or errno != EINTR:
            job.failure = errno if count else ENDED_EARLY
            return


def stamp_of(int descriptor):
    """The size and the time of the last change. `os.fstat` takes longer than a short read."""
    cdef struct_stat status
    cdef int failure
    with nogil:
        failure = errno if fstat(descriptor, &status) else 0
    if failure:
        raise OSError(failure, os.strerror(failure))
    return status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec


def read_fully(int descriptor, int64_t offset, target):
    """Fills a buffer, or a tensor of any dtype, from `offset` on. False if the file ends first."""
    cdef Py_buffer view
    if isinstance(target, Handle):
        return read_to_tensor(descriptor, offset, target)
    PyObject_GetBuffer(target, &view, PyBUF_WRITABLE)
    try:
        return read_in_rounds(descriptor, offset, <uintptr_t>view.buf, view.len)
    finally:
        PyBuffer_Release(&view)


cdef bint read_to_tensor(int descriptor, int64_t offset, Handle t) except -1:
    """`t` is the caller's private handle."""
    is_one_run = is_row_major(t.extents, t.steps, t.rank) and not t.nibble
    if t.frozen or not is_one_run or t.storage.device.code not in (CPU, PINNED):
        raise ValueError("a file is read only into writable, contiguous cpu or pinned memory")
    wait_on_host(t.storage, True)
    return read_in_rounds(descriptor, offset, <uintptr_t>t.data, bytes_for(t.count, t.element.bits))


cdef bint read_in_rounds(int descriptor, int64_t offset, uintptr_t start, int64_t nbytes) except -1:
    cdef int64_t done
    for done in range(0, nbytes, ROUND_BYTES):
        PyErr_CheckSignals()
        if not read_to(descriptor, offset + done, start + done, min(nbytes - done, ROUND_BYTES)):
            return False
    return True


cdef bint read_to(int descriptor, int64_t offset, uintptr_t start, size_t nbytes) except -1:
    cdef Job job = Job(descriptor, offset, start, start + nbytes, SHARE_OF_FEW, 0)
    cdef size_t shares
    if nbytes <= SHARE_OF_FEW:
        job.share = job.end  # one share, even where it crosses a multiple of the usual size
    elif nbytes >= MANY_BYTES:
        job.share, shares = LARGEST_SHARE, SHARES_A_THREAD * get_num_threads()
        while job.share > SMALLEST_SHARE and job.share * shares > nbytes:
            job.share //= 2
    with nogil:
        run_parallel(read_share, &job, (job.end - 1) // job.share - start // job.share + 1)
    if job.failure > 0:
        raise OSError(job.failure, os.strerror(job.failure))
    return job.failure == 0
