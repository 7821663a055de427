"""Sleep and wake, of 8 GiB in 128 of torch's tensors"""

import functools
import time

import torch

import tenspan as ts
from benchmarks.harness import SelfTimedRace, featured
from benchmarks.memory import in_new_process

COUNT, NBYTES, ROUNDS = 128, 64 << 20, 3


def tensors_in(region):
    with region:
        return [torch.full((NBYTES,), n, dtype=torch.uint8, device="cuda") for n in range(COUNT)]


def seconds(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def rounds(keep, retain=False):
    """Each side's best times to sleep, to wake, and to do both, and whether ours is right."""
    from torch_memory_saver import torch_memory_saver as saver

    pool, tag = ts.Pool("cuda", sleepable=True), f"{keep} {retain}"
    held = tensors_in(pool.lend("torch")), tensors_in(saver.region(tag, enable_cpu_backup=keep))
    saver.retain_cpu_backup = retain
    sides = (
        (lambda: pool.sleep(keep=keep), pool.wake),
        (lambda: saver.pause(tag), lambda: saver.resume(tag)),
    )
    times = [[[*map(seconds, side)] for side in sides] for _ in range(ROUNDS if keep else 20)]
    best = [
        {
            "sleep": min(s for s, _ in side),
            "wake": min(w for _, w in side),
            "both": min(map(sum, side)),
        }
        for side in zip(*times, strict=True)
    ]
    return *best, all(t.min() == t.max() == n * keep for n, t in enumerate(held[0]))


def in_all_modes():
    return {mode: rounds(*mode) for mode in [(False,), (True,), (True, True)]}


@functools.cache
def all_rounds():
    from torch_memory_saver import configure_subprocess

    with configure_subprocess():  # It needs LD_PRELOAD.
        return in_new_process(in_all_modes)


def rows():
    if not ts.device_count():
        return

    def race(job, step, floor, *options, peer="torch_memory_saver"):
        ours, theirs, is_right = (lambda *_, n=n: all_rounds()[options][n] for n in range(3))
        return SelfTimedRace(
            job, lambda: ours()[step], peer, lambda: theirs()[step], floor, is_right
        )

    yield featured(race("sleep", "sleep", 8, True), "sleep, keeping 8 GiB")
    yield featured(race("wake", "wake", 3, True), "wake, restoring 8 GiB")
    yield featured(race("sleep(keep=False) and wake", "both", 1, False))
    peer = "torch_memory_saver, retain_cpu_backup"
    for step in ("sleep", "wake"):
        yield featured(race(step, step, None, True, True, peer=peer))
