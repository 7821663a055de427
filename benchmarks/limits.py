"""The machine's bandwidths in bytes per second, each measured on its first use in a run.

Each is the best rate of plain streaming jobs, over far more data than the caches hold.
"""

import functools

import torch

import tenspan as ts
from benchmarks.harness import best_times
from benchmarks.peers import finished

HOST_COUNT = 1 << 26
GPU_COUNT = 1 << 28


@functools.cache
def _host_read():
    a, b = torch.rand(HOST_COUNT), torch.rand(HOST_COUNT)
    return 2 * a.nbytes / min(best_times(lambda: torch.dot(a, b), lambda: (a.sum(), b.sum())))


@functools.cache
def _host_copy():
    """Counts bytes read and written. tenspan's copy is here because it bypasses the cache."""
    a, b = torch.rand(HOST_COUNT), torch.rand(HOST_COUNT)
    into = ts.asarray(b)
    return 2 * a.nbytes / min(best_times(lambda: b.copy_(a), lambda: into.copy_from(a)))


@functools.cache
def _gpu_memory():
    a, b = (torch.rand(2 * GPU_COUNT, device="cuda") for _ in range(2))
    jobs = finished(lambda: b.copy_(a)), finished(lambda: torch.dot(a, b))
    return 2 * a.nbytes / min(best_times(*jobs))


@functools.cache
def _pcie(upload):
    host, gpu = torch.empty(GPU_COUNT, pin_memory=True), torch.rand(GPU_COUNT, device="cuda")
    dst, src = (gpu, host) if upload else (host, gpu)
    return src.nbytes / min(best_times(finished(lambda: dst.copy_(src, non_blocking=True))))


HOST_READ = _host_read
HOST_COPY = _host_copy
GPU_MEMORY = _gpu_memory
UPLOAD = functools.partial(_pcie, upload=True)
DOWNLOAD = functools.partial(_pcie, upload=False)
