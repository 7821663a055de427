"""`copy_blocks`, and `compare_sharded`"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import LARGE_INPUT_FLOOR, Ceiling, Race, featured
from benchmarks.peers import finished

KIB = 1024
SMALL, LARGE = 1 << 10, 1 << 24  # float32 elements of a sharded tensor


class Move:
    """Copies `count` scattered blocks between pools of twice as many.

    The peer's views are made beforehand.
    """

    def __init__(self, count, block_bytes, dst, src):
        shape = (2 * count, block_bytes)
        self.dst, self.src = pool(shape, dst), pool(shape, src)
        quickest = "cpu" if dst == src == "CPU" else "cuda"
        self.src.copy_(torch.empty(shape, dtype=torch.uint8, device=quickest).random_())
        self.to, self.origin = (torch.randperm(2 * count)[:count].tolist() for _ in range(2))
        self.views = [self.dst[i] for i in self.to], [self.src[i] for i in self.origin]
        self.tensors = ts.asarray(self.dst), ts.asarray(self.src)
        self.nbytes = count * block_bytes

    def ours(self, **options):
        return ts.copy_blocks(*self.tensors, self.to, self.origin, **options)

    def peer(self):
        torch._foreach_copy_(*self.views, non_blocking=True)

    def arrived(self, _=None):
        return torch.equal(self.dst[self.to].cpu(), self.src[self.origin].cpu())


def pool(shape, place):
    device = "cuda" if place == "GPU" else "cpu"
    return torch.zeros(shape, dtype=torch.uint8, device=device, pin_memory=place == "pinned")


def one_way(count, block_bytes, dst, src):
    move = Move(count, block_bytes, dst, src)
    ours, peer = (job if dst == src == "CPU" else finished(job) for job in (move.ours, move.peer))
    job = f"{count:,} × {block_bytes / KIB:,.4g} KiB, {src} to {dst}"
    return Race(
        job,
        ours,
        "torch._foreach_copy_",
        peer,
        LARGE_INPUT_FLOOR,
        move.arrived,
        move.nbytes,
        limit=lambda: limit_of(dst, src),
    )


def limit_of(dst, src):
    if dst == src:  # the limits of memory count each byte twice
        return (limits.GPU_MEMORY() if dst == "GPU" else limits.HOST_COPY()) / 2
    return limits.UPLOAD() if dst == "GPU" else limits.DOWNLOAD()


def both_ways(count, block_bytes):
    moves = Move(count, block_bytes, "GPU", "pinned"), Move(count, block_bytes, "pinned", "GPU")
    lanes = [(move, torch.cuda.Stream()) for move in moves]

    def ours():
        for move, stream in lanes:
            move.ours(stream=stream, ordered=False)

    def peer():
        for move, stream in lanes:
            with torch.cuda.stream(stream):
                move.peer()

    return Race(
        f"{count:,} × {block_bytes // KIB:,} KiB, both ways at once",
        finished(ours),
        "torch._foreach_copy_",
        finished(peer),
        LARGE_INPUT_FLOOR,
        lambda _: all(move.arrived() for move in moves),
        2 * count * block_bytes,
        limit=lambda: limits.UPLOAD() + limits.DOWNLOAD(),
    )


def bytes_written():
    """By this process, as the kernel counts them. Gloo writes to TCP sockets."""
    return int(dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))["wchar:"])


def report_traffic():
    """On each of two ranks. Every element mismatches, which makes the longest report."""
    dist.init_process_group("gloo")
    sent = {}
    for axis in (0, None, "sum"):
        for size in (SMALL, LARGE):
            local, expected = ts.full(size // 2 if axis == 0 else size, 1), ts.zeros(size)
            dist.barrier()
            before = bytes_written()
            assert ts.compare_sharded(local, expected, axis=axis).mismatches == size
            sent[f"{axis} {size}"] = bytes_written() - before
    if dist.get_rank() == 0:
        print(json.dumps(sent))
    dist.destroy_process_group()


@functools.cache
def traffic():
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    # The count is of all that the process writes, so it must write no bytecode.
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    output = subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *options, "-m", __spec__.name],
        env=os.environ | quiet,
        timeout=300,
    )
    sent = json.loads(output.splitlines()[-1])
    assert sent[f"sum {LARGE}"] > LARGE, "the kernel's count misses what gloo sends"
    return sent


def rows():
    for block_bytes in (4 * KIB, 32 * KIB):
        yield one_way(1024, block_bytes, "CPU", "CPU")
    if ts.device_count():
        for count, block_bytes in ((128, 2048 * KIB), (1000, 33_002)):
            yield one_way(count, block_bytes, "GPU", "pinned")
            yield one_way(count, block_bytes, "pinned", "GPU")
        yield one_way(10_240, 32 * KIB, "GPU", "pinned")
        yield one_way(1024, 32 * KIB, "GPU", "CPU")
        yield one_way(1024, 32 * KIB, "CPU", "GPU")
        yield featured(one_way(1024, 32 * KIB, "GPU", "GPU"))
        yield both_ways(1024, 32 * KIB)
        yield both_ways(128, 2048 * KIB)
    for axis, parts in ((0, "shards"), (None, "replicas")):
        for size, label in ((SMALL, "4 KiB"), (LARGE, "64 MiB")):
            key = f"{axis} {size}"
            yield Ceiling(
                f"sent by a rank, {parts} of {label}", lambda k=key: traffic()[k], 2048, "B"
            )
    yield Ceiling(
        "sent by a rank for each element of a sum",
        lambda: traffic()[f"sum {LARGE}"] / LARGE,
        8.1,
        "B",
    )


if __name__ == "__main__":
    report_traffic()
