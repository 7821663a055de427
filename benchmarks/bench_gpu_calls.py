"""GPU, per call, shape (8, 16, 32)"""

import dataclasses
import itertools

import torch

import tenspan as ts
from benchmarks import bench_cpu_calls
from benchmarks.harness import Race


def rows():
    if ts.device_count() == 0:
        return
    import cupy

    shape = (8, 16, 32)
    x = torch.rand(shape, device="cuda")
    names = {
        "ts": ts,
        "torch": torch,
        "cupy": cupy,
        "shape": shape,
        "x": x,
        "p": x.data_ptr(),
        "nbytes": x.nbytes,
        "t": ts.asarray(x),
        "c": cupy.from_dlpack(x),
        "gpu": x.device,
    }

    def race(job, ours, peer_name, peer, target, check=lambda t: torch.from_dlpack(t).equal(x)):
        return Race(job, ours, peer_name, peer, target, check, names=names)

    memory = "cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(p, nbytes, None), 0)"
    yield race(
        "from_blob, device detected",
        "ts.from_blob(p, shape, ts.float32)",
        "CuPy UnownedMemory",
        f"cupy.ndarray(shape, cupy.float32, {memory})",
        6,
    )
    yield race(
        "empty and free",
        "ts.empty(shape, ts.float32, device='cuda')",
        "torch.empty",
        "torch.empty(shape, dtype=torch.float32, device=gpu)",
        6,
        lambda t: ts.device_of(t.ptr).kind == "cuda",
    )
    yield race(
        "asarray(torch tensor)", "ts.asarray(x)", "cupy.from_dlpack", "cupy.from_dlpack(x)", 15
    )
    yield race("to_torch()", "t.to_torch()", "torch.from_dlpack", "torch.from_dlpack(c)", 4)
    # From now on, the driver must be asked whether each host address is pinned.
    for row in itertools.islice(bench_cpu_calls.rows(), 3):
        yield dataclasses.replace(row, job=f"{row.job} of host memory, CUDA running")
