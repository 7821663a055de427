"""Copying scattered blocks on the CPU. Callers order it after GPU work."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from tenspan._core.threads cimport run_parallel
from tenspan.ops.cpu.kernels cimport copy_uncached

cdef enum:
    TASK_BYTES = 256 << 10
    SHORTEST_UNCACHED = 4 << 10  # a run that repays the fence after it


cdef struct Axis:
    int64_t length
    int64_t dst
    int64_t src


cdef struct Job:
    int64_t* starts
    Axis* axes
    int64_t rank
    int64_t run
    int64_t total
    bint uncached


cnp.import_array()


def copy_blocks(cnp.ndarray starts not None, cnp.ndarray axes not None, int64_t run, bint uncached):
    """Copies a block for each (destination, source) address in `starts`.

    A block is runs of `run` bytes along `axes`: one or more (length, destination step, source
    step), fastest first. Both arrays are contiguous int64. `uncached` asks that a large copy of
    long runs write past the caches.
    """
    cdef Job job = Job(
        <int64_t*>cnp.PyArray_DATA(starts), <Axis*>cnp.PyArray_DATA(axes), len(axes), run,
        len(starts) * run, False,
    )
    for axis in range(job.rank):
        job.total *= job.axes[axis].length
    if job.total <= TASK_BYTES:  # winning back the GIL can take longer than this
        copy_share(&job, 0)
        return
    job.uncached = uncached and run >= SHORTEST_UNCACHED
    with nogil:
        run_parallel(copy_share, &job, (job.total - 1) // TASK_BYTES + 1)


cdef void copy_share(void* context, int64_t number) noexcept nogil:
    """Tasks share the bytes evenly, so a share may start or end inside a run."""
    cdef Job* job = <Job*>context
    cdef int64_t done = number * TASK_BYTES, stop = min(done + TASK_BYTES, job.total)
    cdef int64_t rest, inside, place, dst, src, count, size, axis
    while done < stop:
        rest, inside = done // job.run, done % job.run
        count = min(job.axes.length - rest % job.axes.length, (stop - done) // job.run)
        dst = src = inside
        for axis in range(job.rank):
            rest, place = rest // job.axes[axis].length, rest % job.axes[axis].length
            dst += place * job.axes[axis].dst
            src += place * job.axes[axis].src
        dst += job.starts[2 * rest]
        src += job.starts[2 * rest + 1]
        size = min(job.run - inside, stop - done)
        if size < job.run or job.uncached:
            count = 1
        if job.uncached:
            copy_uncached(<char*>dst, <char*>src, size)
        else:
            copy_row(<char*>dst, <char*>src, job.axes[0], count, size)
        done += count * size


cdef void copy_row(char* dst, char* src, Axis axis, int64_t count, int64_t size) noexcept nogil:
    # With a constant size, memcpy becomes one move.
    if size == 1:
        copy_runs(dst, src, axis, count, 1)
    elif size == 2:
        copy_runs(dst, src, axis, count, 2)
    elif size == 4:
        copy_runs(dst, src, axis, count, 4)
    elif size == 16:
        copy_runs(dst, src, axis, count, 16)
    else:
        copy_runs(dst, src, axis, count, size)


cdef inline void copy_runs(
    char* dst, char* src, Axis axis, int64_t count, int64_t size
) noexcept nogil:
    cdef int64_t number
    for number in range(count):
        memcpy(dst + number * axis.dst, src + number * axis.src, size)
