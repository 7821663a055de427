"""`verify`"""

import math
import tracemalloc

import numpy as np
import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Ceiling, Growth, Metric, Race, featured
from benchmarks.peers import finished, logit_metrics
from tenspan import testing as tt

PROMPT = [1, 2, 3]


def runs(requests, steps, vocabulary, dtype=torch.float32, device="cpu", scale=1.0):
    """A golden, and a run that differs by noise and `scale` but never diverges."""
    random = torch.Generator(device).manual_seed(0)
    base, noise = torch.randn(2, steps, vocabulary, generator=random, device=device)
    golden = tt.Run([PROMPT] * requests, max_new_tokens=steps)
    run = golden.blank()
    for request in range(requests):
        expected = 3 * base.roll(request, 1)
        tokens = expected.argmax(-1)
        expected[range(steps), tokens] += 1
        for side, logits in (
            (golden, expected),
            (run, (scale * expected + noise / 50).to(dtype)),
        ):
            log_probs = logits.log_softmax(-1, dtype=torch.float32)[range(steps), tokens]
            side.add(request, tokens, logits=logits, log_probs=log_probs)
    return golden, run


def torch_statistics(golden, run):
    """A request at a time, which is faster than all at once and needs less memory."""
    kl, errors, agreement, covariance, variance = [], [], [], 0, 0
    for key in golden:
        expected, actual = golden[key].logits.to_torch(), run[key].logits.to_torch().float()
        row_kl, same_top = logit_metrics(actual, expected)
        factors = (expected.amax(-1).abs() / 32).clamp(1, 8)
        centred = (expected - expected.mean(-1, keepdim=True)).ravel()
        covariance += centred @ actual.ravel()
        variance += centred @ centred
        masks_differ = (actual.isneginf() != expected.isneginf()).any(-1)
        kl.append((row_kl / factors**2).masked_fill(masks_differ, math.inf))
        agreement.append(same_top)
        error = golden[key].log_probs.to_torch() - run[key].log_probs.to_torch()
        errors.append(error.abs() / factors.cpu())
    kl, errors = torch.cat(kl), torch.cat(errors)
    return {
        "max_kl": kl.max().item(),
        "mean_kl": kl.mean().item(),
        "max_log_prob": errors.max().item(),
        "mean_log_prob": errors.mean().item(),
        "scale": abs((covariance / variance).item() - 1),
        "top1_agreement": torch.cat(agreement).float().mean().item(),
    }


def race(job, *shape, passes=True, **options):
    golden, run = runs(*shape, **options)

    def is_right(report):
        return report.ok == passes and all(
            math.isclose(report.stats[name], value, rel_tol=0.02, abs_tol=1e-4)
            for name, value in torch_statistics(golden, run).items()
        )

    def peer():
        return torch_statistics(golden, run)

    on_gpu = options.get("device") == "cuda"
    return Race(
        job,
        lambda: tt.verify(golden, run, "bf16"),
        "torch",
        finished(peer) if on_gpu else peer,
        floor=None,
        check=is_right,
        nbytes=sum(side[key].logits.nbytes for side in (golden, run) for key in side),
        limit=limits.GPU_MEMORY if on_gpu else limits.HOST_READ,
    )


def peak_mib(*shape):
    """What `verify` needs at its peak beyond the two runs, including the report."""
    golden, run = runs(*shape)
    tt.verify(golden, run, "bf16")  # This imports what is loaded on first use.
    pool = ts.memory_stats("cpu")
    _ballast = ts.empty(pool.peak - pool.used, "uint8")  # An earlier peak would hide this one.
    before = ts.memory_stats("cpu").peak
    tracemalloc.start()
    tt.verify(golden, run, "bf16").check()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (peak + ts.memory_stats("cpu").peak - before) / 2**20


def page_size(job, scale):
    def measure():
        report = tt.verify(*runs(10_000, 32, 50, scale=scale), "bf16")
        assert report.ok == (scale == 1)
        return len(report.to_html().encode()) / 1e6

    return Ceiling(f"the HTML page, 10,000 requests that {job}", measure, 5, "MB")


def verifying(times):
    golden, run = runs(64 * times, 32, 4000)
    return lambda: tt.verify(golden, run, "bf16")


def adding(times):
    row = np.zeros(1000, np.float32)

    def add():
        run = tt.Run([PROMPT])
        for _ in range(500 * times):
            run.add(0, [1], log_probs=[-1.0], logits=row)
        return run

    return add


def has_every_token(run):
    return len(run[0].tokens) == len(run[0].logits) == 5000


def rows():
    yield featured(race("64 requests × 128 steps × 32,000", 64, 128, 32_000))
    wrong = {"dtype": torch.bfloat16, "scale": 1.1, "passes": False}
    yield race("bfloat16, all wrong: 13 × 77 × 50,257", 13, 77, 50_257, **wrong)
    if ts.device_count() and torch.cuda.is_available():
        on_gpu = {"dtype": torch.bfloat16, "device": "cuda"}
        yield featured(race("GPU, bfloat16: 64 × 128 × 32,000", 64, 128, 32_000, **on_gpu))
    yield Metric("peak memory, 64 × 128 × 32,000", lambda: peak_mib(64, 128, 32_000), "MiB")
    yield page_size("pass", scale=1)
    yield featured(page_size("all fail", scale=2))
    yield Growth("verify, 640 requests against 64", verifying(1), verifying(10), bool)
    yield Growth("add, 5,000 tokens one by one against 500", adding(1), adding(10), has_every_token)
