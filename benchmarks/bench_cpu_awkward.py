"""CPU, awkward inputs"""

import contextlib
import functools
import itertools
import timeit

import numpy as np
import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.bench_cpu_kernels import COUNT as USUAL
from benchmarks.bench_cpu_kernels import TOLERANCE, has_exact_rows
from benchmarks.harness import LARGE_INPUT_FLOOR, Growth, Race
from benchmarks.peers import distinct_bytes, exact_kl, logit_metrics

SIDE = 2049
COUNT = SIDE * SIDE
SMALL = 1000
MIN_LARGE_BYTES = 1 << 20


def race(job, ours, peers, check, moved, limit):
    """Races the peer that is the fastest here. A small job has no floor, and gives a time."""
    is_small = moved[0].nbytes < MIN_LARGE_BYTES
    calls = 100 if is_small else 1
    name = min(peers, key=lambda name: min(timeit.repeat(peers[name], number=calls, repeat=3)))
    if is_small:
        return Race(job, ours, name, peers[name], None, check)
    nbytes = sum(map(distinct_bytes, moved))
    return Race(job, ours, name, peers[name], LARGE_INPUT_FLOOR, check, nbytes, limit=limit)


def with_numpy(peers, name, function, *tensors):
    with contextlib.suppress(TypeError):  # NumPy has no bfloat16
        peers[name] = functools.partial(function, *(x.numpy() for x in tensors))
    return peers


def compare(job, actual, expected):
    sides = ts.asarray(actual), ts.asarray(expected)
    peers = {
        "torch.allclose": lambda: torch.allclose(actual.to(expected.dtype), expected, **TOLERANCE)
    }
    with_numpy(peers, "np.allclose", functools.partial(np.allclose, **TOLERANCE), actual, expected)
    outside = (~torch.isclose(actual.double(), expected.double(), **TOLERANCE)).sum().item()
    return race(
        f"compare, {job}",
        lambda: ts.compare(*sides, **TOLERANCE),
        peers,
        lambda report: report.mismatches == outside,
        (actual, expected),
        limits.HOST_READ,
    )


def logits(job, actual, expected):
    sides = ts.asarray(actual), ts.asarray(expected)
    return race(
        f"compare_logits, {job}",
        lambda: ts.compare_logits(*sides),
        {"torch kl_div and argmax": lambda: logit_metrics(actual, expected)},
        lambda report: has_exact_rows(report, actual, expected),
        (actual, expected),
        limits.HOST_READ,
    )


def copy(job, source, dtype):
    expected = source.to(dtype)
    ours, theirs = (torch.zeros(source.shape, dtype=dtype) for _ in range(2))
    into, out_of = ts.asarray(ours), ts.asarray(source)
    peers = {"torch copy_": lambda: theirs.copy_(source)}
    with_numpy(peers, "np.copyto", functools.partial(np.copyto, casting="unsafe"), theirs, source)
    return race(
        job,
        lambda: into.copy_from(out_of),
        peers,
        lambda _: torch.equal(ours.nan_to_num_(7), expected.nan_to_num(7)),
        (source, ours),
        limits.HOST_COPY,
    )


def comparisons(a, e, holes):
    square = a.view(SIDE, SIDE)
    yield compare("odd size, unaligned", a[1:], e[1:])
    yield compare("every other element", a[::2], e[::2])
    yield compare("transposed against broadcast", square.T, e[:SIDE].expand(SIDE, SIDE))
    yield compare("float16 against float32", a.half(), e)
    yield compare("all mismatching", a + 1, e)
    yield compare("a tenth NaN", a.masked_fill(holes, torch.nan), e)
    yield compare("1,000 elements", a[:SMALL], e[:SMALL])


def logit_comparisons(a, e, holes):
    def in_rows(x, width):
        return 3 * x[: COUNT // width * width].view(-1, width)

    masked = [in_rows(x.masked_fill(holes, -torch.inf), 50_257) for x in (a, e)]
    yield logits("masked, odd size", *masked)
    wrong, right = in_rows(a.flip(0), 50_257).bfloat16(), in_rows(e, 50_257)
    yield logits("all wrong, mixed, unaligned", wrong[:, 1:], right[:, 1:])
    yield logits("strided against broadcast", right[:, ::2], right[:1, ::2].expand(len(right), -1))
    yield logits("one long row", a, e)
    yield logits("rows of 17", in_rows(a, 17), in_rows(e, 17))
    yield logits("1,000 elements", a[:SMALL], e[:SMALL])


def copies(a, holes):
    square = a.view(SIDE, SIDE)
    yield copy("to bfloat16, odd size, unaligned", a[1:], torch.bfloat16)
    yield copy("to bfloat16, a tenth NaN", a.masked_fill(holes, torch.nan), torch.bfloat16)
    yield copy("to bfloat16, every other element", a[::2], torch.bfloat16)
    yield copy("to float16, rows of 17", a[: COUNT // 20 * 20].view(-1, 20)[:, :17], torch.float16)
    yield copy("to bfloat16, a broadcast column", square[:, :1].expand(SIDE, SIDE), torch.bfloat16)
    yield copy("float32 to int32", 100 * a, torch.int32)
    yield copy("transpose, odd size, to bfloat16", square.T, torch.bfloat16)
    yield copy("transpose, three columns", a.view(-1, 3).T, torch.float32)
    yield copy("to bfloat16, 1,000 elements", a[:SMALL], torch.bfloat16)
    yield copy("a plain copy, 384 KiB", a[: 96 << 10], torch.float32)


def growth(job, function, tensors, check):
    """The small job takes each tenth in turn, or its data alone would stay in a large cache."""
    tenths = itertools.cycle(zip(*(x.chunk(10) for x in tensors), strict=True))
    return Growth(
        f"{job}, 10 × 2²⁵", lambda: function(*next(tenths)), lambda: function(*tensors), check
    )


def growths(a, e):
    """The rows repeat, so one period is enough to work out a whole result."""
    period, width, repeats = 16, USUAL // 256, 160
    few_a, few_e = (x[: period * width].view(period, width) for x in (a, e))
    a, e = few_a.repeat(repeats, 1), few_e.repeat(repeats, 1)
    error = (few_a.double() - few_e.double()).abs().max().item()
    few_kl = exact_kl(few_a, few_e)

    def is_repeated(rows, first):
        return all(map(first.equal, rows.split(period)))

    def has_every_kl(report):
        return np.allclose(report.kl.reshape(repeats, period), few_kl, 1e-5, 1e-7)

    yield growth(
        "compare",
        lambda *sides: ts.compare(*sides, **TOLERANCE),
        (a, e),
        lambda report: report.ok and report.max_abs_error == error,
    )
    yield growth("compare_logits", ts.compare_logits, (a, e), has_every_kl)
    halves = torch.zeros(a.shape, dtype=torch.bfloat16)
    yield growth(
        "to bfloat16",
        lambda x, y: ts.asarray(y).copy_from(x),
        (a, halves),
        lambda _: is_repeated(halves, few_a.bfloat16()),
    )
    yield growth(
        "transpose",
        lambda x, y: ts.asarray(y.view(width, -1)).copy_from(x.T),
        (a, e),
        lambda _: is_repeated(e.view(width, -1).T, few_a),
    )


def rows():
    torch.manual_seed(0)
    e = torch.randn(COUNT)
    a = e + 1e-3 * torch.randn(COUNT)
    holes = torch.rand(COUNT) < 0.1
    yield from comparisons(a, e, holes)
    yield from logit_comparisons(a, e, holes)
    yield from copies(a, holes)
    yield from growths(a, e)
