"""SmolLM2 in five formats: each correct conversion passes, and planted faults fail by name.

python examples/check_weights.py [LAYERS]

It needs llama-quantize, gguf, compressed-tensors and transformers. LAYERS keeps only so many.
"""

import sys
import tempfile
from pathlib import Path

import torch
from support import quantisers
from support.llama_cpp_engine import write_gguf
from transformers import AutoModelForCausalLM

from tenspan.testing import weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF_DAMAGE = {
    "blk.0.attn_output.weight": lambda weight: weight.T.copy(),
    # This undoes the permutation that llama.cpp's rotary embedding needs.
    "blk.1.attn_k.weight": lambda w: w.reshape(3, -1, 2, 576).swapaxes(1, 2).reshape(w.shape),
}


def damage(tensors):
    """An inverted scale, a lost one, two weights that change places, and one that is left out."""
    layer = "model.layers.1."
    scale = next(name for name in tensors if name.startswith(f"{layer}mlp.down_proj.weight_scale"))
    tensors[scale] = 1 / tensors[scale]
    del tensors[scale.replace("mlp.down_proj", "self_attn.o_proj")]
    for gate in [name for name in tensors if name.startswith(f"{layer}mlp.gate_proj")]:
        up = gate.replace("gate", "up")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    del tensors[f"{layer}input_layernorm.weight"]


def show(title, found):
    worst = found.tensors[0]
    if found.ok:
        print(
            f"{title}: pass; the worst is {worst.name}, at {worst.noise_ratio:.2f} of its rounding"
        )
    for tensor in map(found.tensor, found.bad):
        print(f"{title}: FAIL {tensor.name}: {tensor.hint or tensor.problem}")


def main(folder, **changes):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **changes)
    model.save_pretrained(original := folder / "original")

    correct = write_gguf(model, folder / "correct.gguf", "f16")
    for kind in ("q8_0", "q4_0", "q4_k_m"):
        show(kind, weights(original, quantisers.llama_quantize(correct, folder / "q.gguf", kind)))
    damaged = write_gguf(model, folder / "damaged.gguf", "f16", GGUF_DAMAGE)
    quantisers.llama_quantize(damaged, folder / "q.gguf", "q4_k_m")
    show("damaged q4_k_m", weights(original, folder / "q.gguf"))

    for title, converted in {
        "block FP8": quantisers.save_block_fp8(model, folder / "fp8"),
        "int4": quantisers.save_compressed(model, folder / "int4", num_bits=4, group_size=64),
    }.items():
        show(title, weights(original, converted))
        quantisers.edit_checkpoint(converted, damage)
        show(f"damaged {title}", weights(original, converted))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **({"num_hidden_layers": int(sys.argv[1])} if sys.argv[1:] else {}))
