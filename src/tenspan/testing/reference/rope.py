"""Rotary position embeddings: how far they reach, and where they depend on the length."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Lengths:
    """Sequence lengths at which a model's positions change. Each is infinite if there is none."""

    context: float = math.inf
    longrope_switch: float = math.inf  # a longer sequence has other frequencies at every position
    dynamic_start: float = math.inf  # past this, each new token changes the frequencies


def lengths_of(config: Any) -> Lengths:
    if not config.is_encoder_decoder:
        config = config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None)
    if stated is None or stated <= 0:
        return Lengths()
    context, switch, dynamic = stated, math.inf, math.inf
    # transformers 5 renamed this, and may give each type of layer its own.
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for scaling in [each for each in given.values() if isinstance(each, dict)] or [given]:
        kind, factor = scaling.get("rope_type", scaling.get("type")), scaling.get("factor") or 1
        original = (
            getattr(config, "original_max_position_embeddings", None)
            or scaling.get("original_max_position_embeddings")
            or stated
        )
        if kind in ("longrope", "su"):
            switch = original
        elif kind == "yarn":
            context = max(context, int(original * factor))
        elif kind in ("linear", "dynamic"):
            context = max(context, int(stated * factor))
            dynamic = stated if kind == "dynamic" else dynamic
    return Lengths(context, switch, dynamic)


def is_frequency(buffer_name: str) -> bool:
    return buffer_name.endswith("inv_freq")
