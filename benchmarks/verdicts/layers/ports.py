"""Correct ports. None of them computes as `replay`'s twins do."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.verdicts.layers.models import Model
from tenspan.testing import Trace

RANKS = 4


class _Products(TorchFunctionMode):
    """Computes each linear layer by `product(x, weight)`, which may return another dtype."""

    def __init__(self, product: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._product = product

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and not kwargs:
            x, weight, bias = (*args, None)[:3]
        elif func is torch.addmm:  # GPT-2's layers
            x, weight, bias = args[1], args[2].T, args[0]
        else:
            return func(*args, **(kwargs or {}))
        out = self._product(x, weight).to(x.dtype)
        return out if bias is None else out + bias


def _tensor_parallel(x: Any, weight: Any) -> Any:
    """Each rank rounds its share, and so does each step of the all-reduce."""
    shares = zip(x.tensor_split(RANKS, -1), weight.tensor_split(RANKS, -1), strict=True)
    return sum((a.float() @ b.float().T).to(x.dtype) for a, b in shares)


def _truncated(x: Any, weight: Any) -> Any:
    """Some hardware drops the low bits of a result instead of rounding."""
    return ((x.float() @ weight.float().T).view(torch.int32) & -(1 << 16)).view(torch.float32)


def _int8_groups(x: Any, weight: Any) -> Any:
    """Asymmetric groups of 64, where the twins have symmetric rows."""
    if weight.shape[1] % 64 == 0:
        groups = weight.float().unflatten(1, (-1, 64))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        step = ((high - low) / 255).clamp_min(1e-12)
        weight = (((groups - low) / step).round() * step + low).flatten(1)
    return x.float() @ weight.to(x.dtype).float().T


@dataclass(frozen=True)
class Port:
    name: str
    dtype: torch.dtype
    attention: str | None = None
    arithmetic: Callable[[], Any] = contextlib.nullcontext
    stored_as: torch.dtype | None = None
    is_cast: bool = False  # If so, it is made by `.to(dtype)`, which rounds buffers too.
    precision: str | None = None  # This is stated only where no dtype shows it.

    def network(self, model: Model) -> Any:
        return (
            model.load().to(self.dtype) if self.is_cast else model.load(self.dtype, self.attention)
        )

    def dump(self, network: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        given = {n: t.to(self.dtype) if t.is_floating_point() else t for n, t in inputs.items()}
        with torch.no_grad(), Trace().watch(network) as trace, self.arithmetic():
            network(**given)
        tensors = {name: torch.from_dlpack(t.copy()) for name, t in trace.items()}
        return {
            name: t.to(self.stored_as or t.dtype) if t.is_floating_point() else t
            for name, t in tensors.items()
        }


PORTS = [
    Port("bfloat16, torch's kernels", torch.bfloat16),
    Port("bfloat16, eager attention", torch.bfloat16, "eager"),
    Port("bfloat16, by .to(dtype)", torch.bfloat16, is_cast=True),
    Port("bfloat16, four ranks", torch.bfloat16, arithmetic=lambda: _Products(_tensor_parallel)),
    Port("bfloat16, truncating", torch.bfloat16, arithmetic=lambda: _Products(_truncated)),
    Port(
        "bfloat16, autocast", torch.float32, None, lambda: torch.autocast("cpu"), precision="bf16"
    ),
    Port("float32, dumped as bfloat16", torch.float32, stored_as=torch.bfloat16),
    Port("float16, four ranks", torch.float16, arithmetic=lambda: _Products(_tensor_parallel)),
    Port("float32, four ranks", torch.float32, "eager", lambda: _Products(_tensor_parallel)),
    Port(
        "int8 weights in groups",
        torch.bfloat16,
        arithmetic=lambda: _Products(_int8_groups),
        precision="w8a16",
    ),
]


def layer_names(model: Model, network: Any) -> list[str]:
    pattern = re.compile(rf"(.*\.)?{model.layers}\.\d+")
    return [name for name, _ in network.named_modules() if pattern.fullmatch(name)]


def as_an_engine_dumps(dump: Mapping[str, Any], layers: list[str]) -> dict[str, Any]:
    """Only the layers and the output, under other names and without the batch axis."""
    renamed = {f"l_out-{number}": dump[name][0] for number, name in enumerate(layers)}
    return renamed | {"result_output": dump["<output>"].squeeze(0)}
