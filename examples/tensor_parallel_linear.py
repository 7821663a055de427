"""Checking tensor-parallel linear layers against their unsharded outputs. Needs torch.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/tensor_parallel_linear.py
"""

import torch
import torch.distributed as dist
from torch.nn.functional import linear

import tenspan as ts

TOKENS, WIDTH = 16, 96
TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def report(title: str, result: ts.ShardedComparison) -> None:
    if dist.get_rank() == 0:  # every rank has the same result
        print(f"{title}: {result}")


@torch.no_grad()
def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def own(x: torch.Tensor, axis: int) -> torch.Tensor:
        return x.tensor_split(ranks, axis)[rank]

    torch.manual_seed(0)
    x = torch.randn(TOKENS, WIDTH)
    layer, qkv = torch.nn.Linear(WIDTH, 101), torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
    expected = layer(x)

    # Each rank computes some of the 101 outputs.
    columns = linear(x, own(layer.weight, 0), own(layer.bias, 0))
    report("column-parallel", ts.compare_sharded(columns, expected, axis=-1, **TOLERANCE))

    # Each rank takes some of the inputs, and just one adds the bias.
    partial = linear(own(x, 1), own(layer.weight, 1))
    right, wrong = partial + layer.bias * (rank == 0), partial + layer.bias
    report("row-parallel", ts.compare_sharded(right, expected, axis="sum", **TOLERANCE))
    report("bias on every rank", ts.compare_sharded(wrong, expected, axis="sum", **TOLERANCE))

    # Each rank holds its heads of Q, of K and of V, so the shards join within each of the three.
    fused = linear(x, own(qkv.weight.reshape(3, WIDTH, WIDTH), 1).flatten(0, 1))
    by_part = fused.reshape(TOKENS, 3, -1), qkv(x).reshape(TOKENS, 3, -1)
    report("fused QKV", ts.compare_sharded(*by_part, axis=-1, **TOLERANCE))

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
