"""Running a caller's model with other settings, and giving it back as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

_CHANGED = (
    *("training", "generation_config", "generate"),  # We set these.
    *("prepare_inputs_for_generation", "rope_deltas"),  # PEFT's and Qwen-VL's `generate` do.
    "attention_type",  # After one short input, BigBird would keep dense attention for good.
)


@contextlib.contextmanager
def borrowed(model: Any, frequencies: dict[Any, dict[str, Any]], settings: Any) -> Iterator[None]:
    """Without dropout, with these rotary `frequencies`, and with no generation settings but these.

    `generate` fills in whatever `settings` leaves unset from the model's own, so those must go.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            attributes = vars(module)
            undo.callback(_put_back, attributes, dict(attributes))
            undo.callback(module._modules.update, dict(module._modules))
            module.training = False
            if "_original_forward" in attributes:  # Training in mixed precision adds autocast.
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = attributes["_original_forward"]
            if hasattr(type(module), "generate"):  # A wrapper could bring settings of its own.
                attributes.pop("generate", None)
            if "generation_config" in attributes:  # a wrapper, such as PEFT's, forwards the name
                module.generation_config = settings
            config: Any = attributes.get("config")  # An encoder and its decoder each have one.
            if getattr(config, "attn_logit_softcapping", None):
                # transformers' default attention leaves out a soft cap, such as Gemma 2's.
                undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = "eager"
        for module, buffers in frequencies.items():
            # Scaled embeddings rewrite their frequencies, and remember the longest sequence.
            undo.callback(_replace, vars(module), dict(vars(module)))
            for name, values in buffers.items():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, values.clone())
        yield


@contextlib.contextmanager
def tensors_kept(model: Any) -> Iterator[None]:
    """Some models store a table again in the dtype of their input, and so as a twin rounds it."""
    holders = [held for module in model.modules() for held in (vars(module), module._buffers)]
    tables = [
        (held, name, old) for held in holders for name, old in held.items() if hasattr(old, "shape")
    ]
    try:
        yield
    finally:
        for held, name, old in tables:
            if getattr(held.get(name), "shape", None) == old.shape:
                held[name] = old


def _put_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """Other attributes stay, as they may describe hooks or weights set up on first use."""
    for name in _CHANGED:
        if name in before:
            attributes[name] = before[name]
        else:
            attributes.pop(name, None)


def _replace(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)
