"""Correct torch engines that differ from `Decoder` in their arithmetic or their precision."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from benchmarks.verdicts.engines import quantise
from benchmarks.verdicts.engines.base import Reply
from benchmarks.verdicts.engines.decoder import Decoder


class Eager(Decoder):
    attention = "eager"


class Unbatched(Decoder):
    def serve(self, prompts: list[list[int]], count: int) -> list[Reply]:
        serve = super().serve
        return [serve([prompt], count)[0] for prompt in prompts]


class ChunkedPrefill(Decoder):
    prefill_chunk = 8


class Float32Head(Decoder):
    def edit(self, network: Any) -> None:
        head = network.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.float())  # A tied embedding keeps its own.
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


class NarrowLogSoftmax(Decoder):
    def log_probs(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(-1)


class Autocast(Decoder):
    """Products are in bfloat16, while the residual stream and the norms stay in float32."""

    dtype = torch.float32
    products = torch.bfloat16

    def serve(self, prompts: list[list[int]], count: int) -> list[Reply]:
        with torch.autocast("cpu", self.products, enabled=self.products != self.dtype):
            return super().serve(prompts, count)

    def edit(self, network: Any) -> None:
        # Autocast would otherwise convert each weight again at every step.
        for layer in [*quantise.linear_layers(network), network.get_output_embeddings()]:
            layer.weight = torch.nn.Parameter(layer.weight.to(self.products))


class Float32(Decoder):
    dtype = torch.float32


class Float16(Decoder):
    dtype = torch.float16

    def edit(self, network: Any) -> None:
        # On a CPU, float16 products are many times slower with GPT-2's layout of weights.
        for layer in quantise.linear_layers(network):
            if isinstance(layer, Conv1D):
                layer.weight.data = layer.weight.T.contiguous().T


class Int8Weights(Decoder):
    def edit(self, network: Any) -> None:
        for matrix in quantise.matrices(network):
            matrix.copy_(quantise.int8_by_row(matrix))


class Float8(Decoder):
    def edit(self, network: Any) -> None:
        for matrix in quantise.matrices(network):
            matrix.copy_(quantise.fp8(matrix, rows=128))
        for layer in quantise.linear_layers(network):
            layer.register_forward_pre_hook(lambda _, inputs: quantise.fp8(inputs[0], rows=1))
