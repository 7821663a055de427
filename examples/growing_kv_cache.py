"""A KV cache that grows under captured torch graphs. Needs a GPU and torch.

Engines capture one graph for each bucket of context length. `max_size` keeps the cache's address
fixed, so the graphs of earlier buckets stay valid, and memory is mapped only as it is needed.
"""

import torch

import tenspan as ts

HEADS, WIDTH = 8, 128
ROW = (2, HEADS, WIDTH)  # one token's key and value
MAX_TOKENS = 1 << 20
BUCKETS = (256, 1024, 3072)


def attend(query: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    keys, values = kv.float().unbind(1)
    weights = torch.softmax((keys * query).sum(-1, keepdim=True) / WIDTH**0.5, dim=0)
    return (weights * values).sum(0)


def main() -> None:
    pool = ts.Pool("cuda")
    cache = ts.empty((0, *ROW), ts.bfloat16, max_size=MAX_TOKENS * 2 * HEADS * WIDTH, pool=pool)
    tokens = torch.randn((BUCKETS[-1], *ROW), device="cuda").bfloat16()
    query = torch.zeros((HEADS, WIDTH), device="cuda")

    graphs = {}
    for length in BUCKETS:
        known = len(cache)
        cache.resize((length, *ROW))
        cache[known:] = tokens[known:length]
        kv = cache.to_torch()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = attend(query, kv)
        graphs[length] = graph, output
        print(f"{length} tokens at {cache.ptr:#x}: {pool.stats().reserved >> 20} MiB mapped")

    query.normal_()
    for length, (graph, output) in graphs.items():
        graph.replay()
        ts.compare(output, attend(query, tokens[:length])).check()
        print(f"the graph for {length} tokens is still right")


if __name__ == "__main__":
    main()
