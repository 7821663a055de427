"""Many copies as one submission. Queued one by one, each leaves PCIe idle for 3 µs."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from tenspan._core.driver import check, copy_bytes, newer_call
from tenspan._core.event import record_event
from tenspan._core.stream import StreamRef, wrap_stream

MIN_COPIES = 8  # Fewer would not repay the cost of a batch.
# The driver starts a batch only when it has prepared all of it. So the first is short, and each
# later one is prepared while the one before it runs.
FIRST_BATCH, GROWTH, LONGEST_BATCH = 16, 1.5, 256

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
# A CUmemcpyAttributes: read the sources in stream order, and leave the multiprocessors free.
_ATTRIBUTES = (ctypes.c_uint * 6)(1, 0, 0, 0, 0, 1)
_FROM_THE_FIRST = (ctypes.c_size_t * 1)(0)


@functools.cache
def _batch_call() -> Callable[..., int] | None:
    """None before CUDA 13."""
    address = newer_call(b"cuMemcpyBatchAsync", 13000)
    pointer, count = ctypes.c_void_p, ctypes.c_size_t
    parameters = pointer, pointer, pointer, count, pointer, pointer, count, pointer
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(address) if address else None


def takes_batches(stream: StreamRef) -> bool:
    return _batch_call() is not None and not stream._capturing


def copy_runs(runs: np.ndarray, stream: StreamRef) -> None:
    """Its rows are destinations, sources and bytes, in any order. Call it inside `Queued`."""
    total = runs.shape[1]
    if total < MIN_COPIES or (batch := _batch_call()) is None or stream._capturing:
        for dst, src, nbytes in runs.T.tolist():
            copy_bytes(dst, src, nbytes, stream.handle)
        return
    lane = stream
    if stream.handle == _LEGACY_STREAM:
        # A batch refuses that stream. It and the thread's own one always wait for each other, and
        # the event makes it wait for the other blocking streams first, as its own copies would.
        lane = wrap_stream(_PER_THREAD_STREAM, stream.device.index)
        record_event(stream)
    table, step, done, count = runs.ctypes.data, runs.strides[0], 0, FIRST_BATCH
    while done < total:
        start, count = table + done * runs.itemsize, min(count, total - done)
        columns = start, start + step, start + 2 * step
        status = batch(*columns, count, _ATTRIBUTES, _FROM_THE_FIRST, 1, lane.handle)
        check(status, "cuMemcpyBatchAsync")
        done, count = done + count, min(int(count * GROWTH), LONGEST_BATCH)
