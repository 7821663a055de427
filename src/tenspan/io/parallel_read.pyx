"""Reading a range of a file on several threads: one cannot copy as fast as the page cache gives."""

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free, malloc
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


cdef struct Job:
    int descriptor
    int64_t offset
    uintptr_t start
    uintptr_t end
    size_t share
    bint uncached
    int failure


cdef void read_share(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef uintptr_t boundary = (job.start // job.share + number) * job.share
    cdef uintptr_t address = max(boundary, job.start), end = min(boundary + job.share, job.end)
    cdef ssize_t count
    # The kernel writes through the caches, so bytes that must not stay there stop in a relay.
    cdef char* relay = <char*>malloc(RELAY_BYTES) if job.uncached else NULL
    cdef int64_t offset
    while address < end:
        offset = job.offset + (address - job.start)
        if relay == NULL:
            count = pread(job.descriptor, <void*>address, end - address, offset)
        else:
            count = pread(job.descriptor, relay, min(end - address, <size_t>RELAY_BYTES), offset)
            if count > 0:
                copy_uncached(<char*>address, relay, count)
        if count > 0:
            address += count
        elif count == 0 or errno != EINTR:
            job.failure = errno if count else ENDED_EARLY
            break
    free(relay)


cdef bint read_fully(
    int descriptor, int64_t offset, uintptr_t start, int64_t nbytes, bint uncached=False
) except -1:
    """Fills the memory from `offset` on. False if the file ends first."""
    cdef int64_t done, size
    for done in range(0, nbytes, ROUND_BYTES):
        PyErr_CheckSignals()
        size = min(nbytes - done, ROUND_BYTES)
        if not read_to(descriptor, offset + done, start + done, size, uncached):
            return False
    return True


cdef bint read_to(
    int descriptor, int64_t offset, uintptr_t start, size_t nbytes, bint uncached
) except -1:
    cdef Job job = Job(descriptor, offset, start, start + nbytes, SHARE_OF_FEW, uncached, 0)
    cdef size_t shares
    if nbytes <= SHARE_OF_FEW:
        job.share = job.end  # one share, even where it crosses a multiple of the usual size
        job.uncached = False
    elif nbytes >= MANY_BYTES:
        job.share, shares = LARGEST_SHARE, SHARES_A_THREAD * get_num_threads()
        while job.share > SMALLEST_SHARE and job.share * shares > nbytes:
            job.share //= 2
    with nogil:
        run_parallel(read_share, &job, (job.end - 1) // job.share - start // job.share + 1)
    if job.failure > 0:
        raise OSError(job.failure, os.strerror(job.failure))
    return job.failure == 0
