"""Releasing memory: at once, or when the GPU work that uses it has finished."""

cimport cython
from cpython.ref cimport Py_INCREF

from tenspan._core.errors import DeviceError


cdef extern from *:
    """
    /* A thread's own: another's deleter may block for long, and a forked child has no others. */
    static _Thread_local int depth;
    """
    int depth

cdef enum:
    # Hand-offs can chain without end, each holding the last. Unwinding that would overflow the
    # C stack, so past this depth the outermost call takes over.
    DEEPEST_RELEASE = 50
    POLLS_PER_ALLOCATION = 2

waiting = []
cdef list too_deep = []
cdef Py_ssize_t next_poll = 0


@cython.no_gc
cdef class Resource:
    """Something to undo, once, when a storage ends. A `trivial` one ends no other storage."""

    cpdef int release(self) except -1:
        return 0


@cython.no_gc
@cython.final
@cython.freelist(8)
cdef class Retired:
    """What is left of a storage that has ended."""


Retired.__new__(Retired)  # stocks its free list, so that a release needs no allocation


cdef void release_or_report(Resource resource) noexcept:
    if resource is not None:
        resource.release()


cdef bint joins(list queue, Retired retired) noexcept:
    queue.append(retired)
    return True


cdef int finish(Retired retired) except -1:
    global depth
    if depth >= DEEPEST_RELEASE and joins(too_deep, retired):
        return 0
    depth += 1
    while True:
        release_or_report(retired.resource)
        retired.resource = None
        retired.owner = None
        if depth > 1 or not too_deep:
            break
        retired = too_deep.pop()
    depth -= 1
    return 0


cdef bint is_idle(Usage usage, bint wait) except -1:
    try:
        return usage.idle(wait)
    except DeviceError:  # the context is lost, or this is a forked child: no work can follow
        return True


cdef bint is_known_idle(Usage usage) noexcept:
    return is_idle(usage, False)


cdef int retire(Retired retired) except -1:
    """Releases the resource and then drops the owner, after any pending work. Never blocks."""
    if retired.usage is None or is_known_idle(retired.usage):
        return finish(retired)
    if not joins(waiting, retired):
        Py_INCREF(retired)  # with no memory to remember it, a leak is the safe way out
    return 0


cdef int finish_if_idle(Retired retired, bint wait) except -1:
    cdef Usage usage = retired.usage
    # Waiting and deleters let other threads in, and one of them may have taken this entry.
    if usage is not None and is_idle(usage, wait) and retired.usage is usage:
        retired.usage = None
        waiting.remove(retired)
        finish(retired)
    return 0


cdef int collect_some(bint imports_only) except -1:
    """Polls a few entries in turn, so that an allocation costs the same however many wait."""
    global next_poll
    for _ in range(POLLS_PER_ALLOCATION):
        if waiting:
            next_poll = (next_poll + 1) % len(waiting)
            if not imports_only or (<Retired>waiting[next_poll]).is_import:
                finish_if_idle(waiting[next_poll], False)
    return 0


cpdef int collect(object wait_on=None) except -1:
    """Releases all dropped memory whose work has finished.

    It blocks for the memory of the device `wait_on`, or of every device if that is `...`.
    """
    cdef Retired retired
    if not waiting:
        return 0
    cdef set seen = set()
    cdef list fresh = waiting[:]
    while fresh:  # releasing an import can end the storage that it was exported from
        for retired in fresh:
            finish_if_idle(retired, wait_on is ... or wait_on is retired.device)
        seen.update(fresh)
        fresh = [retired for retired in waiting if retired not in seen]
    return 0
