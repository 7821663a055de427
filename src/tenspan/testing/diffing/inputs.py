"""What a watched model was called with, as data that a dump's file can hold.

A call is a JSON tree of its arguments, in which a tensor is a number that points into a list.
Nothing is pickled, so opening a dump runs no code.
"""

import base64
import inspect
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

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
WHOLE = ""  # This is the name of the watched model among its parts.


class Call(NamedTuple):
    """A call of the watched model, or of a transformers model inside it."""

    part: str
    after: str | None  # The last tensor that was recorded before it.
    arguments: Any
    keywords: Any
    until: str | None = None  # The last tensor that was recorded before it returned.


@dataclass
class Inputs:
    """The arguments of each call of a model, in order."""

    calls: list[Call] = field(default_factory=list)
    tensors: list[Handle] = field(default_factory=list)
    parameters: dict[str, list[str]] = field(default_factory=dict)  # Each part's, in order.
    # The tokens of these parts' `labels` are also those of their decoders.
    with_encoder: list[str] = field(default_factory=list)
    own: list[str] = field(default_factory=list)  # These parts are no transformers models.
    unrecorded: list[str] = field(default_factory=list)  # Of the model's own outputs.
    # Of the KV cache that each part last returned: its identity, its length and its keys' identity.
    _caches_left: dict[str, tuple[int, int, int] | None] = field(default_factory=dict)
    _running: str | None = None  # A transformers model's call says all about those inside it.

    def __bool__(self) -> bool:
        return bool(self.calls or self.unrecorded)

    def add_unrecorded(self, names: Iterable[str]) -> None:
        self.unrecorded = list(dict.fromkeys([*self.unrecorded, *names]))

    @property
    def whole_calls(self) -> list[Call]:
        return [call for call in self.calls if call.part == WHOLE]

    def add_call(self, module: Any, call: Call) -> None:
        """`call` has the arguments themselves, which are copied."""
        if call.part != WHOLE and self._running not in (None, call.part):
            return
        self._running = call.part if is_transformers_model(module) else None
        if call.part not in self.parameters:
            found = inspect.signature(module.forward).parameters.values()
            self.parameters[call.part] = [
                p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD
            ]
            if getattr(getattr(module, "config", None), "is_encoder_decoder", 0) is True:
                self.with_encoder.append(call.part)
            if not is_transformers_model(module):
                self.own.append(call.part)
        given = tuple(call.arguments), dict(call.keywords)
        self.calls.append(
            Call(call.part, call.after, *(self._described(v, call.part) for v in given))
        )

    def add_output(self, part: str, output: object, last: str | None) -> None:
        if self._running in (None, part):
            own = (n for n in reversed(range(len(self.calls))) if self.calls[n].part == part)
            for number in itertools.islice(own, 1):
                self.calls[number] = self.calls[number]._replace(until=last)
            cache = cache_in(output)
            self._caches_left[part] = None if cache is None else _state_of(cache)
            self._running = None

    def _described(self, value: Any, part: str) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if is_torch_tensor(value):
            try:
                self.tensors.append(asarray(value, device="cpu", copy=True))
            except (BufferError, TypeError):  # A sparse tensor, say, must not stop the recording.
                return {"other": "tensor that cannot be copied"}
            return {"tensor": len(self.tensors) - 1}
        if type(value) in (tuple, list):
            return {type(value).__name__: [self._described(item, part) for item in value]}
        if type(value) is dict and all(type(key) is str for key in value):
            return {"dict": {key: self._described(item, part) for key, item in value.items()}}
        if is_cache(value):
            return self._described_cache(value, part)
        return {"other": type(value).__name__}

    def _described_cache(self, cache: Any, part: str) -> Any:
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
        if (left := self._caches_left.get(part)) == state:
            return {"carried": None}
        if left is not None and left[:2] == state[:2]:
            return dict(REORDERED_CACHE)
        if not layers or any(keys is None or keys.shape[-2] != length for keys, _ in layers):
            return {"other": type(cache).__name__}
        return {"cache": self._described(layers, part)}

    def arguments(self, call: Call) -> dict[object, Any]:
        """By name or else place, its tensors, and its other objects as described."""
        names = dict(enumerate(self.parameters[call.part]))

        def found(value: Any) -> Any:
            match value:
                case {"tensor": int(number)}:
                    return self.tensors[number]
                case {"dict": items}:
                    return {"dict": {key: found(item) for key, item in items.items()}}
            return value

        given = dict(enumerate(call.arguments["tuple"])) | call.keywords["dict"]
        return {names.get(n, n): found(value) for n, value in given.items() if value is not None}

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
        parts = {"parameters": self.parameters, "with_encoder": self.with_encoder, "own": self.own}
        whole = {"calls": self.calls, "tensors": inline, "unrecorded": self.unrecorded, **parts}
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
        calls = [Call(*call) for call in stored["calls"]]
        keys = ("parameters", "with_encoder", "own", "unrecorded")
        return cls(calls, tensors, **{key: stored[key] for key in keys})


def _state_of(cache: Any) -> tuple[int, int, int]:
    layers = getattr(cache, "layers", None) or getattr(
        getattr(cache, "self_attention_cache", None), "layers", ()
    )
    keys = [getattr(layer, "keys", None) for layer in layers[:1]]
    return id(cache), int(cache.get_seq_length()), sum(map(id, keys))


def has_growing_cache(arguments: Mapping[object, Any]) -> bool:
    """For a call's arguments as `Inputs` gives them."""
    described = (value for value in arguments.values() if isinstance(value, dict))
    return any(
        each.keys() & {"carried", "cache"} or each.get("other", "").endswith("DynamicCache")
        for each in described
    )


def is_input(name: str) -> bool:
    return name.startswith(TENSOR_PREFIX)


def is_transformers_model(module: object) -> bool:
    return hasattr(module, "main_input_name")


def is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length")


def cache_in(output: object) -> Any:
    """The KV cache that a transformers model returned, if any."""
    parts = tuple(output.values()) if isinstance(output, Mapping) else output
    return next(filter(is_cache, parts), None) if isinstance(parts, tuple) else None
