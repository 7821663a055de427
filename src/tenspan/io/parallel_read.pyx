"""Reading a range of a file on several threads: one cannot copy as fast as the page cache gives."""

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uintptr_t
from posix.types cimport off_t
from posix.unistd cimport pread

from tenspan._core.threads cimport run_parallel
from tenspan.ops.cpu.kernels cimport copy_uncached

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
    RELAY_BYTES = 64 << 10
    ENDED_EARLY = -1

ctypedef ssize_t (*Read)(int descriptor, void* into, size_t most, off_t offset) noexcept nogil


cdef struct Job:
    Read read
    int descriptor
    int64_t offset
    uintptr_t start
    uintptr_t end
    size_t share
    int failure


cdef ssize_t pread_uncached(int descriptor, void* into, size_t most, off_t offset) noexcept nogil:
    """The kernel writes through the caches, so the bytes stop in a buffer that stays there."""
    cdef char[RELAY_BYTES] relay
    cdef ssize_t count = pread(descriptor, relay, min(most, sizeof(relay)), offset)
    if count > 0:
        copy_uncached(<char*>into, relay, count)
    return count


cdef void read_share(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef uintptr_t boundary = (job.start // job.share + number) * job.share
    cdef uintptr_t address = max(boundary, job.start), end = min(boundary + job.share, job.end)
    cdef ssize_t count
    while address < end:
        count = job.read(
            job.descriptor, <void*>address, end - address, job.offset + (address - job.start)
        )
        if count > 0:
            address += count
        elif count == 0 or errno != EINTR:
            job.failure = errno if count else ENDED_EARLY
            return


cdef bint read_fully(
    int descriptor, int64_t offset, uintptr_t start, int64_t nbytes, bint uncached=False
) except -1:
    """Fills the memory from `offset` on. False if the file ends first."""
    cdef Read read = pread_uncached if uncached and nbytes > SHARE_OF_FEW else <Read>pread
    cdef int64_t done, size
    for done in range(0, nbytes, ROUND_BYTES):
        PyErr_CheckSignals()
        size = min(nbytes - done, ROUND_BYTES)
        if not read_to(read, descriptor, offset + done, start + done, size):
            return False
    return True


cdef bint read_to(
    Read read, int descriptor, int64_t offset, uintptr_t start, size_t nbytes
) except -1:
    cdef Job job = Job(read, descriptor, offset, start, start + nbytes, SHARE_OF_FEW, 0)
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
