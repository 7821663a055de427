"""Rounding weights and activations as quantised formats do, while keeping their dtype."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_E4M3_MAX = 448


def linear_layers(network: Any) -> Iterator[Any]:
    """All but the head, which quantised checkpoints leave alone."""
    head = network.get_output_embeddings()
    for module in network.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head:
            yield module


def matrices(network: Any) -> Iterator[torch.Tensor]:
    """Views of the linear layers' and the experts' weights, as (outputs, inputs)."""
    for layer in linear_layers(network):
        yield layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    for name, weight in network.named_parameters():
        if ".experts." in name:
            yield from weight


def int4(values: torch.Tensor) -> torch.Tensor:
    """Blocks of 32 along the last axis, whose largest value becomes -8, as in GGUF's Q4_0."""
    blocks = values.float().unflatten(-1, (-1, 32))
    scale = _nonzero(blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8)
    return ((blocks / scale).round().clamp(-8, 7) * scale).flatten(-2).to(values.dtype)


def int8_by_row(values: torch.Tensor) -> torch.Tensor:
    scale = _nonzero(values.float().abs().amax(-1, keepdim=True) / 127)
    return ((values / scale).round() * scale).to(values.dtype)


def fp8(values: torch.Tensor, rows: int) -> torch.Tensor:
    """E4M3 with a scale for each block of `rows` by 128, as in DeepSeek-V3's checkpoints."""
    matrix = values.float().flatten(0, -2)
    height, width = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -width % 128, 0, -height % rows))
    blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, rows))
    scale = _nonzero(blocks.abs().amax((1, 3), keepdim=True) / _E4M3_MAX)
    rounded = (blocks / scale).to(torch.float8_e4m3fn).float() * scale
    return rounded.reshape(padded.shape)[:height, :width].reshape(values.shape).to(values.dtype)


def _nonzero(scale: torch.Tensor) -> torch.Tensor:
    return scale.where(scale != 0, 1)
