"""Reports as JSON that every parser reads."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def strict(value: object) -> Any:
    """`value` as plain dicts, lists and numbers. JSON has no infinity or NaN: those become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
