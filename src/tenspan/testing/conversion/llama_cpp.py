"""How llama.cpp's converter renames and rearranges a Hugging Face checkpoint's weights."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tenspan.testing.conversion.ggufs import Gguf

Arrangement = Callable[[np.ndarray], np.ndarray]

# transformers rotates a head's first half with its second, and these rotate neighbours.
_PERMUTED = {
    "llama",
    "granite",
    "granitemoe",
    "olmo",
    "minicpm",
    "deci",
    "deepseek",
    "smollm3",
    "arcee",
}
# These keep each head's Q, K and V together, where llama.cpp wants all of Q first.
_REGROUPED = {"gptneox", "bloom"}
# These multiply by one plus a norm's weight, and llama.cpp adds the one beforehand.
_OFFSET_NORMS = {"gemma", "gemma2", "gemma3"}
_AS_THEY_ARE = {
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi2", "phi3", "olmo2", "olmoe", "starcoder2"),
    *("stablelm", "command-r", "cohere2", "t5"),
}
KNOWN = _PERMUTED | _REGROUPED | _OFFSET_NORMS | _AS_THEY_ARE | {"gpt2"}

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# The converter computes these from the config.
DERIVED = re.compile(r"rope_(freqs|factors_(long|short))\.weight")
# These go into a file of their own, or are not used.
LEFT_OUT = re.compile(r"(\A|\.)(vision\w*|visual|audio\w*|multi_modal\w*|mm_\w+|mtp|pooler|cls)\.")

_EXPERT = re.compile(r"(?<=experts)\.([0-9]+)(?=\.)")
_CONV1D = re.compile(r"\.(c_attn|c_proj|c_fc)\.weight\Z")
_SUFFIXES = (".weight", ".bias")


class Target(NamedTuple):
    """Where a weight went, and how. `mistakes` are wrong arrangements, by their hints."""

    name: str
    expert: int | None
    arranged: Arrangement
    mistakes: dict[str, Arrangement]


class Converter:
    def __init__(self, file: Gguf, config: dict[str, Any], layers: int) -> None:
        import gguf

        self._file, self._config = file, config.get("text_config", config)
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        if file.architecture not in kinds:
            raise ValueError(
                f"{file.label} has the architecture {file.architecture!r}, whose names the gguf "
                "package does not know: pip install --upgrade gguf"
            )
        self._names = gguf.get_tensor_name_map(kinds[file.architecture], layers)

    def target(self, name: str) -> Target | None:
        expert = _EXPERT.search(name)
        plain = _EXPERT.sub("", name).replace("language_model.", "")
        forms = plain, plain.partition(".")[2], f"model.{plain}", f"transformer.{plain}"
        renamed = next(filter(None, (self._names.get_name(f, _SUFFIXES) for f in forms)), None)
        if renamed is None:
            return None
        arranged, mistakes = self._arrangements(name, renamed)
        return Target(renamed, expert and int(expert[1]), arranged, mistakes)

    def _heads(self, is_key: bool) -> int:
        """The original's config knows best, since the file's metadata may be at fault too."""
        stated = self._config.get("num_key_value_heads") if is_key else None
        stated = stated or self._config.get("num_attention_heads")
        own = self._file.setting("attention.head_count_kv") if is_key else None
        return stated or own or self._file.setting("attention.head_count") or 1

    def _arrangements(self, name: str, renamed: str) -> tuple[Arrangement, dict[str, Arrangement]]:
        architecture, part = self._file.architecture, renamed.split(".")[-2:][0]
        if part in ("attn_q", "attn_k"):
            permuted = _regrouping(self._heads(part == "attn_k"), 2, -1, axes=(0, 2, 1))
            if architecture in _PERMUTED:
                by_queries = _regrouping(self._heads(False), 2, -1, axes=(0, 2, 1))
                return permuted, {
                    "its rows were not permuted for llama.cpp's rotary embedding": _same,
                    "its rows were permuted with the number of query heads": by_queries,
                    "its rows were permuted twice": lambda t: permuted(permuted(t)),
                }
            return _same, {"its rows were permuted as Llama's are": permuted}
        if part == "attn_qkv" and architecture in _REGROUPED:
            regrouped = _regrouping(self._heads(False), 3, -1, axes=(1, 0, 2))
            return regrouped, {"each head's Q, K and V are still together": _same}
        if architecture == "gpt2" and _CONV1D.search(name):
            return np.transpose, {}
        if architecture in _OFFSET_NORMS and name.endswith("norm.weight"):
            return (lambda t: t + 1), {"the 1 that Gemma adds to a norm's weight is missing": _same}
        return _same, {}


def _same(t: np.ndarray) -> np.ndarray:
    return t


def _regrouping(*lengths: int, axes: tuple[int, int, int]) -> Arrangement:
    """Splits the rows into three axes, and joins those again in another order."""

    def arranged(t: np.ndarray) -> np.ndarray:
        if len(t) % (lengths[0] * lengths[1]):
            return t
        return np.asarray(t[np.arange(len(t)).reshape(lengths).transpose(axes).ravel()])

    return arranged
