"""`replay`"""

import copy

import torch

from benchmarks.bench_record import smollm2
from benchmarks.harness import Ceiling, best_times, featured
from tenspan import testing as tt

TOKENS = 64


def forward_passes(renamed):
    """What a replay of a bfloat16 port costs, in forward passes of the float32 model."""
    model, ids = smollm2().eval(), torch.arange(TOKENS)[None]
    port = copy.deepcopy(model)
    for weight in port.parameters():
        weight.data = weight.data.bfloat16()
    with torch.no_grad(), tt.Trace().watch(port) as trace:
        port(ids)
    dump = {renamed(name): t for name, t in trace.items()}
    tt.replay(model, dump, inputs=ids).check()
    forward = torch.no_grad()(lambda: model(ids))
    ours, theirs = best_times(lambda: tt.replay(model, dump, inputs=ids), forward)
    return ours / theirs


def rows():
    job, unit = f"a whole trace of a 135M model, {TOKENS} tokens", "× one forward pass"
    yield featured(Ceiling(job, lambda: forward_passes(str), 10, unit))
    yield Ceiling(f"{job}, matched by value", lambda: forward_passes("port/{}".format), 40, unit)
