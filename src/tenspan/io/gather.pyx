"""Reading many strided ranges of files at once, on several threads."""

from libc.errno cimport EINTR, ENOMEM, errno
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.unistd cimport pread

from tenspan._core.threads cimport run_parallel_beside
from tenspan.ops.cpu.kernels cimport copy_uncached

import os

from tenspan._core.threads import get_num_threads

cdef enum:
    SMALLEST_SHARE = 64 << 10
    LARGEST_SHARE = 2 << 20  # This is a huge page, so that one thread alone faults it in.
    SHARES_A_THREAD = 4
    RELAY_BYTES = 128 << 10
    LONGEST_GAP = 4 << 10  # Reading through a gap this long costs as much as another system call.
    ENDED_EARLY = -1


cdef struct Range:
    # `count` runs of `run` bytes lie `stride` apart from `offset` on, and go to `address`.
    int64_t descriptor, offset, run, count, stride, address
    int64_t end  # This is the number of bytes in this range and those before it.


cdef struct Job:
    Range* ranges
    int64_t count
    int64_t share
    bint uncached
    int failure


cdef bint read_exactly(Job* job, Range* each, char* to, int64_t n, int64_t offset) noexcept nogil:
    cdef ssize_t got
    while n:
        got = pread(each.descriptor, to, n, offset)
        if got > 0:
            to, n, offset = to + got, n - got, offset + got
        elif got == 0 or errno != EINTR:
            job.failure = errno if got else ENDED_EARLY
            return False
    return True


cdef void pick(char* to, char* relay, int64_t run, int64_t count, int64_t stride) noexcept nogil:
    cdef int64_t number
    for number in range(count):
        memcpy(to + number * run, relay + number * stride, run)


cdef void read_part(Job* job, Range* each, int64_t start, int64_t stop, char* relay) noexcept nogil:
    """The bytes from `start` to `stop` of the range's runs, laid end to end."""
    cdef int64_t within, offset, size, runs
    cdef char* to
    while start < stop:
        within, to = start % each.run, <char*>each.address + start
        offset = each.offset + start // each.run * each.stride + within
        size, runs = min(each.run - within, stop - start), 0
        if within == 0 and each.stride - each.run <= LONGEST_GAP:
            runs = min((stop - start) // each.run, RELAY_BYTES // each.stride)
        if runs > 1:
            if not read_exactly(job, each, relay, (runs - 1) * each.stride + each.run, offset):
                return
            pick(to, relay, each.run, runs, each.stride)
            size = runs * each.run
        elif job.uncached:
            # The kernel writes through the caches, so bytes that must not stay there stop here.
            size = min(size, <int64_t>RELAY_BYTES)
            if not read_exactly(job, each, relay, size, offset):
                return
            copy_uncached(to, relay, size)
        elif not read_exactly(job, each, to, size, offset):
            return
        start += size


cdef void read_share(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef int64_t start = number * job.share, low = 0, high = job.count - 1, middle, first
    cdef int64_t stop = min(start + job.share, job.ranges[high].end)
    cdef Range* each
    cdef char* relay = <char*>malloc(RELAY_BYTES)
    if relay == NULL:
        job.failure = ENOMEM
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if job.ranges[middle].end <= start else (low, middle)
    each = job.ranges + low
    while start < stop and not job.failure:
        first = each.end - each.run * each.count
        read_part(job, each, start - first, min(stop, each.end) - first, relay)
        start, each = each.end, each + 1
    free(relay)


def gather(list ranges not None, bint uncached, other_work):
    """Each is (descriptor, offset, run, count, stride, address). False if a file ends first.

    The caller does `other_work()` while the workers begin.
    """
    cdef int64_t total = 0, shares = SHARES_A_THREAD * get_num_threads()
    # Python ends a daemon thread at exit, and the workers must not be left with its stack.
    cdef Job* job = <Job*>malloc(sizeof(Job) + len(ranges) * sizeof(Range))
    if job == NULL:
        raise MemoryError
    cdef Range* each = <Range*>(job + 1)
    job[0] = Job(each, len(ranges), LARGEST_SHARE, uncached, 0)
    try:
        for fields in ranges:
            each.descriptor, each.offset, each.run, each.count, each.stride, each.address = fields
            total += each.run * each.count
            each.end = total
            each += 1
        while job.share > SMALLEST_SHARE and job.share * shares > total:
            job.share //= 2
        run_parallel_beside(read_share, job, (total + job.share - 1) // job.share, other_work)
        if job.failure > 0:
            raise OSError(job.failure, os.strerror(job.failure))
        return job.failure == 0
    finally:
        free(job)
