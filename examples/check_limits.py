"""How well diff's limits do on a model: false alarms on correct runs, and planted faults found.

python examples/check_limits.py MODEL

The reference is float32 with fused attention. The port is bfloat16 with eager attention, and its
baseline is bfloat16 with fused attention, so that the two correct runs do differ.
"""

import collections
import random
import sys

import torch
from support import planted_faults as faults
from transformers import AutoModel, AutoTokenizer

from tenspan.testing import diff

PROMPTS = [
    "The port gave the same words as the original, until one morning it did not, and so",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([1, 2, 3]))",
    "In 1969, 3 of the 12 ships left Lisbon with 4,500 tons of salt; the rest stayed in harbour.",
    "Le chat dort sur le tapis pendant que la pluie tombe sur les toits de la ville.",
    "Whisk the eggs with the sugar, fold in the flour, and bake until golden. " * 4,
    "Hello",
]
FAULTS_PER_PROMPT = 2  # of each kind


def main(name):
    def load(dtype, attention):
        return AutoModel.from_pretrained(name, dtype=dtype, attn_implementation=attention)

    reference, sibling = load("float32", "sdpa"), load("bfloat16", "sdpa")
    port, tokenizer = load("bfloat16", "eager"), AutoTokenizer.from_pretrained(name)
    finer_ports = {dtype: load(dtype, "eager") for dtype in ("float16", "float32")}
    outcomes, choose = collections.defaultdict(list), random.Random(0).choice
    for prompt in PROMPTS:
        tokens = tokenizer(prompt).input_ids
        expected, baseline = faults.traced(reference, tokens), faults.traced(sibling, tokens)
        standards = {
            "default": {},
            "baseline": {"baseline": baseline},
            "baseline, slack 2": {"baseline": baseline, "slack": 2},
        }
        correct = _traced_like(expected, port, tokens)
        for standard, options in standards.items():
            outcomes[f"correct bfloat16 passes, {standard}"] += [
                diff(expected, correct, **options).ok
            ]
        for dtype, model in finer_ports.items():
            correct = _traced_like(expected, model, tokens)
            outcomes[f"correct {dtype} passes, default"] += [diff(expected, correct).ok]
        for fault in faults.FAULTS * FAULTS_PER_PROMPT if len(tokens) >= 8 else []:
            if not (sites := _sites(port, expected, fault)):
                continue
            with faults.planted(port, site := choose(sites), fault):
                actual = _traced_like(expected, port, tokens)
            for standard, options in standards.items():
                first_bad = diff(expected, actual, **options).first_bad
                outcomes[f"the fault is the first bad tensor, {standard}"] += [first_bad == site]
    for what, results in outcomes.items():
        print(f"{what:<56} {sum(results):>3} of {len(results)}")


def _traced_like(expected, model, tokens):
    """Without the attention weights, which only eager attention gives."""
    trace = faults.traced(model, tokens)
    return {name: trace[name] for name in expected}


def _sites(model, trace, fault):
    """The linear layers and norms that can have this fault."""
    return [
        name
        for name, module in model.named_modules()
        if name in trace
        and hasattr(module, "weight")
        and not isinstance(module, torch.nn.Embedding)
        and trace[name].ndim == 3
        and (fault is not faults.missing_bias or getattr(module, "bias", None) is not None)
    ]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
