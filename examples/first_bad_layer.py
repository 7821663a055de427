"""distilgpt2 in bfloat16: a correct run passes, and five faults in one run are all named.

python examples/first_bad_layer.py OUTPUT_FOLDER
"""

import contextlib
import sys
from pathlib import Path

import torch
from support import planted_faults as faults
from transformers import AutoModel, AutoTokenizer

from tenspan.testing import replay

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
    port = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    print(f"correct: {str(replay(reference, faults.traced(port, tokens))).splitlines()[0]}")

    with contextlib.ExitStack() as stack:
        for name, fault in PLANTED:
            stack.enter_context(faults.planted(port, name, fault))
            print(f"planted {fault.__name__} in {name}")
        faults.traced(port, tokens).save(dump := folder / "faulty.safetensors")
    found = replay(reference, dump)
    dump.with_suffix(".html").write_text(found.to_html(), encoding="utf-8")
    for name in found.bad:
        print(f"found {name}, which looks like: {found.tensor(name).hint}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
