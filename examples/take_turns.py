"""Two models take turns on one GPU. Each has a KV cache and a captured graph, which survive sleep.

python examples/take_turns.py

It needs torch and transformers. The weights are random, so nothing is downloaded.
"""

import time

import torch
import transformers
from support.caches import with_cache

import tenspan as ts

GIB = 1 << 30
CONTEXT, NEW_TOKENS, PROMPT = 2048, 16, [1, 450, 4996, 17354]


class Engine:
    def __init__(self, config, seed):
        self.weights, self.kv = (ts.Pool("cuda", sleepable=True) for _ in range(2))
        torch.manual_seed(seed)
        with self.weights.lend("torch"), torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.token, self.position = (torch.zeros(1, 1, dtype=torch.long) for _ in range(2))
            self.slots = torch.arange(CONTEXT)
        shape = (config.num_hidden_layers, 2, 1, config.num_key_value_heads, CONTEXT, 128)
        self.cache = SlotCache(ts.zeros(shape, ts.bfloat16, pool=self.kv).to_torch(), self.position)
        self.step()  # Kernels must be loaded before a capture.
        self.graph = torch.cuda.CUDAGraph()
        with self.weights.lend("torch"), torch.cuda.graph(self.graph):
            self.step()

    def step(self):
        mask = (self.slots <= self.position)[None, None]
        inputs = {"position_ids": self.position, "attention_mask": mask}
        logits = self.model(self.token, **inputs, **with_cache(self.model, self.cache)).logits
        self.token.copy_(logits.argmax(-1))
        self.position += 1

    def generate(self):
        self.position.zero_()
        for token in PROMPT:
            self.token.fill_(token)
            self.graph.replay()
        tokens = []
        for _ in range(NEW_TOKENS):
            tokens.append(self.token.item())
            self.graph.replay()
        return tokens

    def sleep(self):
        self.weights.sleep()
        self.kv.sleep(keep=False)

    def wake(self):
        self.weights.wake()
        self.kv.wake()


class SlotCache(transformers.DynamicCache):
    """It writes each token's keys and values to their slot, so its addresses never change."""

    def __init__(self, memory, position):
        super().__init__()
        self.memory, self.position = memory, position

    def update(self, keys, values, layer, *_, **__):
        stored = self.memory[layer]
        stored.index_copy_(-2, self.position[0], torch.stack([keys, values]))
        return stored[0], stored[1]


@torch.no_grad()
def main():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32_000, "head_dim": 128}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    configs = {
        "Llama": transformers.LlamaConfig(num_hidden_layers=24, **sizes),
        "Qwen3": transformers.Qwen3Config(num_hidden_layers=32, **sizes),
    }
    engines, first = {}, {}
    for seed, (name, config) in enumerate(configs.items()):
        engines[name] = engine = Engine(config, seed)
        first[name] = engine.generate()
        engine.sleep()
    for name, engine in 2 * [*engines.items()]:
        start = time.perf_counter()
        engine.wake()
        woken = time.perf_counter() - start
        tokens = engine.generate()
        held = engine.weights.stats().reserved + engine.kv.stats().reserved
        free = torch.cuda.mem_get_info()[0]
        engine.sleep()
        freed = torch.cuda.mem_get_info()[0] - free
        print(
            f"{name} woke in {woken * 1e3:.0f} ms with {held / GIB:.2f} GiB, gave "
            f"{'the same' if tokens == first[name] else 'other'} tokens ({len({*tokens})} "
            f"distinct), and left {freed / GIB:.2f} GiB free"
        )


if __name__ == "__main__":
    main()
