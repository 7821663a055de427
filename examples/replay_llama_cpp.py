"""llama.cpp's graph nodes for SmolLM2: the correct port passes, and two damaged layers are named.

python examples/replay_llama_cpp.py OUTPUT_FOLDER

See support/llama_cpp_engine for what it needs.
"""

import sys
import tempfile
from pathlib import Path

import torch
from support.llama_cpp_engine import Engine, write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenspan.testing import Trace, replay

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The port gave the same words as the original, until one morning it did not, and so"
DAMAGE = {
    # The matrix is square, so nothing else objects to a forgotten transposition.
    "blk.7.attn_output.weight": lambda weight: weight.T.copy(),
    "blk.20.ffn_down.weight": lambda weight: weight * 1.05,
}


def trace_llama_cpp(model, tokens, damage):
    """Every node of the graph, under llama.cpp's own name for it."""
    trace = Trace()
    with tempfile.TemporaryDirectory() as folder:
        weights = write_gguf(model, Path(folder) / "model.gguf", "f32", damage)
        # Views of the KV cache are large, and mostly empty.
        with Engine(weights, on_node=trace.add, wanted=lambda name: "cache" not in name) as engine:
            engine.decode(tokens)
    return trace


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, damage in [("correct", None), ("damaged", DAMAGE)]:
        trace_llama_cpp(model, tokens, damage).save(dump := folder / f"{name}.safetensors")
        # The nodes are float32, but llama.cpp keeps its KV cache in float16.
        found = replay(model, dump, inputs=torch.tensor([tokens]), precision="fp16")
        dump.with_suffix(".html").write_text(found.to_html(), encoding="utf-8")
        print(f"{name}: {found}\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
