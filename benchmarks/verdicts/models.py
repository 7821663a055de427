"""The models, in a tuning set and a blind set. The rule's factors may be fitted to the first."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class Model:
    """A Hugging Face model, or without a `repository`, a tiny one with seeded random weights.

    `family` is transformers' `model_type`. Most correct bfloat16 engines make `repeats` runs.
    """

    name: str
    family: str
    repository: str | None = None
    repeats: int = 3

    @property
    def has_encoder(self) -> bool:
        return self.family == "t5"

    @property
    def has_rope(self) -> bool:
        return self.family not in ("gpt2", "gpt_neo", "t5")

    @property
    def has_biases(self) -> bool:
        return self.family in ("gpt2", "gpt_neo", "gpt_neox", "starcoder2")

    @property
    def has_attention_scale(self) -> bool:
        return self.family != "gpt_neo"

    @property
    def has_start_token(self) -> bool:
        """Whether its prompts open with one."""
        return self.family not in ("gpt2", "gpt_neo", "gpt_neox", "t5")

    @property
    def has_soft_cap(self) -> bool:
        return self.family in ("gemma2", "vaultgemma")

    @property
    def has_window(self) -> bool:
        """Whether it has one that the prompts outgrow."""
        return self.family in ("gemma2", "qwen2", "vaultgemma")

    @property
    def has_fused_attention(self) -> bool:
        """transformers' fused attention has no soft cap."""
        return not self.has_soft_cap and self.family != "gpt_neo"


SETS = {
    "tuning": [
        Model("tiny-llama", "llama"),
        Model("tiny-mixtral", "mixtral"),
        Model("tiny-qwen3", "qwen3"),
        Model("tiny-gemma2", "gemma2"),
        Model("tiny-phi3", "phi3"),
        Model("tiny-qwen3-moe", "qwen3_moe"),
        Model("pythia-31m", "gpt_neox", "EleutherAI/pythia-31m", repeats=5),
        Model("pythia-70m", "gpt_neox", "EleutherAI/pythia-70m", repeats=2),
        Model("t5-small", "t5", "google-t5/t5-small", repeats=2),
        Model("distilgpt2", "gpt2", "distilbert/distilgpt2", repeats=2),
    ],
    "blind": [
        Model("tiny-qwen2", "qwen2"),
        Model("tiny-olmo2", "olmo2"),
        Model("tiny-starcoder2", "starcoder2"),
        Model("tiny-olmoe", "olmoe"),
        Model("tiny-vaultgemma", "vaultgemma"),
        Model("pythia-14m", "gpt_neox", "EleutherAI/pythia-14m", repeats=5),
        Model("gpt-neo-125m", "gpt_neo", "EleutherAI/gpt-neo-125m", repeats=2),
        Model("smollm2-135m-base", "llama", "HuggingFaceTB/SmolLM2-135M", repeats=1),
        Model("flan-t5-base", "t5", "google/flan-t5-base", repeats=1),
    ],
}
MODELS = {model.name: model for models in SETS.values() for model in models}

TINY = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    # With the usual 0.02, attention is nearly uniform and the output ignores the context.
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TINY_BY_FAMILY: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"sliding_window": 32, "query_pre_attn_scalar": 32},
    "vaultgemma": {"sliding_window": 32, "query_pre_attn_scalar": 32},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "qwen2": {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 2},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
}
# This spreads the logits about as far as a trained model's.
_TINY_HEAD_GAIN = 3


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. `folder` holds a tiny model's weights, and any model's conversions."""

    model: Model
    folder: Path

    @functools.cached_property
    def source(self) -> str:
        """What `from_pretrained` and `score` take."""
        if self.model.repository:
            return self.model.repository
        return str(self.converted("weights", lambda path: _save_tiny(self.model.family, path)))

    @functools.cached_property
    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.source)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.source)

    def load(self, dtype: torch.dtype) -> Any:
        """The torch model. Callers share it, so one that changes it must copy it."""
        return _load(self.source, self.model, dtype)

    def converted(self, name: str, write: Callable[[Path], None]) -> Path:
        """The path of `name` in `folder`. If it is missing, `write` makes it first."""
        path = self.folder.resolve() / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                write(Path(scratch, name))
                Path(scratch, name).rename(path)
        return path


@functools.lru_cache(maxsize=2)
def _load(source: str, model: Model, dtype: torch.dtype) -> Any:
    kind = transformers.AutoModelForCausalLM
    if model.has_encoder:
        kind = transformers.AutoModelForSeq2SeqLM
    # Some releases of transformers default to fused attention, which leaves the soft cap out.
    attention = "eager" if model.has_soft_cap else None
    network = kind.from_pretrained(source, dtype=dtype, attn_implementation=attention)
    for weight in network.parameters():
        weight.data = weight.data.clone()  # Mapped from the file, it may be misaligned and slow.
    return network


def _save_tiny(family: str, weights: Path) -> None:
    tiny_network(family).to(torch.bfloat16).save_pretrained(weights)


def tiny_network(family: str, **changes: Any) -> Any:
    settings = TINY | TINY_BY_FAMILY.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(config)
        network.lm_head.weight *= _TINY_HEAD_GAIN
        for name, weight in network.named_parameters():
            if name.endswith(".bias"):  # They start as zeros, which no engine could lose.
                weight.normal_(std=config.initializer_range)
    return network
