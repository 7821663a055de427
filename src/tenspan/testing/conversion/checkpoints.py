"""Hugging Face checkpoints: plain, FP8 with scales for blocks, or compressed-tensors."""

import functools
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from tenspan.io.sharded import checkpoint_in
from tenspan.testing.conversion.compressed import Compressed
from tenspan.testing.conversion.rounding import Cast, narrow_floats, spread
from tenspan.testing.conversion.stored import BrokenWeightError, Checkpoint, Weight, as_float32
from tenspan.testing.diffing.dump import Dump

# DeepSeek's name ends in "inv", but its scales multiply the codes, as the others do.
_SCALES = ("_scale_inv", "_scale")
_USUAL_BLOCK = 128
_PART = re.compile(
    r"(_scale_inv|(weight|proj)_(global_)?scale(_2)?|_zero_point|_g_idx|weight_shape"
    r"|\.(input|output|activation|[qkv]|kv|prob)_(global_)?scale(_ub)?)\Z"
)
_METHODS = (None, "fp8", "fbgemm_fp8", "compressed-tensors")


class HuggingFace(Checkpoint):
    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self.label = str(path)
        self._dump = Dump(path, self.label, None, None, allow_pickle)
        self.config = _config_beside(checkpoint_in(path, allow_pickle) if path.is_dir() else path)
        self._settings = self.config.get("quantization_config") or {}
        if (method := self._settings.get("quant_method")) not in _METHODS:
            raise ValueError(
                f"{path} is quantised by {method!r}, which weights cannot read: it reads GGUF, FP8 "
                "and compressed-tensors. Dequantise it first, or check it with replay"
            )
        is_compressed = method == "compressed-tensors"
        self._compressed = Compressed(self._dump, self._settings) if is_compressed else None
        self.is_rotated = bool(self._settings.get("transform_config"))
        is_quantised = bool(method) or any(map(self._is_codes, self._dump.names))
        stored = (name for name in self._dump.names if not (is_quantised and _PART.search(name)))
        self.names = dict.fromkeys(name.removesuffix("_packed") for name in stored).keys()

    def _is_codes(self, name: str) -> bool:
        """A buffer of flags or small integers is as narrow, but has no scale."""
        dtype = self._dump.describe(name)[1]
        is_weight = dtype._category == "float" or name.endswith(("weight", "_packed"))
        return is_weight and (dtype.bits <= 8 or name.endswith("_packed"))

    def is_float(self, name: str) -> bool:
        return name not in self._dump.names or self._dump.describe(name)[1]._category == "float"

    def read(self, name: str) -> Weight:
        if self._compressed is not None and (name not in self._dump.names or self._is_codes(name)):
            return self._compressed.read(name)
        if name not in self._dump.names:
            raise ValueError(
                f"{self.label} has packed weights, but no quantization_config: put the "
                "checkpoint's config.json beside it"
            )
        codes = self._dump.read(name)
        if not self._is_codes(name):
            return Weight(as_float32(codes), Cast(codes.dtype.name, codes.dtype))
        scale = next((name + end for end in _SCALES if name + end in self._dump.names), None)
        if scale is None:
            raise BrokenWeightError(f"it is {codes.dtype}, but its scale is missing")
        if codes.dtype._category != "float":
            raise ValueError(
                f"{self.label} has integer weights, but no quantization_config: put the "
                "checkpoint's config.json beside it"
            )
        scales = as_float32(self._dump.read(scale))
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
        block = self._block(codes.shape, scales.shape)
        scaled = functools.partial(self._scaled, name, block)
        return Weight(
            scaled(scales),
            narrow_floats(8, (0, 0) if scales.size == 1 else block, "e5m2" in codes.dtype.name),
            {"its scale is inverted": lambda: scaled(1 / scales)}
            | _with_turned_scales(scaled, scales),
        )

    def _block(self, shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, int]:
        """The config's, or without one, the only usual block that gives so many scales."""
        if len(shape) < 2 or scales[:-2] not in ((), shape[:-2]):
            raise BrokenWeightError(f"its scales have the shape {scales}, for weights of {shape}")
        if math.prod(scales) == 1:
            return shape[-2], shape[-1]
        stated = self._settings.get("weight_block_size")
        block = []
        for axis in (-2, -1):
            length, count = shape[axis], scales[axis]
            sizes = [stated[axis]] if stated else [_USUAL_BLOCK, max(length // count, 1)]
            block += [size for size in sizes if math.ceil(length / size) == count][:1]
        if len(block) < 2:
            raise BrokenWeightError(f"its scales have the shape {scales}, for weights of {shape}")
        return block[0], block[1]

    def _scaled(self, name: str, block: tuple[int, int], scales: np.ndarray) -> np.ndarray:
        values = np.require(as_float32(self._dump.read(name)), requirements="W")
        for number, start in enumerate(range(0, values.shape[-2], block[0])):
            rows = values[..., start : start + block[0], :]
            rows *= spread(scales[..., number : number + 1, :], (1, block[1]), (1, rows.shape[-1]))
        return values


def _with_turned_scales(scaled: Any, scales: np.ndarray) -> dict[str, Any]:
    if scales.shape[-1] != scales.shape[-2] or scales.size == 1:
        return {}
    return {"its scales are transposed": lambda: scaled(scales.swapaxes(-1, -2))}


def _config_beside(file: Path) -> dict[str, Any]:
    path = file.with_name("config.json")
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}); get the file again") from error
