"""The precision that a port computes in, as it is stated or as its dump shows it."""

import collections
from collections.abc import Iterable

import torch

from tenspan._core.dtype import as_dtype
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.precisions import PRECISIONS, Precision
from tenspan.testing.replaying.sources import as_torch

_OF_DTYPE = {
    "float64": "fp32",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
}
_SAMPLES = 9


def as_stated(spec: object) -> Precision:
    if isinstance(spec, str) and spec in PRECISIONS:
        return PRECISIONS[spec]
    try:
        return PRECISIONS[_OF_DTYPE[as_dtype(spec).name]]
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"there is no precision {spec!r}: choose from {', '.join(PRECISIONS)}"
        ) from None


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=[*PRECISIONS.values()].index, default=PRECISIONS["fp32"])


def stored_in(dump: Dump, names: Iterable[str]) -> Precision:
    """A lone 8-bit tensor is a KV cache or a weight, and says nothing of the arithmetic."""
    dtypes = {dump.describe(name)[1] for name in names}
    return coarsest(as_stated(each) for each in dtypes if each.name in ("float16", "bfloat16"))


def widened_from(dump: Dump, names: Iterable[str]) -> Precision:
    """NumPy has no bfloat16, so many dumps hold 16-bit values in float32."""
    wide = [name for name in names if dump.describe(name)[1].name in ("float32", "float64")]
    votes: collections.Counter[str] = collections.Counter()
    for name in wide[:: len(wide) // _SAMPLES + 1]:
        t = as_torch(dump.read(name)).flatten()[-4096:].nan_to_num(0, 0, 0)
        if len(t.unique()) > _SAMPLES:
            exact = (n for n in ("bf16", "fp16") if t.equal(_rounded(t, PRECISIONS[n])))
            votes[next(exact, "fp32")] += 1
    return coarsest(PRECISIONS[name] for name, count in votes.items() if count > votes.total() / 2)


def _rounded(t: torch.Tensor, precision: Precision) -> torch.Tensor:
    return t.to(getattr(torch, precision.dtype)).to(t.dtype)
