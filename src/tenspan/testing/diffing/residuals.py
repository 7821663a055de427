"""Layers that return their residual apart from their update, as vLLM's and SGLang's do."""

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.testing.diffing.errors import norms, shape_problem
from tenspan.testing.diffing.names import first_use


def second_output(name: str) -> str:
    """The name that `Trace.watch` gives the second tensor of the call whose first is `name`."""
    first = first_use(name)
    return f"{first}:1{name.removeprefix(first)}"


def nearer_sum(update: Handle, residual: Handle, other: Handle) -> Handle | None:
    """The sum of the two, if it is nearer to `other` than `update` alone."""
    is_float = all(t.dtype._category == "float" for t in (update, residual))
    if not is_float or residual.shape != update.shape or shape_problem(update, other):
        return None
    first, second = (np.asarray(asarray(t, "float64", device="cpu")) for t in (update, residual))
    whole: Handle = asarray(first + second, update.dtype)
    before, after = (norms(t.reshape(other.shape), other).error_norm for t in (update, whole))
    return whole if after < before else None
