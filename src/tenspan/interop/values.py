"""A tensor's elements as NumPy's own types, and as Python numbers."""

from typing import Any

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.with_numpy import to_numpy
from tenspan.ops.copy import converted


def on_host(t: Handle) -> np.ndarray:
    """The values in one of NumPy's own types, which hold every narrower one exactly."""
    if not t.dtype._in_numpy:
        t = converted(t, "cpu", "float32" if t.dtype._category == "float" else "int8")
    return to_numpy(t.as_readonly(), copy=t.device.kind == "cuda")


def item(t: Handle) -> Any:
    if t.size != 1:
        raise ValueError(f"shape {t.shape} does not hold exactly one element; use tolist()")
    return on_host(t).item()
