"""The names and places of the engines and goldens of TensorRT-LLM's C++ tests."""

import os
from dataclasses import dataclass
from pathlib import Path

from tenspan.testing.arguments import as_integer
from tenspan.testing.runs.format1 import VALUE_KINDS

__all__ = ["Resources", "Spec"]

_DTYPES = ("fp32", "fp16", "bf16", "fp8", "int8")
_KV_CACHES = ("paged", "continuous", "no-cache")
_DECODERS = (
    "gpt2",
    "Llama-3.2-1B",
    "vicuna-7b-medusa",
    "chatglm-6b",
    "chatglm2-6b",
    "chatglm3-6b",
    "glm-10b",
)
_ENCODER_DECODERS = ("t5-small", "bart-large-cnn", "language_adapter-enc_dec_language_adapter")


def __dir__() -> list[str]:
    return __all__


def _require_one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")


def _joined(*parts: str | bool | None) -> str:
    return "_".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True)
class Spec:
    """How an engine was built and run, which decides its name and those of its goldens.

    `dtype` is fp32, fp16, bf16, fp8 or int8, and `kv_cache` is paged, continuous or no-cache. `tp`,
    `pp` and `cp` count the tensor-, pipeline- and context-parallel ranks. `draft_tokens` and `lora`
    each add a part to the engine's name, `long` and `fp32_acc` to the files', and `gather` to both.
    """

    dtype: str = "fp16"
    kv_cache: str = "paged"
    tp: int = 1
    pp: int = 1
    cp: int = 1
    draft_tokens: bool = False
    lora: bool = False
    gather: bool = False
    long: bool = False
    fp32_acc: bool = False

    def __post_init__(self) -> None:
        _require_one_of("dtype", self.dtype, _DTYPES)
        _require_one_of("kv_cache", self.kv_cache, _KV_CACHES)
        for name in ("tp", "pp", "cp"):
            as_integer(name, getattr(self, name), 1)

    @property
    def engine_name(self) -> str:
        """The engine's folder, under `Resources.engine_dir`."""
        return _joined(
            self._build,
            self.draft_tokens and "draft-tokens",
            self.lora and "lora",
            self.gather and "gather",
        )

    def file(self, kind: str | None = None) -> str:
        """The name of the tokens file, or of the file of that `kind` beside it.

        The kinds are `log_probs`, `cum_log_probs`, `logits_context` and `logits_generation`.
        """
        if kind is not None:
            _require_one_of("kind", kind, VALUE_KINDS)
        stem = _joined(
            "output_tokens",
            self.long and "long",
            self._build,
            self.gather and "gather",
            f"tp{self.tp}_pp{self.pp}_cp{self.cp}",
            self.fp32_acc and "fmhafp32acc",
            kind,
        )
        return f"{stem}.npy"

    @property
    def _build(self) -> str:
        return f"{self.dtype}_plugin_packed_{self.kv_cache}"


class Resources:
    """The paths in a TensorRT-LLM checkout at `root`. They need not exist.

    A `model` is one of the names in `models`.
    """

    models = _DECODERS + _ENCODER_DECODERS

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root)

    @property
    def executor_worker(self) -> Path:
        """The `executorWorker` program."""
        return self._root / "cpp/build/tensorrt_llm/executor_worker/executorWorker"

    def engine_dir(self, model: str) -> Path:
        """The folder of a model's engines, each of which is named by `Spec.engine_name`."""
        family = "rt_engine" if self._is_decoder(model) else "enc_dec/trt_engines"
        return self._resources / "models" / family / model

    def data_dir(self, model: str, beam_width: int | None = None) -> Path:
        """A model's data. With `beam_width`, the folder there that holds a decoder's goldens."""
        if beam_width is None:
            return self._resources / "data" / (model if self._is_decoder(model) else "enc_dec")
        is_search = as_integer("beam_width", beam_width, 1) > 1
        return self._decoder_data(model) / (
            f"beam_search_{beam_width}" if is_search else "sampling"
        )

    def tokenizer_info(self, model: str) -> Path:
        """A decoder's `xgrammar_tokenizer_info.json`."""
        return self._decoder_data(model) / "xgrammar_tokenizer_info.json"

    @property
    def _resources(self) -> Path:
        return self._root / "cpp/tests/resources"

    def _is_decoder(self, model: str) -> bool:
        _require_one_of("model", model, self.models)
        return model in _DECODERS

    def _decoder_data(self, model: str) -> Path:
        _require_one_of("model", model, _DECODERS)
        return self.data_dir(model)
