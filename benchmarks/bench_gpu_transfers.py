"""GPU, transfers over PCIe"""

import torch

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import LARGE_INPUT_FLOOR, Growth, Race, featured
from benchmarks.peers import finished

MIB = 1 << 18  # float32 elements
GIB = 1024 * MIB
SIZES = {"1,000 elements": 1000, "1 MiB": MIB, "16 MiB": 16 * MIB}


def copy_race(job, dst, src, floor=LARGE_INPUT_FLOOR):
    """Both sides end when the data has arrived, as a download does by itself."""
    into, source = ts.asarray(dst), ts.asarray(src)
    ours, peer = lambda: into.copy_from(source), lambda: dst.copy_(src, non_blocking=dst.is_cuda)
    if dst.is_cuda:
        ours, peer = finished(ours), finished(peer)
    is_bulk = dst.numel() >= MIB
    return Race(
        job,
        ours,
        "torch copy_",
        peer,
        floor if is_bulk else None,
        lambda _: torch.equal(dst.cuda(), src.cuda().to(dst.dtype)),
        (dst if dst.is_cuda else src).nbytes if is_bulk else 0,
        limit=(limits.UPLOAD if dst.is_cuda else limits.DOWNLOAD) if is_bulk else None,
    )


def awkward_rows(way, to, origin):
    def new(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=to)

    values = torch.rand(1 << 25, device="cuda").to(origin)
    for size, count in SIZES.items():
        yield copy_race(f"{way}, {size}", new(count), values[:count])
    odd, narrow, raw = 10_000_019, torch.bfloat16, values.view(torch.uint8)
    for job, dst, src in [
        ("odd size, unaligned", new(odd + 3, dtype=raw.dtype)[3:], raw[1 : odd + 1]),
        ("every other column", new(2001, 2001), values[: 2001 * 4002].view(2001, -1)[:, ::2]),
        ("transposed", new(2001, 3001), values[: 3001 * 2001].view(3001, -1).T),
        ("broadcast row", new(2001, 3001), values[:3001].expand(2001, -1)),
        ("into a strided view", new(2001, 3001)[:, 500:-500], values[: 2001**2].view(2001, -1)),
        ("float32 to bfloat16", new(odd, dtype=narrow), values[:odd]),
        ("bfloat16 to float32", new(odd), values[:odd].to(narrow)),
    ]:
        yield copy_race(f"{way}, {job}", dst, src)


def growth(way, dst, src):
    def job(count):
        into, source = ts.asarray(dst[:count]), ts.asarray(src[:count])
        return finished(lambda: into.copy_from(source))

    def has_arrived(_):
        return torch.equal(dst[: 1000 * MIB].cuda(), src[: 1000 * MIB].cuda())

    dst.zero_()
    return Growth(f"{way}, from 100 MiB to 1,000", job(100 * MIB), job(1000 * MIB), has_arrived)


def rows():
    if ts.device_count() == 0:
        return
    x, on_gpu = torch.rand(GIB, device="cuda"), torch.zeros(GIB, device="cuda")
    host, t = x.cpu(), ts.asarray(x)
    yield featured(copy_race("pinned to GPU, 1 GiB", on_gpu, host.pin_memory(), 0.97))
    pageable = copy_race("pageable to GPU, 1 GiB", on_gpu.zero_(), host, 5)
    yield featured(pageable, "pageable memory to the GPU")
    yield Race(
        "GPU to a new host array, 1 GiB",
        lambda: t.to_numpy(copy=True),
        "torch .cpu()",
        x.cpu,
        8,
        lambda array: torch.equal(torch.from_numpy(array), host),
        x.nbytes,
        limit=limits.DOWNLOAD,
        featured=True,
    )
    yield from awkward_rows("upload", "cuda", "cpu")
    yield growth("upload", on_gpu, host)
    yield from awkward_rows("download", "cpu", "cuda")
    yield growth("download", host, x)
