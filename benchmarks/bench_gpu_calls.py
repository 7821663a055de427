"""GPU, per call, shape (8, 16, 32)"""

import dataclasses
import itertools

import torch

import tenspan as ts
from benchmarks import bench_cpu_calls
from benchmarks.harness import Race, featured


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

    def race(job, ours, peer_name, peer, floor, check=lambda t: torch.from_dlpack(t).equal(x)):
        return Race(job, ours, peer_name, peer, floor, check, names=names, featured=True)

    memory = "cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(p, nbytes, None), 0)"
    wrapping = race(
        "from_blob, device detected",
        "ts.from_blob(p, shape, ts.float32)",
        "CuPy UnownedMemory",
        f"cupy.ndarray(shape, cupy.float32, {memory})",
        6,
    )
    yield featured(wrapping, "`from_blob` of GPU memory")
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
        job = f"{row.job} of host memory, CUDA running"
        yield dataclasses.replace(row, job=job, featured=False)
