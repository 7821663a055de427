"""distilgpt2 in bfloat16 against float32: a correct run passes, and each planted fault is found.

python examples/first_bad_layer.py OUTPUT_FOLDER
"""

import copy
import sys
from pathlib import Path

import torch
from support import planted_faults as faults
from transformers import AutoModel, AutoTokenizer

from tenspan.testing import diff

MODEL = "distilbert/distilgpt2"
PROMPT = "The port gave the same words as the original, until one morning it did not, and so"
PLANTED = [
    ("h.0.mlp.c_fc", faults.missing_bias),
    ("h.1.attn.c_proj", faults.shifted),
    ("h.2.ln_2", faults.scaled),
    ("h.4.mlp.c_proj", faults.one_bad_token),
    ("h.5.attn.c_attn", faults.one_bad_channel),
]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
    reference = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    port = copy.deepcopy(reference).to(torch.bfloat16)

    expected = folder / "float32.safetensors"
    faults.traced(reference, tokens).save(expected)
    correct = folder / "bfloat16.safetensors"
    faults.traced(port, tokens).save(correct)
    print(f"correct: {str(diff(expected, correct)).splitlines()[0]}")

    for name, fault in PLANTED:
        actual = folder / f"{fault.__name__}.safetensors"
        with faults.planted(port, name, fault):
            faults.traced(port, tokens).save(actual)
        found = diff(expected, actual)
        actual.with_suffix(".html").write_text(found.to_html(), encoding="utf-8")
        hint = found.first_bad and found.tensor(found.first_bad).hint
        print(f"{fault.__name__} in {name}: first bad is {found.first_bad}; looks like: {hint}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
