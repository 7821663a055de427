"""Loading a Hugging Face model or tokenizer, and refusing one that did not load whole."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from tenspan.io.sharded import has_two_saves
from tenspan.testing.reference.libraries import import_hub, import_transformers

_ALIGNMENT = 64
_SCALE_NAME = re.compile("scale|SCB")  # SCB is bitsandbytes' name for the scales of int8 weights


def load_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Any:
    transformers = import_transformers()
    with _loading("tokenizer", os.fspath(name)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            os.fspath(name), trust_remote_code=trust_remote_code
        )
    # For a folder without its files, transformers makes a tokenizer that knows at most a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no tokenizer: pass token ids, or another tokenizer")
    return tokenizer


def load_model(
    name: str, dtype: Any, device: Any, trust_remote_code: bool, *, as_saved: bool = False
) -> Any:
    """With the device "auto", transformers spreads it over the GPUs and then the host.

    It is a language model, or with `as_saved`, whatever its config says, such as an encoder.
    """
    transformers = import_transformers()
    with _loading("model", name), _no_bars_in_logs():
        _require_one_model(name)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        if config._attn_implementation != "eager":
            config._attn_implementation = None  # Flash attention runs only in 16 bits on a GPU.
        quantization = getattr(config, "quantization_config", None)
        if isinstance(quantization, dict) and quantization.get("quant_method") in ("fp8", "mxfp4"):
            quantization["dequantize"] = True  # a GPU would otherwise multiply in that format
        saved = (config.architectures or [""])[0] if as_saved else ""
        model, report = (getattr(transformers, saved, None) or _auto_class(config)).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            device_map="auto" if device == "auto" else None,
        )
        folder = Path(transformers.utils.cached_file(name, "config.json")).parent
        if (folder / "generation_config.json").exists():
            # The model ignores this file if it is broken, and then lacks some of its end tokens.
            transformers.GenerationConfig.from_pretrained(folder)
        _require_whole(model, report, folder)
        # Weights are mapped from their file, at any address. Misaligned, they round differently
        # and can be four times slower.
        for weight in model.parameters():
            if weight.data_ptr() % _ALIGNMENT:
                weight.data = weight.data.clone()
        return model if device == "auto" else model.to(device)


def checkpoint_folder(name: str) -> Path:
    """The weights of a model on the Hugging Face hub, which are downloaded if need be."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".gguf", ".safetensors")):
        raise FileNotFoundError(f"there is no file or folder {name}")
    hub = import_hub()
    with _loading("checkpoint", name):
        patterns = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
        return Path(hub.snapshot_download(name, allow_patterns=patterns))


def _auto_class(config: Any) -> Any:
    transformers = import_transformers()
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _require_one_model(name: str) -> None:
    """Saving into a used folder leaves older files there, and transformers would load them."""
    if import_transformers().utils.find_adapter_config_file(name):
        raise ValueError(
            "it holds an adapter, which any weights beside it may already include: load it with "
            "peft and pass that model, or merge it and save the result in a folder of its own"
        )
    if os.path.isdir(name) and has_two_saves(os.listdir(name)):
        raise ValueError("it holds both model.safetensors and shards: remove the older save")


def _require_whole(model: Any, report: dict[str, Any], folder: Path) -> None:
    """transformers goes on with random or unscaled weights, and at most logs a warning."""
    if missing := report["missing_keys"]:
        raise ValueError(
            f"its checkpoint lacks {_listed(missing)}, which would be filled with random numbers: "
            "use a complete checkpoint that matches its config.json"
        )
    if dropped := _dropped_from_layers(model, report["unexpected_keys"]):
        raise ValueError(
            f"its layers would run without {_listed(dropped)} from its checkpoint: use the "
            "original, unquantised checkpoint, or a config.json that describes these tensors"
        )
    if unscaled := _without_scales(folder):
        raise ValueError(
            f"its checkpoint has no scales for the 8-bit {_listed(unscaled)}: "
            "use a complete checkpoint, or the original, unquantised one"
        )


def _dropped_from_layers(model: Any, unused: Collection[str]) -> list[str]:
    """The unused tensors, such as scales or biases, that belong to a layer with weights.

    Whole layers may go unused: a vision tower, a value head, or those that a config cuts off.
    """
    # A checkpoint may name its tensors with or without the base model's prefix.
    modules = dict(model.base_model.named_modules()) | dict(model.named_modules())

    def has_weights(name: str) -> bool:
        while name and name not in modules:
            name = name.rpartition(".")[0]
        return bool(name and list(modules[name].parameters(recurse=False)))

    return [name for name in unused if has_weights(name)]


def _without_scales(folder: Path) -> list[str]:
    narrow, scaled_layers = [], set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                layer, _, last = name.rpartition(".")
                if _SCALE_NAME.search(last):
                    scaled_layers.add(layer)
                elif last == "weight" and file.get_slice(name).get_dtype().startswith(("F8", "I8")):
                    narrow.append(layer)
    return [f"{layer}.weight" for layer in narrow if layer not in scaled_layers]


def _listed(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    return ", ".join(shown) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextlib.contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    """The libraries under transformers each raise their own errors for a broken file."""
    try:
        if name.startswith(("/", ".")) and not os.path.isdir(name):
            raise OSError("there is no such folder; pass a Hugging Face name or a model's folder")
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code=True" in cause:
            cause = (
                "it comes with Python code of its own, which would run on this machine. If you "
                "trust that code, pass trust_remote_code=True (--trust-remote-code)"
            )
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load the {what} {name}: {cause}") from error


@contextlib.contextmanager
def _no_bars_in_logs() -> Iterator[None]:
    """transformers draws its progress bars even where stderr is not a terminal."""
    logging = import_transformers().utils.logging
    hidden = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hidden:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hidden:
            logging.enable_progress_bar()
