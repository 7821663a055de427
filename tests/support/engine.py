"""Cached decoding of a tiny model in torch's real dtypes, which shares no code with the twins."""

import copy
import functools

import numpy as np

from examples.support.caches import with_cache
from tenspan import testing as tt
from tests.support import models
from tests.support.common import needs
from tests.support.runs import kinds

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
VOCABULARY, STEPS = 300, 16
PROMPTS = [
    np.random.default_rng(n).integers(3, VOCABULARY, n).tolist() for n in (6, 11, 19, 24, 27, 30)
]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "initializer_range": 0.15,
}


@functools.cache
def reference(family="Llama", **changes):
    model = models.decoder(family, **_SIZES | changes)
    model.get_output_embeddings().weight.data *= 2
    return model


def in_dtype(model, dtype, device="cpu"):
    """As loading would give it, which keeps the rotary frequencies in float32."""
    model = copy.deepcopy(model).to(device)
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(needs("torch"), dtype))
    return model


def with_zero_points(model, bits):
    """With 4 bits, its errors are smaller than the twin's, and other ones."""
    model = copy.deepcopy(model)
    for weight in (w.data.view(-1, 32) for w in model.model.layers.parameters() if w.ndim == 2):
        least, most = weight.aminmax(dim=1, keepdim=True)
        step = (most - least) / (2**bits - 1)
        weight.copy_(((weight - least) / step).round() * step + least)
    return in_dtype(model, "bfloat16")


def generate(model, fields=("top_log_probs",), *, prompts=PROMPTS, steps=STEPS, **options):
    """`inputs(prompt, position)` changes a decode step's call, and `process` each row."""
    inputs = options.pop("inputs", lambda prompt, position: {})
    process = options.pop("process", lambda row, seen: row)
    choose = options.pop("choose", np.argmax)
    torch, run = needs("torch"), tt.Run(prompts, max_new_tokens=steps, ignore_eos=True, **options)
    tensor = functools.partial(torch.tensor, device=model.device)
    for request, prompt in run.prompts.items():
        seen, cache = list(prompt), with_cache(model, needs("transformers").DynamicCache())
        for step in range(steps):
            changes = inputs(prompt, len(seen) - 1) if step else {}
            with torch.no_grad():
                given = {name: tensor([value]) for name, value in changes.items()}
                rows = model(tensor([seen[-1:] if step else seen]), **given, **cache).logits[0]
            row = process(rows[-1].float(), seen)
            log_probs = row.log_softmax(-1)
            seen.append(token := int(choose(row.cpu().numpy())))
            best = log_probs.topk(10)
            values = {
                "top_log_probs": [
                    dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
                ],
                "log_probs": [log_probs[token].item()],
                "logits": row,
                "context_logits": None if step else rows,
            }
            run.add(request, token, **{name: values[name] for name in fields})
    return run


def verdicts(run, policy="bf16", model=None, **options):
    """The report against a scored golden, which its compact form must agree with."""
    name = getattr(policy, "name", policy)
    golden = tt.score(model or reference(), run, precisions=[name])
    full, compact = (tt.verify(each, run, policy, **options) for each in (golden, golden.compact()))
    assert full.calibrated
    assert (full.verdict, kinds(full), full.blind_to) == (
        compact.verdict,
        kinds(compact),
        compact.blind_to,
    )
    assert full.noise_ratio == compact.noise_ratio
    return compact


def next_position(prompt, position):
    return {"position_ids": [position + 1]}


def lost_slot(prompt, position):
    return {"attention_mask": [int(n != 3) for n in range(position + 1)]}


def window_of(size):
    return lambda _, position: {
        "attention_mask": [int(n > position - size) for n in range(position + 1)]
    }


def wrong_at_block_starts(prompt, position):
    return {"position_ids": [position - 7 * (position % 16 == 0)]}


def penalised(row, seen, penalty=1.2):
    row = row.clone()
    row[seen] = (row[seen] / penalty).where(row[seen] > 0, row[seen] * penalty)
    return row


@functools.cache
def narrow(dtype="bfloat16"):
    return in_dtype(reference(), dtype)


def cause(report):
    assert report.verdict == "fail", report
    return str(report).split("likely cause: ")[1].splitlines()[0]
