"""Faults, each planted in the output of one module, so that it spreads as a real one does."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


def _scaled(t: Any) -> Any:
    return t * 1.05


def _stale_token(t: Any) -> Any:
    stale = t.clone()
    stale[..., -1, :] = t[..., -2, :]
    return stale


def _lost_channels(t: Any) -> Any:
    """A kernel's last, partial tile is never written."""
    lost = t.clone()
    lost[..., -4:] = 0
    return lost


def _swapped_halves(t: Any) -> Any:
    return t.roll(t.shape[-1] // 2, -1)


def _in_four_bits(t: Any) -> Any:
    mantissa, exponent = torch.frexp(t.float())
    return torch.ldexp((mantissa * 4).round() / 4, exponent).to(t.dtype)


@dataclass(frozen=True)
class Fault:
    """It lies in a whole layer, in one of a layer's parts, or in one of its matrix products."""

    name: str
    site: str
    change: Callable[[Any], Any]

    def place(self, network: Any, layer: str, rng: random.Random) -> str:
        if self.site == "layer":
            return layer
        inside = [(n, m) for n, m in network.named_modules() if n.startswith(f"{layer}.")]
        products = [n for n, m in inside if _is_product(m) and not _routes(n)]
        if self.site == "product":
            return rng.choice(products)
        holders = {name.rpartition(".")[0] for name in products}
        return rng.choice([name for name, _ in inside if name in holders] or products)

    @contextlib.contextmanager
    def planted(self, network: Any, name: str) -> Iterator[None]:
        def hook(module: Any, inputs: Any, output: Any) -> Any:
            if isinstance(output, tuple):
                return (self.change(output[0]), *output[1:])
            return self.change(output)

        with network.get_submodule(name).register_forward_hook(hook):
            yield


def _is_product(module: Any) -> bool:
    is_table = isinstance(module, torch.nn.Embedding)
    return not is_table and any(t.ndim == 2 for t in module.parameters(recurse=False))


def _routes(name: str) -> bool:
    return name.endswith(".gate") or ".experts." in name


FAULTS = [
    Fault("a layer scaled by 1.05", "layer", _scaled),
    Fault("an attention or MLP scaled by 1.05", "part", _scaled),
    Fault("a matrix product scaled by 1.05", "product", _scaled),
    Fault("one token's row is stale", "part", _stale_token),
    Fault("four channels are lost", "product", _lost_channels),
    Fault("two halves are swapped", "product", _swapped_halves),
    Fault("a product is kept in four bits", "product", _in_four_bits),
]
