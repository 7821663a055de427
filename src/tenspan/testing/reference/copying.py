"""Copying a model that has been used, compiled or wrapped, so that the copy runs by itself.

This module imports torch, so import it only where a model runs.
"""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def copied(model: Any, memo: dict[int, Any]) -> Any:
    """`memo` gives, by their identity, the tensors that the copy has others for."""
    with _Detaching():
        result = copy.deepcopy(model, memo)
    originals = {id(module) for module in model.modules()}
    for name, module in result.named_modules():
        attributes = vars(module)
        used = "_original_forward" if "_original_forward" in attributes else "forward"
        # Unlike a method, a function is shared with the copy, and goes on running the original.
        if not inspect.isfunction(function := attributes.get(used)):
            continue
        compiled = getattr(function, "_torchdynamo_orig_callable", None)
        if _owner(compiled) in originals:
            attributes[used] = copy.deepcopy(compiled, memo)
        elif not originals.isdisjoint(map(_owner, _captured(function))):
            raise ValueError(
                f"{name or type(model).__name__} has a wrapped forward, which a copy in another "
                "dtype or place cannot use: remove the wrapper, or pass the model's folder"
            )
    return result


def _owner(value: object) -> int:
    return id(value.__self__ if inspect.ismethod(value) else value)


def _captured(function: Any) -> list[object]:
    named = inspect.getclosurevars(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*named.nonlocals.values(), *named.globals.values(), *defaults]


class _Detaching(TorchFunctionMode):  # type: ignore[misc]
    """Pruning and hooks leave tensors with a history on a model, which deepcopy would refuse."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach()
        return func(*args, **kwargs or {})
