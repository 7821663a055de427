"""Which stream a call uses: the one that the caller named, or else a framework's current one."""

from tenspan._core.driver cimport current_gpu
from tenspan._core.frameworks cimport CUPY, TORCH, current_stream, current_streams
from tenspan._core.stream cimport LEGACY_STREAM, implicit_stream, named_stream

import threading

# As `stream=`, it stands for the stream that a call would use, where None would mean no stream.
cdef object current = object()
CURRENT = current


class _ThreadState(threading.local):
    entered = ()


cdef object thread_state = _ThreadState()
cdef Py_ssize_t entered_in_all = 0  # by all threads, since reading a thread's own state is slow


cpdef StreamRef as_stream(object spec, int gpu=-1, Frameworks frameworks=0):
    """The stream that `stream=spec` means, for work on `gpu` that touches `frameworks`' memory."""
    cdef StreamRef stream = None
    if spec is not None and spec is not current:
        return named_stream(spec, gpu)
    if entered_in_all:
        for stream in <tuple>thread_state.entered:
            if gpu < 0 or stream.device.index == gpu:
                return stream
    if gpu < 0:
        gpu = current_gpu()
    stream = best_of(current_streams(frameworks, gpu)) if frameworks else None
    if stream is None:
        stream = current_stream(TORCH, gpu)
    if stream is None:
        stream = current_stream(CUPY, gpu)
    return implicit_stream(LEGACY_STREAM, gpu, None) if stream is None else stream


cdef StreamRef best_of(list streams):
    """A call is ordered with all of them, but only the one that it runs on can capture it."""
    cdef StreamRef stream, best = None
    for stream in streams:
        if best is None or best.raw == <void*>LEGACY_STREAM:
            best = stream
        elif stream.raw != <void*>LEGACY_STREAM and stream._capturing:
            best = stream
    return best


def enter_stream(stream):
    """Makes `stream` the thread's current one, until `leave_stream`."""
    global entered_in_all
    thread_state.entered = (as_stream(stream), *thread_state.entered)
    entered_in_all += 1


def leave_stream():
    global entered_in_all
    if thread_state.entered:
        thread_state.entered = thread_state.entered[1:]
        entered_in_all -= 1


cdef bint any_capture_seen(object spec) except -1:
    """Whether `spec`, or a framework's current stream, is capturing a graph."""
    for stream in [as_stream(spec), *current_streams(TORCH | CUPY, current_gpu())]:
        if stream._capturing:
            return True
    return False
