"""CPU, 2²⁵ elements"""

import numpy as np
import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Race, featured
from benchmarks.peers import exact_kl, logit_metrics

COUNT = 1 << 25
TOLERANCE = {"atol": 1e-2, "rtol": 1e-2}


def has_exact_rows(report, actual, expected):
    same_top = actual.argmax(-1) == expected.argmax(-1)
    is_close = np.allclose(report.kl, exact_kl(actual, expected), 1e-5, 1e-7)
    return is_close and np.array_equal(report.top1_equal, same_top.numpy())


def compare_race(job, actual, expected, peer_name, peer, floor):
    error = (actual.double() - expected.double()).abs().max().item()
    return Race(
        job,
        lambda: ts.compare(actual, expected, **TOLERANCE),
        peer_name,
        peer,
        floor,
        lambda report: report.ok and report.max_abs_error == error,
        actual.nbytes + expected.nbytes,
        limit=limits.HOST_READ,
    )


def copy_race(job, source, dtype, floor):
    ours, theirs = (torch.zeros(source.shape, dtype=dtype) for _ in range(2))
    into = ts.asarray(ours)
    return Race(
        job,
        lambda: into.copy_from(source),
        "torch copy_",
        lambda: theirs.copy_(source),
        floor,
        lambda _: torch.equal(ours, source.to(dtype)),
        source.nbytes + ours.nbytes,
        limit=limits.HOST_COPY,
    )


def rows():
    torch.manual_seed(0)
    e = torch.randn(COUNT)
    a = e + 1e-3 * torch.randn(COUNT)
    arrays, halves = (a.numpy(), e.numpy()), (a.bfloat16(), e.bfloat16())
    yield featured(
        compare_race(
            "compare, float32", a, e, "np.allclose", lambda: np.allclose(*arrays, **TOLERANCE), 10
        )
    )
    fastest = "torch.allclose", lambda: torch.allclose(a, e, **TOLERANCE)
    yield featured(
        compare_race("compare, float32", a, e, *fastest, 10), "`compare`, float32, on the CPU"
    )
    logits = a.reshape(256, -1) * 3, e.reshape(256, -1) * 3
    for row in [
        compare_race(
            "compare, bfloat16",
            *halves,
            "torch.allclose",
            lambda: torch.allclose(*halves, **TOLERANCE),
            25,
        ),
        Race(
            "compare_logits, 256 rows",
            lambda: ts.compare_logits(*logits),
            "torch kl_div and argmax",
            lambda: logit_metrics(*logits),
            8,
            lambda report: has_exact_rows(report, *logits),
            2 * a.nbytes,
            limit=limits.HOST_READ,
        ),
        copy_race("float32 to bfloat16", a, torch.bfloat16, 1),
        copy_race("float8_e4m3fn to float32", a.to(torch.float8_e4m3fn), torch.float32, 5),
        copy_race("transpose, float32", a.reshape(4096, -1).T, torch.float32, 3),
    ]:
        yield featured(row)
