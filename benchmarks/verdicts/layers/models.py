"""The models, in a tuning set and a blind set. `replay`'s factors may be fitted to the first."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks.verdicts.models import tiny_network

TEXTS = [
    "The ferry left the harbour at dawn, and by noon the passengers could see the northern islands "
    "rising grey and low out of the water.",
    "def mean(values):\n    total = sum(values)\n    return total / len(values)  # 0 items raise",
    "In 1854 the council voted 31 to 12 for a new bridge, which cost twice what had been planned.",
]
TINY_TOKENS, IMAGE_SIDE = 40, 224


@dataclass(frozen=True)
class Model:
    """`layers` is the name of the list of its layers. A tiny one has seeded random weights."""

    name: str
    kind: str
    layers: str
    repository: str | None = None

    def load(self, dtype: torch.dtype = torch.float32, attention: str | None = None) -> Any:
        """A model of the caller's own, as `from_pretrained` gives it in `dtype`."""
        if self.repository is None:
            network = copy.deepcopy(_tiny(self.name.removeprefix("tiny-")))
            for weight in network.parameters():
                weight.data = weight.data.to(dtype)
        else:
            config = transformers.AutoConfig.from_pretrained(self.repository)
            kind = getattr(transformers, config.architectures[0])
            network = kind.from_pretrained(self.repository, dtype=dtype)
            for weight in network.parameters():
                weight.data = weight.data.clone()  # Mapped from the file, it may be misaligned.
        # Fused attention would leave out a soft cap.
        if attention or getattr(network.config, "attn_logit_softcapping", None):
            network.set_attn_implementation("eager")
        return network.eval()

    def inputs(self, seed: int) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)
        if self.kind == "vision":
            # Coarse noise has edges and flat areas, as a photograph does.
            patches = torch.randn(1, 3, 9, 9, generator=generator)
            return {
                "pixel_values": torch.nn.functional.interpolate(patches, IMAGE_SIDE, mode="bicubic")
            }
        if self.repository is None:
            return {"input_ids": torch.randint(3, 1024, (1, TINY_TOKENS), generator=generator)}
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.repository)
        ids = tokenizer(TEXTS[seed % len(TEXTS)], return_tensors="pt").input_ids
        if self.kind == "encoder-decoder":
            return {"input_ids": ids, "decoder_input_ids": ids.roll(1)[:, :16]}
        return {"input_ids": ids}


@functools.cache
def _tiny(family: str) -> Any:
    network = tiny_network(family)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        for name, weight in network.named_parameters():
            if "norm" in name:  # They start as ones, which no port could lose.
                weight += torch.randn_like(weight) / 4
    return network


SETS = {
    "tuning": [
        Model("tiny-llama", "decoder", "model.layers"),
        Model("tiny-mixtral", "mixture of experts", "model.layers"),
        Model("tiny-olmoe", "mixture of experts", "model.layers"),
        Model("distilgpt2", "decoder", "transformer.h", "distilbert/distilgpt2"),
        Model("smollm2-135m", "decoder", "model.layers", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        Model("minilm", "encoder", "encoder.layer", "sentence-transformers/all-MiniLM-L6-v2"),
        Model("dinov2-small", "vision", "encoder.layer", "facebook/dinov2-small"),
    ],
    "blind": [
        Model("tiny-gemma2", "decoder", "model.layers"),
        Model("tiny-qwen3_moe", "mixture of experts", "model.layers"),
        Model("pythia-70m", "decoder", "gpt_neox.layers", "EleutherAI/pythia-70m"),
        Model("t5-small", "encoder-decoder", "decoder.block", "google-t5/t5-small"),
        Model("distilbert", "encoder", "transformer.layer", "distilbert/distilbert-base-uncased"),
        Model("vit-base", "vision", "vit.layers", "google/vit-base-patch16-224"),
    ],
}
MODELS = {model.name: model for models in SETS.values() for model in models}
