"""CPU, writing 1,000 elements"""

import torch

import tenspan as ts
from benchmarks.harness import Race


def rows():
    x = torch.rand(25, 40)
    halves, turned = torch.empty(25, 40, dtype=torch.bfloat16), torch.empty(40, 25)
    names = {"torch": torch, "ts": ts, "x": x, "xt": x.T, "halves": halves, "turned": turned}
    names |= {f"our_{name}": ts.asarray(names[name]) for name in ("x", "xt", "halves", "turned")}

    def race(job, ours, peer_name, peer, expected):
        return Race(job, ours, peer_name, peer, 1, lambda t: t.to_torch().equal(expected), 0, names)

    cast = x.bfloat16()
    yield race("to bfloat16", "our_halves.copy_from(our_x)", "torch copy_", "halves.copy_(x)", cast)
    yield race("astype", "our_x.astype(ts.bfloat16)", "torch to", "x.to(torch.bfloat16)", cast)
    yield race("transpose", "our_turned.copy_from(our_xt)", "torch copy_", "turned.copy_(xt)", x.T)
    filled = torch.full((40, 25), 1.5)
    names["array"] = turned.numpy()
    yield race("fill", "our_turned.fill(1.5)", "NumPy fill", "array.fill(1.5)", filled)
