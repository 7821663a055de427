"""compressed-tensors checkpoints, whose own package unpacks each weight."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenspan.interop.intake import asarray
from tenspan.testing.conversion.rounding import Integers, Rounding, narrow_floats
from tenspan.testing.conversion.stored import BrokenWeightError, Weight
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.reference.libraries import import_torch

_PARTS = ("", "_packed", "_scale", "_global_scale", "_zero_point", "_shape", "_g_idx")


class Compressed:
    def __init__(self, dump: Dump, settings: Mapping[str, Any]) -> None:
        try:
            self._library = importlib.import_module("compressed_tensors")
        except ImportError as error:
            raise ValueError(
                f"{dump.label} is a compressed-tensors checkpoint, which needs: "
                "pip install 'tenspan[compressed]'"
            ) from error
        self._dump = dump
        self._config = self._library.QuantizationConfig.model_validate(settings)

    def read(self, name: str) -> Weight:
        scheme = self._scheme(name.removesuffix(".weight"))
        torch = import_torch()
        parts = {
            f"weight{end}": torch.from_dlpack(asarray(self._dump.read(name + end), copy=True))
            for end in _PARTS
            if name + end in self._dump.names
        }
        kind = self._library.compressors.format.infer_module_format(torch.nn.Linear, scheme)
        compressor = self._library.BaseCompressor.get_value_from_registry(kind.value)
        if "weight_packed" not in parts and "weight" not in compressor.compression_param_names(
            scheme
        ):
            compressor = self._library.BaseCompressor.get_value_from_registry("naive-quantized")
        elif "weight_packed" in parts and scheme.weights.type == "int":
            compressor = self._library.BaseCompressor.get_value_from_registry("pack-quantized")
        for part in compressor.compression_param_names(scheme):
            if part.startswith("weight") and part not in parts:
                what = part.removeprefix("weight_").replace("_", " ")
                raise BrokenWeightError(f"it is quantised, but its {what} is missing")
        unpack = functools.partial(_unpacked, compressor, scheme, parts)
        misreadings = {
            f"its {part.removeprefix('weight_').replace('_', ' ')} is inverted": functools.partial(
                unpack, inverted=part
            )
            for part in ("weight_scale", "weight_global_scale")
            if part in parts and parts[part].itemsize > 1
        }
        return Weight(unpack(), _rounding(scheme.weights, "weight_g_idx" in parts), misreadings)

    def _scheme(self, module: str) -> Any:
        """A target is a name, a pattern or a class. A file shows no classes, so those come last."""
        matches = self._library.utils.match_name
        schemes = [each for each in self._config.config_groups.values() if each.weights]
        kind = "Embedding" if "embed" in module else "Linear"
        for name in (module, kind, "Linear"):
            for scheme in schemes:
                if any(matches(name, target) for target in scheme.targets):
                    return scheme
        if len(schemes) == 1:
            return schemes[0]
        raise BrokenWeightError("it is quantised, but no group of the config.json targets it")


def _unpacked(
    compressor: Any, scheme: Any, parts: dict[str, Any], inverted: str = ""
) -> np.ndarray:
    # The package multiplies in the scale's dtype, which would add a rounding of its own.
    parts = {
        name: t.float() if name.endswith("scale") and t.itemsize > 1 else t
        for name, t in parts.items()
    }
    if inverted:
        parts[inverted] = 1 / parts[inverted]
    try:
        values: np.ndarray = compressor.decompress(parts, scheme)["weight"].float().numpy()
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        shapes = ", ".join(f"{name} {tuple(t.shape)}" for name, t in parts.items())
        raise BrokenWeightError(f"its parts do not fit together: {shapes}") from error
    return values


def _rounding(weights: Any, is_reordered: bool) -> Rounding:
    block = (1, 0)
    if weights.strategy == "tensor":
        block = (0, 0)
    elif weights.block_structure:
        block = (weights.block_structure[0], weights.block_structure[1])
    elif (weights.group_size or 0) > 0 and not is_reordered:
        block = (1, weights.group_size)
    if weights.type == "float":
        return narrow_floats(weights.num_bits, block)
    steps = (2**weights.num_bits - 1) / (2 if weights.symmetric else 1)
    return Integers(f"int{weights.num_bits}", block, steps, not weights.symmetric)
