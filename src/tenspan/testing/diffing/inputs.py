"""What a watched model was called with, as data that a dump's file can hold.

A call is a JSON tree of its arguments, in which a tensor is a number that points into a list.
Nothing is pickled, so opening a dump runs no code.
"""

import base64
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tenspan._core.dtype import as_dtype
from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.interop.with_torch import is_torch_tensor

METADATA_KEY = "tenspan.inputs"
# Inputs that are too large for a file's metadata follow its other tensors, under such names.
TENSOR_PREFIX = "<input>:"
MAX_INLINE_BYTES = 16 << 10
REORDERED_CACHE = {"other": "cache that was reordered, as a beam search's is,"}


@dataclass
class Inputs:
    """The arguments of each call of a model, in order."""

    calls: list[Any] = field(default_factory=list)
    tensors: list[Handle] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)  # The model's, in order.
    has_encoder: bool = False  # Then the tokens of `labels` are also those of its decoder.
    part: str | None = None  # This submodule was called, and the watched model itself was not.
    # The identity of the KV cache that the last call returned, its length, and its keys' identity.
    _cache_left: tuple[int, int, int] | None = None

    def _describe_model(self, model: Any) -> None:
        found = inspect.signature(model.forward).parameters.values()
        self.parameters = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", 0) is True

    def add_call(
        self, part: str | None, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        """The first `part` to be called stands for the model, until the model itself is called."""
        if not self.calls or (part is None and self.part is not None):
            self.calls, self.tensors, self.part = [], [], part
            self._describe_model(module)
        if part == self.part:
            self.calls.append([self._described(tuple(arguments)), self._described(dict(keywords))])

    def add_output(self, part: str | None, output: object) -> None:
        if part == self.part:
            cache = cache_in(output)
            self._cache_left = None if cache is None else _state_of(cache)

    def _described(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if is_torch_tensor(value):
            try:
                self.tensors.append(asarray(value, device="cpu", copy=True))
            except (BufferError, TypeError):  # A sparse tensor, say, must not stop the recording.
                return {"other": "tensor that cannot be copied"}
            return {"tensor": len(self.tensors) - 1}
        if type(value) in (tuple, list):
            return {type(value).__name__: [*map(self._described, value)]}
        if type(value) is dict and all(type(key) is str for key in value):
            return {"dict": {key: self._described(item) for key, item in value.items()}}
        if is_cache(value):
            return self._described_cache(value)
        return {"other": type(value).__name__}

    def _described_cache(self, cache: Any) -> Any:
        _, length, _ = state = _state_of(cache)
        if getattr(cache, "is_compileable", False):
            return {"other": "static cache"}
        layers = [
            (getattr(layer, "keys", None), getattr(layer, "values", None))
            for layer in getattr(cache, "layers", ())
        ]
        # The length is that of the first layer, which in a hybrid model may hold no keys.
        if not length and not any(keys is not None and keys.numel() for keys, _ in layers):
            return None  # The model makes an empty one itself.
        if self._cache_left == state:
            return {"carried": None}
        if self._cache_left is not None and self._cache_left[:2] == state[:2]:
            return dict(REORDERED_CACHE)
        if not layers or any(keys is None or keys.shape[-2] != length for keys, _ in layers):
            return {"other": type(cache).__name__}
        return {"cache": self._described(layers)}

    def arguments(self) -> list[dict[object, Any]]:
        """By name or else place, each call's tensors, and its other objects as described."""
        names = dict(enumerate(self.parameters))

        def found(value: Any) -> Any:
            is_tensor = isinstance(value, dict) and "tensor" in value
            return self.tensors[value["tensor"]] if is_tensor else value

        return [
            {
                names.get(name, name): found(value)
                for name, value in (dict(enumerate(positional["tuple"])) | keywords["dict"]).items()
                if value is not None
            }
            for positional, keywords in self.calls
        ]

    def stored(self) -> tuple[str, dict[str, Handle]]:
        """The text for a file's metadata, and the tensors that it has no room for."""
        inline: list[object] = []
        apart, room = {}, MAX_INLINE_BYTES
        for number, t in enumerate(self.tensors):
            if t.nbytes <= room:
                room -= t.nbytes
                data = np.asarray(t).tobytes()
                inline.append([t.dtype.name, t.shape, base64.b64encode(data).decode()])
            else:
                apart[f"{TENSOR_PREFIX}{number}"] = t
                inline.append(None)
        model = {"parameters": self.parameters, "has_encoder": self.has_encoder, "part": self.part}
        whole = {"calls": self.calls, "tensors": inline, "model": model}
        return json.dumps(whole, separators=(",", ":")), apart

    @classmethod
    def restored(cls, text: str, read: Callable[[str], Handle]) -> Self:
        stored, tensors = json.loads(text), []
        for number, inline in enumerate(stored["tensors"]):
            if inline is None:
                tensors.append(read(f"{TENSOR_PREFIX}{number}"))
            else:
                dtype, shape, data = inline
                values = np.frombuffer(base64.b64decode(data), as_dtype(dtype)._numpy)
                tensors.append(asarray(values.reshape(shape), copy=True))
        calls = [(arguments, keywords) for arguments, keywords in stored["calls"]]
        return cls(calls, tensors, **stored.get("model", {}))


def _state_of(cache: Any) -> tuple[int, int, int]:
    layers = getattr(cache, "layers", None) or getattr(
        getattr(cache, "self_attention_cache", None), "layers", ()
    )
    keys = [getattr(layer, "keys", None) for layer in layers[:1]]
    return id(cache), int(cache.get_seq_length()), sum(map(id, keys))


def is_input(name: str) -> bool:
    return name.startswith(TENSOR_PREFIX)


def is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length")


def cache_in(output: object) -> Any:
    """The KV cache that a transformers model returned, if any."""
    parts = tuple(output.values()) if isinstance(output, Mapping) else output
    return next(filter(is_cache, parts), None) if isinstance(parts, tuple) else None
