"""Checks llama.cpp, in float16 and in 8 bits, against a golden from transformers.

python examples/verify_llama_cpp.py

Then it plants three faults.
See support/llama_cpp_engine for what it needs.
"""

import tempfile
from pathlib import Path

import numpy as np
from support import PROMPTS
from support.llama_cpp_engine import Engine, write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenspan import testing as tt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(engine, golden, *, repeats_last=False, temperature=1.0):
    run = golden.blank()
    for request, prompt in golden.prompts.items():
        engine.reset()
        logits = engine.decode(prompt)
        run.add(request, [], context_logits=logits)
        if repeats_last:  # the fault: the cache gets the prompt's last token twice
            engine.decode(prompt[-1:])
        for _ in range(golden.max_new_tokens):
            row = logits[-1].to_numpy() / np.float32(temperature)
            token = int(row.argmax())
            run.add(request, token, logits=row)
            if token in golden.end_ids:
                break
            logits = engine.decode([token])
    return run


def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # A wrong rope base shows only between tokens that are far apart.
    prompts = [" ".join(PROMPTS[start : start + 4]) for start in (0, 2, 4)] + PROMPTS[:1]
    golden = tt.record(MODEL, prompts, max_new_tokens=12, precisions=["fp16", "w8a8"])

    def check(engine, policy, **faults):
        return tt.verify(golden, generate(engine, golden, **faults), policy, tokenizer=tokenizer)

    reports = {}
    with tempfile.TemporaryDirectory() as folder:
        with Engine(write_gguf(model, Path(folder, "f16.gguf"), "f16")) as engine:
            reports["float16"] = check(engine, "fp16")
            reports["float16, with a token twice in the cache"] = check(
                engine, "fp16", repeats_last=True
            )
        # llama.cpp rounds the activations to 8 bits too, before it multiplies by such weights.
        with Engine(write_gguf(model, Path(folder, "q8_0.gguf"), "q8_0")) as engine:
            reports["8-bit"] = check(engine, "w8a8")
            reports["8-bit, with a temperature left on"] = check(engine, "w8a8", temperature=0.7)
        model.config.rope_parameters["rope_theta"] /= 10
        with Engine(write_gguf(model, Path(folder, "rope.gguf"), "q8_0")) as engine:
            reports["8-bit, with a wrong rope base"] = check(engine, "w8a8")
    for title, report in reports.items():
        print(f"== {title}\n{report}\n")
    return reports


if __name__ == "__main__":
    main()
