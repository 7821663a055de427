"""GPU, kernels"""

import torch

import tenspan as ts
from benchmarks.harness import Race
from benchmarks.peers import agrees_on_logits, finished, logit_figures

COUNT = 1 << 29
TOLERANCE = {"atol": 1e-2, "rtol": 1e-2}


def rows():
    if ts.device_count() == 0:
        return
    import cupy

    torch.manual_seed(0)
    e = torch.randn(COUNT, device="cuda")
    a = e + 1e-3 * torch.randn(COUNT, device="cuda")
    arrays = cupy.from_dlpack(a), cupy.from_dlpack(e)
    error = (a.double() - e.double()).abs().max().item()
    yield Race(
        "compare, 2^29 float32",
        lambda: ts.compare(a, e, **TOLERANCE),
        "cupy.allclose",
        lambda: bool(cupy.allclose(*arrays, **TOLERANCE)),
        2,
        lambda report: report.ok and report.max_abs_error == error,
        2 * a.nbytes,
    )

    logits = [(3 * x).reshape(4096, -1).bfloat16() for x in (a, e)]
    compiled = torch.compile(logit_figures)
    yield Race(
        "compare_logits, 4,096 × 131,072 bfloat16",
        lambda: ts.compare_logits(*logits),
        "torch.compile",
        lambda: [figure.cpu() for figure in compiled(*logits)],
        2,
        lambda report: agrees_on_logits(report, *logits),
        2 * logits[0].nbytes,
    )

    source = a.reshape(1 << 14, -1).T
    target = torch.empty(source.shape, device="cuda")
    into = ts.asarray(target)
    yield Race(
        "transpose, 2^29 float32",
        finished(lambda: into.copy_from(source)),
        "torch copy_",
        finished(lambda: target.copy_(source)),
        2.5,
        lambda _: torch.equal(target, source),
        2 * a.nbytes,
    )
