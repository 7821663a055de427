"""The optional CUDA packages, and driver calls through them."""

import functools
import importlib
from typing import Any

from tenspan._core.driver import check
from tenspan._core.errors import DeviceError

REMEDY = "install tenspan[cu13], or tenspan[cu12] for a CUDA 12 driver or a V100"
OUT_OF_MEMORY = 2
FOR_EVERY_GPU = 1 | 2  # how host memory is page-locked: portable and mapped


@functools.cache
def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceError(f"this needs the CUDA extra ({error}); {REMEDY}") from error


def bindings() -> Any:
    return require("cuda.bindings.driver")


def call(name: str, *arguments: object) -> Any:
    """The result of a driver call, if it has one. Make it inside `on_gpu`."""
    status, *results = getattr(bindings(), name)(*arguments)
    check(int(status), name)
    return results[0] if results else None


def call_for_memory(name: str, *arguments: object) -> Any:
    """As `call`, but None when memory has run out, and True for success without a result."""
    status, *results = getattr(bindings(), name)(*arguments)
    if int(status) == OUT_OF_MEMORY:
        return None
    check(int(status), name)
    return results[0] if results else True
