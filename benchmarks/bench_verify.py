"""`verify`"""

import math
import tracemalloc

import numpy as np
import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Ceiling, Figure, Growth, Race
from benchmarks.peers import finished, logit_figures
from tenspan import testing as tt

PROMPT = [1, 2, 3]
SCRATCH_A_ROW = 40  # These bytes come on top of one batch, which takes under 2 MiB.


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
        for target, logits in (
            (golden, expected),
            (run, (scale * expected + noise / 50).to(dtype)),
        ):
            log_probs = logits.log_softmax(-1, dtype=torch.float32)[range(steps), tokens]
            target.add(request, tokens, logits=logits, log_probs=log_probs)
    return golden, run


def torch_statistics(golden, run):
    """A request at a time, which is faster than all at once and needs less memory."""
    kl, errors, agreement, covariance, variance = [], [], [], 0, 0
    for key in golden:
        expected, actual = golden[key].logits.to_torch(), run[key].logits.to_torch().float()
        row_kl, same_top = logit_figures(actual, expected)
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
        target=5,
        check=is_right,
        nbytes=sum(side[key].logits.nbytes for side in (golden, run) for key in side),
        limit=limits.GPU_MEMORY if on_gpu else limits.HOST_READ,
    )


def memory(*shape, scale=1.0):
    """The bytes that the report keeps, and those that `verify` needed beyond them at its peak."""
    golden, run = runs(*shape, scale=scale)
    tt.verify(golden, run, "bf16")  # what is imported on first use is neither
    pool = ts.memory_stats("cpu")
    _ballast = ts.empty(pool.peak - pool.used, "uint8")  # lest an earlier peak hide this one
    before = ts.memory_stats("cpu").peak
    tracemalloc.start()
    report = tt.verify(golden, run, "bf16")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.ok == (scale == 1)
    return kept, peak - kept + ts.memory_stats("cpu").peak - before


def scratch(job, *shape, **options):
    most = 2 + math.ceil(SCRATCH_A_ROW * shape[0] * shape[1] / 2**20)
    return Ceiling(f"scratch, {job}", lambda: memory(*shape, **options)[1] / 2**20, most, "MiB")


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
    yield scratch("64 × 128 × 32,000", 64, 128, 32_000)
    yield scratch("64 × 128 × 100", 64, 128, 100)
    yield scratch("640 × 128 × 100", 640, 128, 100)
    yield scratch("640 × 128 × 100, all wrong", 640, 128, 100, scale=1.1)
    yield scratch("one output of 819,200 × 10", 1, 819_200, 10)
    yield Figure("the report, for each step", lambda: memory(640, 128, 100)[0] / 81_920, "B")
    yield race("64 requests × 128 steps × 32,000", 64, 128, 32_000)
    wrong = {"dtype": torch.bfloat16, "scale": 1.1, "passes": False}
    yield race("bfloat16, all wrong: 13 × 77 × 50,257", 13, 77, 50_257, **wrong)
    if ts.device_count() and torch.cuda.is_available():
        on_gpu = {"dtype": torch.bfloat16, "device": "cuda"}
        yield race("GPU, bfloat16: 64 × 128 × 32,000", 64, 128, 32_000, **on_gpu)
    yield Growth("verify, 640 requests against 64", verifying(1), verifying(10), bool)
    yield Growth("add, 5,000 tokens one by one against 500", adding(1), adding(10), has_every_token)
