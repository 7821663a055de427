"""GPU, transfers of 1 GiB"""

import torch

import tenspan as ts
from benchmarks.harness import Race
from benchmarks.peers import finished

COUNT = 1 << 28


def upload_race(job, source, target):
    on_gpu = torch.empty(COUNT, device="cuda")
    into = ts.asarray(on_gpu)
    return Race(
        job,
        finished(lambda: into.copy_from(source)),
        "torch copy_",
        finished(lambda: on_gpu.copy_(source, non_blocking=True)),
        target,
        lambda _: torch.equal(on_gpu.cpu(), source),
        source.nbytes,
    )


def rows():
    if ts.device_count() == 0:
        return
    x = torch.rand(COUNT, device="cuda")
    host, t = x.cpu(), ts.asarray(x)
    yield upload_race("pinned to GPU", host.pin_memory(), 0.97)
    yield upload_race("pageable to GPU", host, 5)
    yield Race(
        "GPU to a new host array",
        lambda: t.to_numpy(copy=True),
        "torch .cpu()",
        x.cpu,
        8,
        lambda array: torch.equal(torch.from_numpy(array), host),
        x.nbytes,
    )
