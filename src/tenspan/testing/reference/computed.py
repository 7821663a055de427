"""Computing again the tensors that a model makes as it loads, such as Gemma's embedding scale.

No checkpoint holds them, so a model that was loaded in 16 bits has only their rounded values.
"""

import copy
from collections.abc import Iterator
from typing import Any

from tenspan.testing.reference.libraries import import_accelerate, import_torch, import_transformers
from tenspan.testing.reference.rope import is_frequency


def unrounded_tensors(model: Any) -> dict[int, Any]:
    """Their float32 values, by the identity of the rounded tensor. One that was changed stays."""
    pretrained = import_transformers().PreTrainedModel
    base = next((module for module in model.modules() if isinstance(module, pretrained)), None)
    if base is None or not (rounded := dict(_rounded_at_load(base))):
        return {}
    torch, found = import_torch(), {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        fresh = _without_weights(base)
        for name, held in rounded.items():
            value = _computed(fresh, name)
            if value is not None and torch.equal(value.to(held.dtype), held.cpu()):
                found[id(held)] = value
    return found


def _rounded_at_load(model: Any) -> Iterator[tuple[str, Any]]:
    saved = model.state_dict().keys() - set(model._keys_to_ignore_on_save or ())
    for name, tensor in (*model.named_buffers(), *model.named_parameters()):
        is_rounded = tensor.is_floating_point() and tensor.itemsize < 4 and not tensor.is_meta
        if is_rounded and name not in saved and not is_frequency(name):
            yield name.replace("_orig_mod.", "").replace("base_layer.", ""), tensor


def _without_weights(model: Any) -> Any:
    torch, config = import_torch(), copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    with import_accelerate().init_empty_weights(include_buffers=False):
        return type(model)._from_config(config)


def _computed(fresh: Any, name: str) -> Any:
    place, _, attribute = name.rpartition(".")
    module: Any = dict(fresh.named_modules()).get(place)
    if (value := getattr(module, attribute, None)) is not None and value.is_meta:
        fresh._init_weights(module.to_empty(device="cpu"))  # Marian's positions are a weight.
    return getattr(module, attribute, None)
