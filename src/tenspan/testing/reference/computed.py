"""Computing again the tensors that a model makes as it loads, such as Gemma's embedding scale.

No checkpoint holds them, so a model that has ever been in 16 bits has only their rounded values.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

from tenspan.testing.reference.libraries import import_accelerate, import_torch, import_transformers
from tenspan.testing.reference.rope import is_frequency

# torch.compile and PEFT add these to the names of the modules that they wrap.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)


def unrounded_tensors(model: Any) -> dict[int, Any]:
    """Their float32 values, by the identity of the rounded tensor. One that was changed stays."""
    pretrained = import_transformers().PreTrainedModel
    base = next((module for module in model.modules() if isinstance(module, pretrained)), None)
    if base is None or not (suspects := list(_maybe_rounded(base))):
        return {}
    torch, found = import_torch(), {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            fresh = _without_weights(base)
        except Exception as error:
            if narrow := [name for name, held in suspects if held.itemsize < 4]:
                raise ValueError(
                    f"loading in 16 bits rounded {narrow[0]}, which cannot be computed again "
                    f"({error}): load the model in float32, or pass its folder"
                ) from error
            return {}  # In float32, a round value is most likely an exact one.
        modules = dict(fresh.named_modules())
        for name, held in suspects:
            place, _, attribute = name.rpartition(".")
            value = _computed(fresh, modules.get(place), attribute)
            if value is not None and _was_rounded(value, held.cpu()):
                found[id(held)] = value
    return found


def _maybe_rounded(model: Any) -> Iterator[tuple[str, Any]]:
    """Rotary frequencies that are still in 16 bits are left to `rope.py`."""
    saved = model.state_dict().keys() - set(model._keys_to_ignore_on_save or ())
    for name, t in (*model.named_buffers(), *model.named_parameters()):
        if name in saved or t.is_meta or not t.is_floating_point():
            continue
        is_narrow = t.itemsize < 4
        if is_narrow and is_frequency(name):
            continue
        if is_narrow or _rounds_to(t, t):
            yield _WRAPPERS.sub("", name), t


def _rounds_to(value: Any, held: Any) -> bool:
    torch = import_torch()
    return any(value.to(d).to(held.dtype).equal(held) for d in (torch.bfloat16, torch.float16))


def _was_rounded(value: Any, held: Any) -> bool:
    return _rounds_to(value, held) and not value.equal(held.to(value.dtype))


def _without_weights(model: Any) -> Any:
    torch, config = import_torch(), copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    with import_accelerate().init_empty_weights(include_buffers=False):
        return type(model)._from_config(config)


def _computed(fresh: Any, module: Any, attribute: str) -> Any:
    if (value := getattr(module, attribute, None)) is not None and value.is_meta:
        fresh._init_weights(module.to_empty(device="cpu"))  # Marian's positions are a weight.
    return getattr(module, attribute, None)
