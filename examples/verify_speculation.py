"""Checks speculative decoding with drafts whose outcome is known.

python examples/verify_speculation.py
"""

import torch
from support import PROMPTS
from support.batched_engine import load_decoder, new_cache
from transformers import AutoTokenizer

from tenspan import testing as tt

MODEL = "distilbert/distilgpt2"


@torch.no_grad()
def speculate(model, prompt, propose, *, takes_one_more=False, keeps_rejected=False):
    """Yields the tokens and logits of the prompt's pass, then of each speculative step.

    `propose(count)` gives the draft that follows the `count` tokens so far. The flags are faults.
    """
    cache, cached = new_cache(model)
    rows = model(torch.tensor([prompt]), **cached).logits[0, -1:]
    tokens, count = rows.argmax(-1).tolist(), 0
    while True:
        yield tokens, rows
        count += len(tokens)
        draft = propose(count)
        rows = model(torch.tensor([tokens[-1:] + draft]), **cached).logits[0]
        best = rows.argmax(-1).tolist()
        taken = next((i for i, token in enumerate(draft) if token != best[i]), len(draft))
        if takes_one_more:
            taken = min(taken + 1, len(draft))
        if taken < len(draft) and not keeps_rejected:
            cache.crop(taken - len(draft))
        tokens, rows = [*draft[:taken], best[taken]], rows[: taken + 1]


def generate(model, golden, drafts, *, one_step, **faults):
    """With `one_step`, a request that has a draft ends once that is checked."""
    run = golden.blank()
    for request, prompt in golden.prompts.items():
        draft = drafts[request].tokens
        steps = speculate(model, prompt, lambda count, d=draft: d if count == 1 else [], **faults)
        remaining = golden.max_new_tokens
        for step, (tokens, rows) in enumerate(steps):
            run.add(request, tokens[:remaining], logits=rows[:remaining])
            remaining -= len(tokens)
            if remaining <= 0 or (one_step and draft and step == 1):
                break
    return run


def main():
    model = load_decoder(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    golden = tt.record(model, PROMPTS[1:5], max_new_tokens=8, ignore_eos=True, tokenizer=tokenizer)
    drafts, expected = tt.make_drafts(golden, 5)

    def check(against, **options):
        run = generate(model, golden, drafts, one_step=against is expected, **options)
        return tt.verify(against, run, "fp32", tokenizer=tokenizer)

    reports = {
        # The lengths show how many tokens were accepted.
        "one step": check(expected),
        "one step, accepting a wrong token": check(expected, takes_one_more=True),
        # Going on to the end shows what the rejected tokens left behind.
        "to the end": check(golden),
        "to the end, with rejected tokens left in the cache": check(golden, keeps_rejected=True),
    }
    for title, report in reports.items():
        print(f"== {title}\n{report}\n")
    return reports


if __name__ == "__main__":
    main()
