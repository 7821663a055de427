"""Loading a Hugging Face model or tokenizer."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

_ALIGNMENT = 64


class _MissingExtraError(ImportError, ValueError):
    """A `ValueError` too, as the request cannot be met here and the user can mend that."""


def import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _MissingExtraError(f"this needs {name}: pip install 'tenspan[hf]'") from error


@contextlib.contextmanager
def _loading(what: str, name: object) -> Iterator[None]:
    """The libraries under transformers each raise their own errors for a broken file."""
    try:
        yield
    except Exception as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load the {what} {name}: {' '.join(str(error).split())}") from error


def is_model(model: object) -> bool:
    return isinstance(model, str | os.PathLike) or hasattr(model, "generation_config")


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    transformers = import_library("transformers")
    with _loading("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(name))
    # For a folder without its files, transformers makes a tokenizer that knows at most a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no tokenizer: pass token ids, or another tokenizer")
    return tokenizer


def load_model(name: str | os.PathLike[str], dtype: Any, device: Any) -> Any:
    with _loading("model", name):
        return _from_pretrained(os.fspath(name), dtype).to(device)


def _from_pretrained(name: str, dtype: Any) -> Any:
    library = import_library("transformers")
    config = library.AutoConfig.from_pretrained(name)
    is_pair = config.is_encoder_decoder
    family = library.AutoModelForSeq2SeqLM if is_pair else library.AutoModelForCausalLM
    model = family.from_pretrained(name, dtype=dtype)
    # Weights are mapped from their file, at any address. Misaligned, they round otherwise and
    # can be four times slower.
    for weight in model.parameters():
        if weight.data_ptr() % _ALIGNMENT:
            weight.data = weight.data.clone()
    return model
