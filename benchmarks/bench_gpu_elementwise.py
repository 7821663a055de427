"""GPU, casts and fills"""

import functools

import torch

import tenspan as ts
from benchmarks.bench_gpu_awkward import by_size
from benchmarks.harness import Growth, Race, featured
from benchmarks.peers import finished

COUNT, SIDE = 1 << 27, 1 << 13


def like(t, dtype=None):
    return torch.zeros(t.shape, dtype=dtype or t.dtype, device="cuda")


def copying(job, dst, src):
    into, source = ts.asarray(dst), ts.asarray(src)
    return Race(
        job,
        finished(lambda: into.copy_from(source)),
        "torch copy_",
        finished(lambda: dst.copy_(src)),
        check=lambda _: torch.equal(dst.float(), src.to(dst.dtype).float()),
        **by_size(dst, src),
    )


def filling(job, dst):
    into = ts.asarray(dst.zero_())
    return Race(
        f"fill, {job}",
        finished(lambda: into.fill(3)),
        "torch fill_",
        finished(lambda: dst.fill_(3)),
        check=lambda _: (dst == 3).all(),
        **by_size(dst),
    )


def is_all(value, t):
    return bool((t.to_torch() == value).all())


def rows():
    if ts.device_count() == 0:
        return
    torch.manual_seed(0)
    x = torch.randn(COUNT, device="cuda")
    few, half, square = x[:1000], x.bfloat16(), x[: SIDE * SIDE].view(SIDE, SIDE)
    yield copying("cast, 1,000 elements", like(few, torch.bfloat16), few)
    yield featured(copying("2²⁷ float32 to bfloat16", like(half), x))
    yield copying("float32 to bfloat16, odd size, unaligned", like(half)[3:], x[1:-2])
    yield copying("bfloat16 to float8_e4m3fn", like(x, torch.float8_e4m3fn), half)
    yield copying("copy, every other element", like(x[::2]), x[::2])
    yield copying("copy, a broadcast row", like(square), square[0].expand_as(square))
    yield copying("copy, rows of 3 in 4", like(x.view(-1, 4)[:, :3]), x.view(-1, 4)[:, :3])
    odd = half[1 : 1 + 9999 * 7777].view(9999, 7777).T
    yield copying("transpose, 9,999 × 7,777 bfloat16", like(odd), odd)

    yield featured(filling("2²⁷ float32", like(x)))
    yield filling("odd size, unaligned", like(half)[1:-2])
    yield filling("every other element", like(x)[::2])

    large = ts.empty(10 * COUNT, device="cuda")
    for job, function, value in (
        ("cast", lambda t: t.astype("bfloat16"), 4),
        ("fill", lambda t: t.fill(3), 3),
    ):
        large.fill(4)
        sides = (finished(lambda t=t, f=function: f(t)) for t in (large[:COUNT], large))
        yield Growth(f"{job}, ten times 2²⁷ float32", *sides, functools.partial(is_all, value))
