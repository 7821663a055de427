"""Computing again the tensors that a model makes as it loads, such as Gemma's embedding scale.

No checkpoint holds them, so a model that has ever been in 16 bits has only their rounded values.
"""

import copy
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tenspan.testing.reference.libraries import import_accelerate, import_torch
from tenspan.testing.reference.positions import is_frequency

# torch.compile and PEFT add these to the names of the modules that they wrap.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)


class _Held(NamedTuple):
    module: Any
    attribute: str
    tensor: Any


def unrounded_tensors(model: Any) -> dict[int, Any]:
    """Their float32 values, by the identity of the rounded tensor. One that was changed stays."""
    base = _pretrained(model)
    return {} if base is None else _unrounded(base, _maybe_rounded(base))


def unrounded_frequencies(model: Any) -> dict[Any, dict[str, Any]]:
    """Each rotary module's frequencies, computed again if `model.to(dtype)` has rounded them."""
    held = [
        _Held(module, name, t)
        for module in model.modules()
        for name, t in module.named_buffers(recurse=False)
        if is_frequency(name)
    ]
    fresh = _unrounded(_pretrained(model), (each for each in held if each.tensor.itemsize < 4))
    found: dict[Any, dict[str, Any]] = {}
    for module, name, t in held:
        found.setdefault(module, {})[name] = fresh.get(id(t), t).to(t.device)
    return found


def _pretrained(model: Any) -> Any:
    """The outermost part that transformers can build from a config, if there is one."""
    return next((part for part in model.modules() if hasattr(type(part), "_from_config")), None)


def _maybe_rounded(model: Any) -> Iterator[_Held]:
    saved = model.state_dict().keys() - set(model._keys_to_ignore_on_save or ())
    for place, module in model.named_modules():
        for name, t in (module._buffers | module._parameters).items():
            is_saved = f"{place}.{name}".removeprefix(".") in saved and not is_frequency(name)
            if _has_values(t) and not is_saved and (t.itemsize < 4 or _rounds_to(t, t)):
                yield _Held(module, name, t)
        # `to` leaves a plain attribute alone, but loading may have computed it in 16 bits.
        for name, t in vars(module).items():
            if _has_values(t) and not is_frequency(name):
                yield _Held(module, name, t)


def _has_values(t: Any) -> bool:
    return bool(import_torch().is_tensor(t) and t.is_floating_point() and not t.is_meta)


def _unrounded(base: Any, suspects: Iterable[_Held]) -> dict[int, Any]:
    torch, fresh, found = import_torch(), _Fresh(base), {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for held in suspects:
            try:
                value = fresh.value(held, torch.float32)
                if _has_values(value) and fresh.was_rounded(held, value):
                    found[id(held.tensor)] = value
            except Exception as error:
                # In float32, a round value is most likely an exact one. A plain one may be a cache.
                if held.tensor.itemsize < 4 and held.attribute not in vars(held.module):
                    raise ValueError(
                        f"loading in 16 bits rounded {fresh.name(held)}, which cannot be computed "
                        f"again ({error}): load the model in float32, or pass its folder"
                    ) from error
    return found


class _Fresh:
    """Builds a model again without its weights, when a tensor of it is first asked for."""

    def __init__(self, base: Any) -> None:
        self._base = base
        parts = () if base is None else base.named_modules()
        self._places = {part: name for name, part in parts}
        self._built = functools.cache(self._build)

    def name(self, held: _Held) -> str:
        name = f"{self._places.get(held.module, '')}.{held.attribute}".removeprefix(".")
        return _WRAPPERS.sub("", name)

    def value(self, held: _Held, dtype: Any) -> Any:
        """None if a new model has no such tensor."""
        module, attribute, _ = held
        if hasattr(module, "rope_type") and hasattr(module, "config"):
            return getattr(type(module)(config=module.config), attribute, None)
        if module not in self._places:
            return None
        model, modules = self._built(dtype)
        fresh: Any = modules.get(self.name(held).rpartition(".")[0])
        if getattr(getattr(fresh, attribute, None), "is_meta", False):
            model._init_weights(fresh.to_empty(device="cpu"))  # Marian's positions are a weight.
        return getattr(fresh, attribute, None)

    def was_rounded(self, held: _Held, value: Any) -> bool:
        t = held.tensor.cpu()
        if value.equal(t.to(value.dtype)):
            return False
        is_plain = held.attribute in vars(held.module)
        built = (self.value(held, dtype) for dtype in _narrow_dtypes() if is_plain)
        return _rounds_to(value, t) or any(each.equal(t) for each in built)

    def _build(self, dtype: Any) -> tuple[Any, dict[str, Any]]:
        config = copy.deepcopy(self._base.config)
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
        with import_accelerate().init_empty_weights(include_buffers=False):
            model = type(self._base)._from_config(config)
        return model, dict(model.named_modules())


def _rounds_to(value: Any, held: Any) -> bool:
    return any(value.to(dtype).to(held.dtype).equal(held) for dtype in _narrow_dtypes())


def _narrow_dtypes() -> tuple[Any, Any]:
    return import_torch().bfloat16, import_torch().float16
