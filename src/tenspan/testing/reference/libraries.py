"""Importing torch and transformers, which only a reference model needs."""

import importlib
from typing import Any

# The `hf` extra has the same bound, and `make test-oldest-transformers` tests it.
MIN_TRANSFORMERS = (4, 56)


class _MissingExtraError(ImportError, ValueError):
    """Also a `ValueError`, so that a command reports it as something the user can fix."""


def import_torch() -> Any:
    return _import("torch")


def import_accelerate() -> Any:
    return _import("accelerate")


def import_hub() -> Any:
    return _import("huggingface_hub")


def import_transformers() -> Any:
    transformers = _import("transformers")
    version = transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < MIN_TRANSFORMERS:
        raise _MissingExtraError(
            f"this needs transformers {'.'.join(map(str, MIN_TRANSFORMERS))} or later, "
            f"not {version}: pip install --upgrade transformers"
        )
    return transformers


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _MissingExtraError(f"this needs {name}: pip install 'tenspan[hf]'") from error
