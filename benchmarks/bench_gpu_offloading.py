"""`copy_blocks` across PCIe, alone and beside a model"""

import ctypes
import functools

import numpy as np
import torch

import tenspan as ts
from benchmarks.bench_blocks import KIB, Move, limit_of
from benchmarks.harness import Ceiling, Metric, Race, featured

TOTAL = 64 << 20
FLOORS = {4 * KIB: 4, 32 * KIB: 1.3, 256 * KIB: 0.97}
# The tokens that each kind of step multiplies by a weight of 8,192 × 8,192, and its repeats.
STEPS = {"prefill": (4096, 60), "decode": (16, 800)}


class Offload(Move):
    def __init__(self, block_bytes, dst, src):
        super().__init__(TOTAL // block_bytes, block_bytes, dst, src)
        self.block_bytes, self.stream = block_bytes, torch.cuda.Stream()
        self.to, self.origin = np.array(self.to), np.array(self.origin)

    def ours(self):
        super().ours(stream=self.stream, ordered=False)

    def peer(self):
        """As vLLM does it: NumPy computes the addresses, and the driver takes them in one call."""
        columns = (
            self.dst.data_ptr() + self.to * self.block_bytes,
            self.src.data_ptr() + self.origin * self.block_bytes,
            np.full(len(self.to), self.block_bytes),
        )
        in_stream_order, from_the_first = (ctypes.c_uint * 6)(1), (ctypes.c_size_t * 1)()
        addresses = (ctypes.c_void_p(column.ctypes.data) for column in columns)
        count, one = ctypes.c_size_t(len(self.to)), ctypes.c_size_t(1)
        stream = ctypes.c_void_p(self.stream.cuda_stream)
        assert not batch_call()(*addresses, count, in_stream_order, from_the_first, one, stream)

    def finished(self, side):
        side()
        self.stream.synchronize()


@functools.cache
def batch_call():
    return ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2


def slowdown(move, side):
    """The worse of the two kinds of step. Copies keep PCIe busy for all the time that it takes."""
    weight, worst = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda"), 0.0
    for tokens, repeats in STEPS.values():
        x, graph = weight[:tokens].clone(), torch.cuda.CUDAGraph()
        out = x @ weight
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                torch.mm(x, weight, out=out)
        rounds = [[seconds(graph, move, each) for each in (None, side)] for _ in range(5)]
        alone, beside = np.median(rounds, 0)
        worst = max(worst, beside / alone)
    return float(worst)


def seconds(graph, move, side):
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    graph.replay()
    stop.record()
    queued = []
    while side and not stop.query():
        side()
        queued.append(move.stream.record_event())
        if len(queued) > 2:
            queued.pop(0).synchronize()
    torch.cuda.synchronize()
    return start.elapsed_time(stop)


def idle(move):
    with torch.cuda.stream(move.stream):
        torch.cuda._sleep(2_500_000)


def rows():
    if not ts.device_count():
        return
    for block_bytes, floor in FLOORS.items():
        for dst, src in (("GPU", "pinned"), ("pinned", "GPU")):
            move = Offload(block_bytes, dst, src)
            job = f"64 MiB in blocks of {block_bytes // KIB} KiB, {src} to {dst}"
            ours, peer = (functools.partial(move.finished, side) for side in (move.ours, move.peer))
            limit = functools.partial(limit_of, dst, src)
            race = Race(
                job, ours, "cuMemcpyBatchAsync", peer, floor, move.arrived, TOTAL, limit=limit
            )
            is_headline = (block_bytes, dst) == (32 * KIB, "pinned")
            yield featured(race, "offloading KV cache blocks of 32 KiB" if is_headline else "")
            beside = functools.partial(slowdown, move, move.ours)
            yield featured(
                Ceiling("matrix products beside that", beside, 1.1, "× their time alone", 2)
            )
            beside = functools.partial(slowdown, move, move.peer)
            yield Metric(
                "matrix products beside the driver's batch", beside, "× their time alone", 2
            )
    beside = functools.partial(slowdown, move, functools.partial(idle, move))
    job = "matrix products beside one thread that does nothing"
    yield featured(Metric(job, beside, "× their time alone", 2))
