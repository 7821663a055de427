"""The calls of a model that a replay repeats, from the caller's inputs or a dump's own."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tenspan._core.handle import Handle
from tenspan.testing.diffing.inputs import Inputs, is_cache
from tenspan.testing.reference.libraries import import_transformers
from tenspan.testing.replaying.sources import as_torch

_CARRIED = object()  # This stands for the KV cache that the call before returned.


class _Cache(NamedTuple):
    layers: list[Any]  # Each has keys and values.


@dataclass(frozen=True)
class Call:
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @classmethod
    def given(cls, inputs: object, takes_tokens: bool) -> Self:
        if isinstance(inputs, Mapping):
            return cls((), {name: _tensor_or_other(value) for name, value in inputs.items()})
        if isinstance(inputs, tuple):
            return cls(tuple(map(_tensor_or_other, inputs)), {})
        first = _tensor_or_other(np.array(inputs) if isinstance(inputs, list) else inputs)
        if not isinstance(first, torch.Tensor):
            raise TypeError(
                "inputs must be a tensor, a tuple of arguments or a dict of keywords, "
                f"not a {type(inputs).__name__}"
            )
        return cls((first[None] if takes_tokens and first.ndim == 1 else first,), {})

    def made(self, device: Any, dtype: Any, cache: Any) -> tuple[Any, Any]:
        """The arguments and keywords for a model in `dtype`, as copies that it may change."""

        def fresh(value: Any) -> Any:
            if value is _CARRIED:
                return cache
            if isinstance(value, torch.Tensor):
                return cast(value, dtype if value.is_floating_point() else value.dtype).to(device)
            if isinstance(value, _Cache):
                return _filled(import_transformers().DynamicCache(), fresh(value.layers))
            if is_cache(value):
                return _in_dtype(copy.deepcopy(value), dtype)
            if type(value) in (tuple, list):
                return type(value)(map(fresh, value))
            if type(value) is dict:
                return {key: fresh(item) for key, item in value.items()}
            return value

        return fresh(self.arguments), fresh(self.keywords)

    @property
    def has_growing_cache(self) -> bool:
        return any(
            value is _CARRIED
            or isinstance(value, _Cache)
            or (is_cache(value) and not getattr(value, "is_compileable", False))
            for value in (*self.arguments, *self.keywords.values())
        )

    def token_ids(self) -> Any:
        """The tensor that a language model reads its tokens from, if there is one."""
        ids = self.keywords.get("input_ids", next(iter(self.arguments), None))
        is_ids = isinstance(ids, torch.Tensor) and ids.ndim and not ids.is_floating_point()
        return ids if is_ids else None


def remembered(inputs: Inputs, label: str) -> list[Call]:
    def rebuilt(value: Any) -> Any:
        match value:
            case {"tensor": int(number)}:
                return as_torch(inputs.tensors[number])
            case {"tuple": items}:
                return tuple(map(rebuilt, items))
            case {"list": items}:
                return [*map(rebuilt, items)]
            case {"dict": items}:
                return {key: rebuilt(item) for key, item in items.items()}
            case {"carried": _}:
                return _CARRIED
            case {"cache": layers}:
                return _Cache(rebuilt(layers))
            case {"other": kind}:
                raise ValueError(
                    f"{label} cannot remember the {kind} that the model was called with: "
                    "record plain decoding or a single call, or pass the inputs yourself"
                )
        return value

    return [Call(rebuilt(call.arguments), rebuilt(call.keywords)) for call in inputs.whole_calls]


def cast(t: Any, dtype: Any) -> Any:
    """A copy in `dtype`. A mask's lowest value stays finite, as it would in an engine."""
    narrow = t.detach().to(dtype, copy=True)
    if t.is_floating_point() and dtype.is_floating_point:
        bounds, own = torch.finfo(dtype), torch.finfo(t.dtype)
        if own.max > bounds.max:
            narrow = torch.where(t.isfinite(), narrow.clamp(bounds.min, bounds.max), narrow)
    return narrow


def _tensor_or_other(value: Any) -> Any:
    return as_torch(value) if isinstance(value, np.ndarray | Handle) else value


def _filled(cache: Any, layers: list[Any]) -> Any:
    for number, (keys, values) in enumerate(layers):
        cache.update(keys, values, number)
    return cache


def _in_dtype(cache: Any, dtype: Any) -> Any:
    for layer in getattr(cache, "layers", ()):
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
    return cache
