"""llama.cpp against transformers on distilgpt2: the correct port passes, a damaged one is caught.

python examples/diff_llama_cpp.py OUTPUT_FOLDER

See support/llama_cpp_engine for what it needs.
"""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from support.llama_cpp_engine import Engine, write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenspan.testing import Trace

MODEL = "distilbert/distilgpt2"
PROMPT = "The port gave the same words as the original, until one morning it did not, and so"
# ggml's graph nodes, and the torch modules that compute the same.
NAMES = {
    "attn_norm-{n}": "h.{n}.ln_1",
    "wqkv_b-{n}": "h.{n}.attn.c_attn",
    "ffn_norm-{n}": "h.{n}.ln_2",
    "ffn_up_b-{n}": "h.{n}.mlp.c_fc",
    "ffn_out-{n}": "h.{n}.mlp",
    "l_out-{n}": "h.{n}",
    "result_norm": "ln_f",
    "result_output": "logits",
}


def trace_transformers(model, tokens):
    modules = [name.format(n=n) for name in NAMES.values() for n in range(model.config.n_layer)]
    with torch.no_grad(), Trace().watch(model.transformer, only=modules) as trace:
        trace.add("logits", model(torch.tensor([tokens])).logits)
    return trace


def trace_llama_cpp(model, tokens, damage=None):
    nodes = re.compile("|".join(name.format(n=r"\d+") for name in NAMES))
    trace = Trace()
    with tempfile.TemporaryDirectory() as folder:
        weights = write_gguf(model, Path(folder) / "model.gguf", "f32", damage)
        with Engine(weights, on_node=trace.add, wanted=nodes.fullmatch) as engine:
            engine.decode(tokens)
    return trace


def tenspan_diff(expected, actual):
    # The dump is float32, but ggml keeps its attention cache and its GELU table in float16.
    arguments = ["diff", str(expected), str(actual), "--precision", "float16"]
    for node, module in NAMES.items():
        arguments += ["--map", f"{node}={module}"]
    print(f"\n$ tenspan {shlex.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tenspan", *arguments])


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = folder / "transformers.safetensors"
    trace_transformers(model, tokens).save(expected)

    # A converter that forgot one transposition. The matrix is square, so nothing else objects.
    forgetful = {"blk.3.attn_output.weight": lambda weight: weight.T.copy()}
    for name, damage in [("correct", None), ("damaged", forgetful)]:
        actual = folder / f"{name}.safetensors"
        trace_llama_cpp(model, tokens, damage).save(actual)
        tenspan_diff(expected, actual)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
