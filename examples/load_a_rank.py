"""Each rank of a tensor-parallel MLP reads its slices of a sharded checkpoint into its parameters.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/load_a_rank.py FOLDER [DEVICE]

The checkpoint is bfloat16 and the parameters are float32, so the slices are cast on the way.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import tenspan as ts

TOKENS, WIDTH, INNER = 16, 256, 1024
# The axis along which each weight is split.
SPLITS = {"0.weight": 0, "0.bias": 0, "2.weight": 1}


def mlp(inner):
    layers = torch.nn.Linear(WIDTH, inner), torch.nn.GELU(), torch.nn.Linear(inner, WIDTH, False)
    return torch.nn.Sequential(*layers)


def save_in_shards(weights, folder):
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(weights)}
    folder.mkdir(parents=True, exist_ok=True)
    for shard in set(shards.values()):
        ts.save(folder / shard, {name: t for name, t in weights.items() if shards[name] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


@torch.no_grad()
def main(folder, device="cpu"):
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    whole, x = mlp(INNER).bfloat16(), torch.randn(TOKENS, WIDTH)
    if rank == 0:
        save_in_shards(whole.state_dict(), Path(folder))
    dist.barrier()

    part, targets = mlp(INNER // ranks).to(device), {}
    with ts.load(folder) as checkpoint:
        for name, parameter in part.named_parameters():
            share = checkpoint.info(name).shape[SPLITS[name]] // ranks
            own = slice(rank * share, (rank + 1) * share)
            targets[name] = (np.s_[:, own] if SPLITS[name] else own, parameter)
        checkpoint.read_into(targets)

    results = {
        name: ts.compare_sharded(
            part.get_parameter(name), t.float(), axis=SPLITS[name], atol=0, rtol=0
        )
        for name, t in whole.state_dict().items()
    }
    output, expected = part(x.to(device)).cpu(), whole.float()(x)
    results["output"] = ts.compare_sharded(output, expected, axis="sum", atol=1e-5, rtol=1e-4)
    for name, result in results.items() if rank == 0 else ():
        print(f"{name}: {result}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
