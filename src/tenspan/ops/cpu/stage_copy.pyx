"""The CPU's half of a staged transfer: `copy_on_cpu`, with plain bytes copied to suit PCIe.

Tasks are short, since PCIe waits for the last thread, and a stage is far smaller than the
copies that the general kernel is tuned for.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from tenspan._core.access cimport wait_on_host
from tenspan._core.geometry cimport is_row_major
from tenspan._core.threads cimport run_parallel
from tenspan.ops.cpu.kernels cimport convert, copy_uncached


cdef enum:
    ALONE = 256 << 10  # bytes that one thread copies sooner than it could wake another
    SHORT_TASK = 64 << 10
    LONG_TASK = 256 << 10
    # From here on, the destination may be fresh huge pages, which the general kernel deals out.
    LARGE_DRAIN = 16 << 20


cdef struct Job:
    char* dst
    const char* src
    int64_t nbytes
    int64_t task_bytes
    bint uncached


cpdef fill(Handle stage, Handle src, bint saturate, bint uncached):
    cdef int64_t nbytes = plain_bytes(stage, src, saturate)
    if nbytes:
        copy(stage, src, nbytes, SHORT_TASK if uncached else LONG_TASK, uncached)
    else:
        convert(stage, src, saturate, uncached)


cpdef drain(Handle dst, Handle stage, bint saturate):
    cdef int64_t nbytes = plain_bytes(dst, stage, saturate)
    if 0 < nbytes < LARGE_DRAIN:
        copy(dst, stage, nbytes, SHORT_TASK, False)
    else:
        convert(dst, stage, saturate)


cdef int64_t plain_bytes(Handle dst, Handle src, bint saturate) except -1:
    """Waits for both. Gives their size if each is the same run of whole bytes, and else 0."""
    wait_on_host(src.storage, False)
    wait_on_host(dst.storage, True)
    if (
        dst.element is src.element
        and dst.count == src.count
        and not saturate
        and is_row_major(dst.c_shape, dst.c_strides, dst.rank)
        and is_row_major(src.c_shape, src.c_strides, src.rank)
    ):
        return dst.count * (dst.element.bits >> 3)
    return 0


cdef int copy(Handle dst, Handle src, int64_t nbytes, int64_t task_bytes, bint uncached) except -1:
    if nbytes <= ALONE:
        memcpy(dst.data, src.data, nbytes)
        return 0
    _held = (dst.storage, src.storage)
    cdef Job job = Job(dst.data, src.data, nbytes, task_bytes, uncached)
    with nogil:
        run_parallel(copy_share, &job, (nbytes - 1) // task_bytes + 1)
    return 0


cdef void copy_share(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef int64_t start = number * job.task_bytes, size = min(job.task_bytes, job.nbytes - start)
    if job.uncached:
        copy_uncached(job.dst + start, job.src + start, size)
    else:
        memcpy(job.dst + start, job.src + start, size)
