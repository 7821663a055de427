"""CPU, 2²⁵ elements, by number of threads"""

import functools
import timeit

import numpy as np
import torch

import tenspan as ts
from benchmarks.bench_cpu_kernels import COUNT, TOLERANCE
from benchmarks.harness import Metric
from benchmarks.peers import exact_kl


def rate(title, job, check, nbytes, threads):
    before = ts.get_num_threads()
    ts.set_num_threads(threads)
    try:
        if not check(job()):
            raise AssertionError(f"{title}: tenspan's result is wrong")
        return nbytes / min(timeit.repeat(job, number=1, repeat=3 + threads)) / 1e9
    finally:
        ts.set_num_threads(before)


def rows():
    torch.manual_seed(0)
    e = torch.randn(256, COUNT // 256)
    a = e + 1e-3 * torch.randn(e.shape)
    halves = ts.empty(a.shape, ts.bfloat16)
    error, kl, cast = (a.double() - e.double()).abs().max().item(), exact_kl(a, e), a.bfloat16()

    def has_error(report):
        return report.ok and report.max_abs_error == error

    def has_kl(report):
        return np.allclose(report.kl, kl, 1e-5, 1e-7)

    def is_cast(_):
        """This casts again, since an earlier number of threads has left the right result."""
        return halves.fill(0).copy_from(a).to_torch().equal(cast)

    jobs = {
        "compare": (lambda: ts.compare(a, e, **TOLERANCE), has_error, 2 * a.nbytes),
        "compare_logits": (lambda: ts.compare_logits(a, e), has_kl, 2 * a.nbytes),
        "float32 to bfloat16": (lambda: halves.copy_from(a), is_cast, a.nbytes + halves.nbytes),
    }
    available = ts.get_num_threads()
    counts = sorted({available, *(4**power for power in range((available.bit_length() + 1) // 2))})
    for name, job in jobs.items():
        for threads in counts:
            title = f"{name}, {threads} thread{'s' * (threads > 1)}"
            yield Metric(title, functools.partial(rate, title, *job, threads), "GB/s")
