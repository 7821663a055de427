"""The models that the serving engine runs: tiny random ones with a tokenizer, and a real one."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.verdicts.models import TINY, tiny_network
from benchmarks.verdicts.serving.engine import Engine
from tenspan.testing.auditing.corpus import PARAGRAPHS

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SPECIAL = ["<pad>", "<s>", "</s>", "<end_of_turn>"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end_of_turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# As in Llama 3, only the slowest rotations are scaled, so short prompts barely change.
_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32768}
TINY_MODELS: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": _ROPE, "max_position_embeddings": 1 << 20},
    "mistral": {"sliding_window": 200},
    "gemma2": {"sliding_window": 200},
    "mixtral": {},
}


@dataclass(frozen=True)
class Model:
    name: str
    reference: Any
    tokenizer: Any

    @functools.cached_property
    def narrow(self) -> Any:
        """As loading it in bfloat16 would give it, which keeps the rotary frequencies wide."""
        network = copy.deepcopy(self.reference)
        for weight in network.parameters():
            weight.data = weight.data.bfloat16()
        return network

    def engine(self, kind: type[Engine] = Engine) -> Engine:
        return kind(self.narrow, self.tokenizer)


@functools.cache
def model(name: str) -> Model:
    if name not in TINY_MODELS:
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return Model(name, copy.deepcopy(network), transformers.AutoTokenizer.from_pretrained(name))
    words = tokenizer()
    sizes = {"vocab_size": len(words), "max_position_embeddings": 2048, "eos_token_id": [2, 3]}
    network = tiny_network(name, **sizes | TINY_MODELS[name]).eval()
    if name == "gemma2":
        network.set_attn_implementation("eager")  # Fused attention leaves the soft cap out.
    return Model(f"tiny-{name}", network, words)


@functools.cache
def tokenizer() -> Any:
    """It has only the characters of the probes' prose, so every token is a whole text."""
    words = tokenizers.Tokenizer(tokenizers.models.BPE())
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"], special_tokens=_SPECIAL, show_progress=False
    )
    words.train_from_iterator([*PARAGRAPHS, "system: user? assistant"], trainer)
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )
