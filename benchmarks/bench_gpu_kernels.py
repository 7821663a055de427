"""GPU, kernels"""

import math

import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import LARGE_INPUT_FLOOR, Race, featured
from benchmarks.peers import finished, has_exact_samples, logit_metrics

COUNT = 1 << 29
TOLERANCE = {"atol": 1e-2, "rtol": 1e-2}


def logits_race(job, actual, expected, compiled, floor=LARGE_INPUT_FLOOR):
    def is_right(report):
        # The peer's formula gives NaN for a masked token, so it is checked on a finite mask.
        finite = (x.nan_to_num(math.nan, neginf=-1e4) for x in (actual, expected))
        kl, same_top = (metric.cpu() for metric in logit_metrics(*finite))
        is_close = torch.allclose(torch.tensor(report.kl), kl.double(), atol=1e-5, equal_nan=True)
        is_close = is_close and has_exact_samples(report, actual, expected)
        return is_close and report.top1_equal.tolist() == (same_top & ~kl.isnan()).tolist()

    return Race(
        f"compare_logits, {job}",
        lambda: ts.compare_logits(actual, expected),
        "torch.compile",
        lambda: [metric.cpu() for metric in compiled(actual, expected)],
        floor,
        is_right,
        2 * actual.nbytes,
        limit=limits.GPU_MEMORY,
    )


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
        "compare, 2²⁹ float32",
        lambda: ts.compare(a, e, **TOLERANCE),
        "cupy.allclose",
        lambda: bool(cupy.allclose(*arrays, **TOLERANCE)),
        2,
        lambda report: report.ok and report.max_abs_error == error,
        2 * a.nbytes,
        limit=limits.GPU_MEMORY,
        featured=True,
        headline="`compare`, float32, on the GPU",
    )

    actual, expected = ((3 * x).reshape(4096, -1).bfloat16() for x in (a, e))
    compiled = torch.compile(logit_metrics)
    usual = logits_race("4,096 × 131,072 bfloat16", actual, expected, compiled, 2)
    yield featured(usual, "`compare_logits`, bfloat16, on the GPU")
    yield logits_race("all wrong", actual.roll(1, 1), expected, compiled)
    masked = [x.masked_fill(expected < 0, -math.inf) for x in (actual, expected)]
    yield logits_race("half masked", *masked, compiled)
    masked[0][:, ::1000] = math.nan
    yield logits_race("half masked, with NaNs", *masked, compiled)

    source = a.reshape(1 << 14, -1).T
    turned = torch.zeros(source.shape, device="cuda")
    into = ts.asarray(turned)
    yield Race(
        "transpose, 2²⁹ float32",
        finished(lambda: into.copy_from(source)),
        "torch copy_",
        finished(lambda: turned.copy_(source)),
        2.5,
        lambda _: torch.equal(turned, source),
        2 * a.nbytes,
        limit=limits.GPU_MEMORY,
        featured=True,
    )
