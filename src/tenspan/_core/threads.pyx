"""The worker threads behind the CPU kernels."""

import os
import warnings
from operator import index

from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.control_groups import cpu_quota


cdef extern from "thread_pool.h" nogil:
    void ts_run_parallel(Task task, void* context, int64_t count)
    bint ts_start_parallel(Task task, void* context, int64_t count)
    void ts_finish_parallel()
    int ts_thread_count()
    void ts_limit_threads(int limit)


cdef enum:
    PAGE = 4096
    HUGE_PAGE = 2 << 20

cdef int quota = min(cpu_quota(), 1 << 20)


cdef struct AddressRange:
    uintptr_t start
    uintptr_t end


cdef void run_parallel(Task task, void* context, int64_t count) noexcept nogil:
    """Call `task(context, i)` for each i below `count`, on several threads, and wait for all."""
    ts_run_parallel(task, context, count)


cdef int run_parallel_beside(Task task, void* context, int64_t count, object other_work) except -1:
    """The same, but the caller joins the workers only after `other_work()`, even if that raises."""
    cdef bint has_started = ts_start_parallel(task, context, count)
    try:
        other_work()
    finally:
        with nogil:
            if has_started:
                ts_finish_parallel()
            else:
                ts_run_parallel(task, context, count)
    return 0


def get_num_threads():
    """How many threads a large CPU operation uses, counting the caller's."""
    return ts_thread_count()


def set_num_threads(n):
    """Use at most `n` threads, and never more than the process's affinity and quota allow."""
    n = index(n)
    if n < 1:
        raise ValueError(f"cannot work with {n} threads: pass 1 for no threads but the caller's")
    ts_limit_threads(min(n, quota))


def touch_pages(uintptr_t address, size_t nbytes):
    """Fault in fresh anonymous memory on several threads, by writing a zero to each page."""
    if nbytes == 0:
        return
    cdef AddressRange whole = AddressRange(address, address + nbytes)
    with nogil:
        run_parallel(
            touch_huge_page, &whole, (whole.end - 1) // HUGE_PAGE - whole.start // HUGE_PAGE + 1
        )


cdef void touch_huge_page(void* context, int64_t number) noexcept nogil:
    # Threads that shared a huge page would each clear one, and all but one in vain.
    cdef AddressRange* whole = <AddressRange*>context
    cdef uintptr_t boundary = (whole.start // HUGE_PAGE + number) * HUGE_PAGE
    cdef uintptr_t address = max(boundary, whole.start)
    while address < min(boundary + HUGE_PAGE, whole.end):
        (<volatile char*>address)[0] = 0
        address += PAGE - address % PAGE


cdef apply_environment():
    setting = os.environ.get("TENSPAN_NUM_THREADS")
    if not setting:
        return
    try:
        set_num_threads(int(setting))
    except ValueError:
        warnings.warn(
            f"ignoring TENSPAN_NUM_THREADS={setting!r}: set it to a whole number from 1 up",
            RuntimeWarning,
        )


ts_limit_threads(quota)
apply_environment()
