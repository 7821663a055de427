"""CPU, 2²⁵ elements, by number of threads"""

import functools
import timeit

import torch

import tenspan as ts
from benchmarks.bench_cpu_kernels import COUNT, TOLERANCE
from benchmarks.harness import Figure


def rate(job, nbytes, threads):
    before = ts.get_num_threads()
    ts.set_num_threads(threads)
    try:
        return nbytes / min(timeit.repeat(job, number=1, repeat=3 + threads)) / 1e9
    finally:
        ts.set_num_threads(before)


def rows():
    torch.manual_seed(0)
    e = torch.randn(256, COUNT // 256)
    a = e + 1e-3 * torch.randn(e.shape)
    halves = ts.empty(a.shape, ts.bfloat16)
    jobs = {
        "compare": (lambda: ts.compare(a, e, **TOLERANCE), 2 * a.nbytes),
        "compare_logits": (lambda: ts.compare_logits(a, e), 2 * a.nbytes),
        "float32 to bfloat16": (lambda: halves.copy_from(a), a.nbytes + halves.nbytes),
    }
    most = ts.get_num_threads()
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    for name, (job, nbytes) in jobs.items():
        for threads in counts:
            measure = functools.partial(rate, job, nbytes, threads)
            yield Figure(f"{name}, {threads} thread{'s' * (threads > 1)}", measure, "GB/s")
