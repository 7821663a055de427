"""How far a model's positions reach, and from which length on it treats them otherwise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_WINDOWS = (
    *("sliding_window", "sliding_window_size", "attention_chunk_size", "attention_window"),
    *("attention_window_size", "window_size", "local_radius"),
)
_WINDOWLESS_LAYERS = {"full_attention", "global", "linear_attention", "mamba", "conv"}


@dataclass(frozen=True)
class Lengths:
    """Sequence lengths at which a model's positions change. Each is infinite if there is none."""

    context: float = math.inf
    longrope_switch: float = math.inf  # a longer sequence has other frequencies at every position
    dynamic_start: float = math.inf  # past this, each new token changes the frequencies
    unscaled_context: float = math.inf  # a rope scaling does its main work past this
    sliding_window: float = math.inf


def lengths_of(config: Any) -> Lengths:
    if not config.is_encoder_decoder:
        config = config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    if stated is None or stated <= 0:
        return Lengths(sliding_window=_window(config, math.inf))
    context, switch, dynamic, unscaled = stated, math.inf, math.inf, math.inf
    # transformers 5 renamed this, and may give each type of layer its own.
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for scaling in [each for each in given.values() if isinstance(each, dict)] or [given]:
        kind, factor = scaling.get("rope_type", scaling.get("type")), scaling.get("factor") or 1
        original = (
            getattr(config, "original_max_position_embeddings", None)
            or scaling.get("original_max_position_embeddings")
            or stated
        )
        if kind in ("longrope", "su", "yarn", "llama3", "dynamic"):
            unscaled = min(unscaled, original)
        if kind in ("longrope", "su"):
            switch = original
        elif kind == "yarn":
            context = max(context, int(original * factor))
        elif kind in ("linear", "dynamic"):
            context = max(context, int(stated * factor))
            dynamic = stated if kind == "dynamic" else dynamic
    return Lengths(context, switch, dynamic, unscaled, _window(config, context))


def _window(config: Any, context: float) -> float:
    """A config may state a window that no layer uses, or that no sequence can outgrow."""
    parts = (getattr(config, name, None) for name in ("encoder", "decoder", "text_config"))
    sizes = [_window(part, context) for part in parts if part is not None]
    layers = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    is_unused = layers and _WINDOWLESS_LAYERS.issuperset(layers)
    if getattr(config, "use_sliding_window", True) and not is_unused:
        sizes += [size for name in _WINDOWS for size in np.ravel(getattr(config, name, None) or 0)]
    return float(min((size for size in sizes if 0 < size < context - 1), default=math.inf))


def is_frequency(buffer_name: str) -> bool:
    return buffer_name.endswith("inv_freq")
