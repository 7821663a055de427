"""Offloading a transformers model's KV cache in blocks, and restoring it. Needs tenspan[hf].

The prompt's cache goes to scattered blocks of a host pool, as it does when a server sets a request
aside. Generation from the restored cache gives the same tokens as if it had never left.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tenspan as ts

MODEL = "distilbert/distilgpt2"
PROMPT = (
    "The lighthouse keeper Marguerite kept three goats, a parrot named Admiral and a logbook of "
    "every ship that passed the northern reef. One stormy night in November, the parrot named"
)
BLOCK_TOKENS, POOL_BLOCKS, NEW_TOKENS = 8, 64, 12


def paged(cache: DynamicCache) -> list[ts.Tensor]:
    """Views of every layer's keys and values, as (heads, blocks, tokens, width)."""
    tensors = [ts.asarray(x[0]) for layer in cache.layers for x in (layer.keys, layer.values)]
    return [t.reshape(t.shape[0], -1, BLOCK_TOKENS, t.shape[2]) for t in tensors]


@torch.no_grad()
def main() -> None:
    device, host = ("cuda", "pinned") if torch.cuda.is_available() else ("cpu", "cpu")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    blocks = (prompt.input_ids.shape[1] - 1) // BLOCK_TOKENS  # whole ones; generate does the rest

    def prefill() -> DynamicCache:
        return model(prompt.input_ids[:, : blocks * BLOCK_TOKENS]).past_key_values

    def generate(cache: DynamicCache) -> list[int]:
        options = {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.eos_token_id}
        tokens = model.generate(**prompt, past_key_values=cache, do_sample=False, **options)
        return tokens[0, -NEW_TOKENS:].tolist()

    def offloaded() -> DynamicCache:
        cache = prefill()
        ts.copy_blocks(pool, paged(cache), slots, range(blocks), axis=1)
        for t in paged(cache):
            t.fill(0)  # as another request would overwrite it
        return cache

    cache = prefill()
    pool = [
        ts.empty((t.shape[0], POOL_BLOCKS, *t.shape[2:]), t.dtype, device=host)
        for t in paged(cache)
    ]
    slots = torch.randperm(POOL_BLOCKS)[:blocks]
    expected = generate(cache)

    cache = offloaded()
    ts.copy_blocks(paged(cache), pool, range(blocks), slots, axis=1).synchronize()
    restored = generate(cache)

    print(f"{blocks} blocks of {len(pool)} tensors went from {device} to {host} and back")
    print(f"continuation: {tokenizer.decode(restored)!r}")
    print(f"same tokens after restoring: {restored == expected}")
    print(f"same tokens without restoring: {generate(offloaded()) == expected}")


if __name__ == "__main__":
    main()
