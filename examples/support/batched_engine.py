"""A small engine on top of a transformers decoder: one left-padded batch, a KV cache, streaming."""

import copy

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from .caches import with_cache


def load_decoder(name):
    """Copied, as weights that stay mapped from their file may be misaligned, and slow."""
    return copy.deepcopy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


def new_cache(model):
    """An empty KV cache, and the keyword that passes it."""
    cache = DynamicCache(config=model.config)
    return cache, with_cache(model, cache)


@torch.no_grad()
def generate(model, golden, *, masks_padding=True):
    """The run of `model` on the golden's prompts. Its logits stay on the model's device."""
    run, requests = golden.blank(), list(golden.prompts)
    longest = max(map(len, golden.prompts.values()))
    pads = [longest - len(prompt) for prompt in golden.prompts.values()]
    rows = [[0] * pad + golden.prompts[r] for pad, r in zip(pads, requests, strict=True)]
    ids = torch.tensor(rows, device=model.device)
    mask = torch.tensor([[0] * pad + [1] * (longest - pad) for pad in pads], device=model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    if not masks_padding:
        mask = torch.ones_like(mask)

    _, cached = new_cache(model)
    running = set(range(len(requests)))
    for step in range(golden.max_new_tokens):
        result = model(ids, attention_mask=mask, position_ids=positions, **cached)
        logits = result.logits[:, -1]
        log_probs = logits.float().log_softmax(-1).max(-1).values.tolist()
        ids = logits.argmax(-1, keepdim=True)
        for row in sorted(running):
            token = ids[row].item()
            run.add(
                requests[row],
                token,
                log_probs=log_probs[row],
                logits=logits[row],
                context_logits=None if step else result.logits[row, pads[row] :],
            )
            if token in golden.end_ids and not golden.ignore_eos:
                running.remove(row)
        positions = positions[:, -1:] + 1
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
    return run
