"""GPU, comparing awkward inputs"""

import math

import numpy as np
import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import LARGE_INPUT_FLOOR, Growth, Race
from benchmarks.peers import agrees_on_logits, distinct_bytes, has_exact_samples, logit_metrics

COUNT, SIDE = 1 << 26, 1 << 13
TOLERANCE = {"atol": 1e-2, "rtol": 1e-2}


def noisy(*shape, dtype=torch.float32, scale=1):
    expected = torch.randn(shape, device="cuda").mul_(scale)
    actual = torch.randn_like(expected).mul_(1e-3 * scale).add_(expected)
    return actual.to(dtype), expected.to(dtype)


def by_size(*tensors):
    """A race's options. A large job has a floor and gives a rate, and a small one gives a time."""
    nbytes = sum(map(distinct_bytes, tensors))
    if nbytes <= 1 << 20:
        return {"floor": None}
    return {"floor": LARGE_INPUT_FLOOR, "nbytes": nbytes, "limit": limits.GPU_MEMORY}


def comparing(job, a, e):
    import cupy

    def is_right(report):
        wide = a.double(), e.double()
        mismatches = (~torch.isclose(*wide, **TOLERANCE)).sum().item()
        error = (wide[0] - wide[1]).abs().nan_to_num(0, 0).max().item()
        return (report.mismatches, report.max_abs_error) == (mismatches, error)

    library, pair = torch, (a, e)
    if a.dtype != torch.bfloat16:  # CuPy is the faster wherever it has the dtype
        library, pair = cupy, (cupy.from_dlpack(a), cupy.from_dlpack(e))
    return Race(
        f"compare, {job}",
        lambda: ts.compare(a, e, **TOLERANCE),
        f"{library.__name__}.allclose",
        lambda: bool(library.allclose(*pair, **TOLERANCE)),
        check=is_right,
        **by_size(a, e),
    )


def comparing_logits(job, a, e):
    return Race(
        f"compare_logits, {job}",
        lambda: ts.compare_logits(a, e),
        "torch kl_div and argmax",
        lambda: [metric.cpu() for metric in logit_metrics(a, e)],
        check=lambda report: agrees_on_logits(report, a, e),
        **by_size(a, e),
    )


def growth(function, check, *shape, dtype):
    large = noisy(10 * shape[0], *shape[1:], dtype=dtype)
    small = [t[: shape[0]] for t in large]
    job = f"{function.__name__}, ten times {' × '.join(f'{n:,}' for n in shape)}"
    return Growth(
        job, lambda: function(*small), lambda: function(*large), lambda got: check(got, *large)
    )


def has_largest_error(report, a, e):
    pieces = zip(a.split(COUNT), e.split(COUNT), strict=True)
    return report.max_abs_error == max((x.double() - y).abs().max().item() for x, y in pieces)


def has_every_kl(report, a, e):
    return not np.isnan(report.kl).any() and has_exact_samples(report, a, e)


def compare_rows():
    a, e = noisy(COUNT)
    yield comparing("1,000 elements", a[:1000], e[:1000])
    yield comparing("odd size, unaligned", a[1:-2], e[3:])
    yield comparing("float16 with float32", a.half(), e)
    yield comparing("bfloat16", a.bfloat16(), e.bfloat16())
    yield comparing("all mismatching", a + 1, e)
    yield comparing("errors that keep rising", e + torch.linspace(0, 9, COUNT, device="cuda"), e)
    yield comparing("a tenth NaNs", a.masked_fill(e > 1.28, math.nan), e)
    yield comparing("every other element", a[::2], e[::2])
    square = e.view(SIDE, SIDE)
    yield comparing("one side transposed", a.view(SIDE, SIDE).T.contiguous().T, square)
    yield comparing("one side broadcast", square, square[0].expand(SIDE, SIDE))
    yield comparing("rows of 3 in 4", a.view(-1, 4)[:, :3], e.view(-1, 4)[:, :3])
    yield growth(ts.compare, has_largest_error, 1 << 27, dtype=torch.float32)


def logits_rows():
    a, e = noisy(COUNT, dtype=torch.bfloat16, scale=3)
    yield comparing_logits("1,000 elements", a[:1000].view(1, -1), e[:1000].view(1, -1))
    yield comparing_logits("one row of 2²²", a[: 1 << 22].view(1, -1), e[: 1 << 22].view(1, -1))
    yield comparing_logits("65,536 rows of 1,024", a.view(-1, 1024), e.view(-1, 1024))
    yield comparing_logits("524,288 rows of 128", a.view(-1, 128), e.view(-1, 128))
    odd = [t[1 : 1 + 999 * 50_257].view(999, -1) for t in (a, e)]
    yield comparing_logits("999 × 50,257, unaligned", *odd)
    yield comparing_logits("999 × 50,257, bfloat16 with float32", odd[0], odd[1].float())
    a, e = a.view(512, -1), e.view(512, -1)
    yield comparing_logits("every other column", a[:, ::2], e[:, ::2])
    yield comparing_logits("one side broadcast", a, e[0].expand_as(a))
    yield growth(ts.compare_logits, has_every_kl, 1024, 1 << 17, dtype=torch.bfloat16)


def rows():
    if ts.device_count():
        torch.manual_seed(0)
        yield from compare_rows()
        yield from logits_rows()
