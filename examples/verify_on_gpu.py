"""The noise ratios of correct runs on a GPU, with their logits left on the GPU.

python examples/verify_on_gpu.py MODEL [--device cuda]
python examples/verify_on_gpu.py --cut-down FOLDER

MODEL is a Hugging Face decoder's name or folder. For a machine with no network, `--cut-down`
writes distilgpt2 in about 30 MB, to be passed as MODEL. The goldens are float32: one is recorded
on the CPU, and the others are scored on the engine's device.
"""

import argparse
import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
from support import PROMPTS
from support.batched_engine import generate, load_decoder
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tenspan import testing as tt

PRESETS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
COMMON_TOKENS, POSITIONS, LEVELS = 2000, 128, 31


def cut_down(folder, name="distilbert/distilgpt2"):
    """Keeps every layer, with 6-bit matrices, but only the commonest tokens and the prompts'."""
    model = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    kept = sorted({*range(COMMON_TOKENS), tokenizer.eos_token_id}.union(*prompts))
    arrays = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    arrays["transformer.wte.weight"] = arrays["transformer.wte.weight"][kept].astype(np.float16)
    arrays["transformer.wpe.weight"] = arrays["transformer.wpe.weight"][:POSITIONS]
    for key in [key for key in arrays if ".h." in key and arrays[key].ndim == 2]:
        arrays[f"{key}:step"] = step = np.abs(arrays[key]).max(axis=0) / LEVELS
        arrays[key] = np.round(arrays[key] / step).astype(np.int8)
    end_id = kept.index(tokenizer.eos_token_id)
    sizes = {"vocab_size": len(kept), "n_positions": POSITIONS}
    model.config.update(sizes | {"bos_token_id": end_id, "eos_token_id": end_id})
    model.config.save_pretrained(folder)
    np.savez_compressed(folder / "cut_down.npz", **arrays)
    (folder / "prompts.json").write_text(json.dumps([list(map(kept.index, p)) for p in prompts]))


def load(name):
    """A float32 model, and prompts for it."""
    if not Path(name, "cut_down.npz").exists():
        return load_decoder(name), PROMPTS
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).eval()
    with np.load(Path(name, "cut_down.npz")) as arrays:
        for key, weight in model.named_parameters():
            values = arrays[key].astype(np.float32) * arrays.get(f"{key}:step", 1)
            weight.data.copy_(torch.from_numpy(values))
    return model, json.loads(Path(name, "prompts.json").read_text())


def measure(reference, prompts, device, max_new_tokens=48):
    """The reports of a correct run in each precision, and of a faulty one."""
    options = {"max_new_tokens": max_new_tokens, "ignore_eos": True}
    golden = tt.record(reference, prompts, precisions=PRESETS, **options)
    correct = {}
    for preset, dtype in PRESETS.items():
        model = copy.deepcopy(reference).to(device, dtype)
        run = generate(model, golden)
        assert run[0].logits.device.kind == torch.device(device).type
        correct[preset, "recorded"] = tt.verify(golden, run, preset)
        scored = tt.score(reference, run, precisions=[preset], device=device)
        correct[preset, "scored"] = tt.verify(scored, run, preset)
    return correct, tt.verify(golden, generate(model, golden, masks_padding=False), "bf16")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--cut-down", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    options = parser.parse_args()
    if options.cut_down:
        return cut_down(Path(options.model))

    correct, faulty = measure(*load(options.model), options.device, options.max_new_tokens)
    print(f"{'run':<5}{'golden':<9}{'noise ratio':>12}{'coverage':>10}  verdict")
    for (preset, kind), report in correct.items():
        metrics = f"{report.noise_ratio:>12.2f}{report.coverage:>10.0%}"
        print(f"{preset:<5}{kind:<9}{metrics}  {report.verdict}")
    for report in correct.values():
        if not report:
            print(f"\n{report}")
    print(f"\nbfloat16, attending to padding:\n{faulty}")
    return 0 if all(correct.values()) and not faulty else 1


if __name__ == "__main__":
    sys.exit(main())
