"""ONNX Runtime, on a graph with a KV cache that is exported from the transformers model.

Its CPU provider multiplies in float32 alone. So the nearest that it comes to a bfloat16 engine
is a float32 graph whose weights, keys and values are rounded to bfloat16.
"""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.verdicts.engines.base import Reply, choose
from benchmarks.verdicts.engines.decoder import KeysAndValues, RoutedCache, Store
from benchmarks.verdicts.models import Checkpoint, Model
from examples.support.caches import with_cache


def exports(model: Model) -> bool:
    """A trace cannot follow a choice of experts, and the graph's one mask has no window."""
    return model.family in ("gpt2", "gpt_neox", "llama", "qwen3", "phi3", "olmo2", "starcoder2")


@dataclass(frozen=True)
class OnnxRuntime:
    """It runs a left-padded batch, with weights and cache rounded to the dtype named `stored`."""

    stored: str

    def __call__(self, checkpoint: Checkpoint, prompts: list[list[int]], count: int) -> list[Reply]:
        path = checkpoint.converted(f"{self.stored}.onnx", lambda p: self._export(checkpoint, p))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [given.name for given in session.get_inputs()]

        longest = max(map(len, prompts))
        padding = np.array([[longest - len(prompt)] for prompt in prompts])
        tokens = np.array([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        cache = _empty_cache(checkpoint.config, len(prompts))
        replies = [Reply() for _ in prompts]
        for step in range(count):
            inputs = [
                tokens,
                *_positions_and_mask(padding, longest + step, tokens.shape[1]),
                *cache,
            ]
            rows, *cache = session.run(None, dict(zip(names, inputs, strict=True)))
            logits = torch.from_numpy(rows)
            tokens = choose(replies, logits, logits.log_softmax(-1)).contiguous().numpy()
        return replies

    def _export(self, checkpoint: Checkpoint, path: Path) -> None:
        step = _Step(copy.deepcopy(checkpoint.load(torch.float32)), getattr(torch, self.stored))
        cache = _empty_cache(checkpoint.config, 2)
        inputs = [np.ones((2, 3), np.int64), *_positions_and_mask(np.zeros((2, 1), int), 3, 3)]
        axes = {
            "tokens": {0: "batch", 1: "new"},
            "positions": {0: "batch", 1: "new"},
            "mask": {0: "batch", 2: "new", 3: "all"},
        } | {f"cache{n}": {0: "batch", 2: "past"} for n in range(len(cache))}
        # The tracer warns of each comparison of shapes, and the tests check the graph instead.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                step.eval(),
                tuple(map(torch.from_numpy, inputs + cache)),
                path,
                input_names=list(axes),
                dynamic_axes=axes,
                dynamo=False,
            )


class _Step(torch.nn.Module):
    """One forward pass, from tensors to tensors. The cache is each layer's keys, then values."""

    def __init__(self, network: Any, stored: torch.dtype) -> None:
        super().__init__()
        self.network, self.stored = network, stored
        network.set_attn_implementation("eager")
        for weight in network.parameters():
            weight.data = weight.data.to(stored).float()

    def forward(self, tokens: Any, positions: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
        present: list[torch.Tensor] = []

        def attend(_: Store, *new: torch.Tensor) -> KeysAndValues:
            for tensor in new:
                present.append(torch.cat([past[len(present)], tensor.to(self.stored).float()], 2))
            return present[-2], present[-1]

        hidden = self.network.base_model(
            tokens,
            attention_mask=mask,
            position_ids=positions,
            **with_cache(self.network.base_model, RoutedCache(attend)),
        ).last_hidden_state
        return self.network.get_output_embeddings()(hidden[:, -1]), *present


def _positions_and_mask(padding: Any, length: int, new: int) -> list[Any]:
    """Those of the last `new` of `length` slots. The mask is added to attention's scores."""
    slots = np.arange(length)
    visible = (slots >= padding[:, :, None]) & (slots <= slots[-new:, None])
    mask = np.where(visible, 0, -1e30).astype(np.float32)[:, None]
    return [np.maximum(slots[-new:] - padding, 0), mask]


def _empty_cache(config: Any, batch: int) -> list[Any]:
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return [
        np.zeros((batch, heads, 0, size), np.float32) for _ in range(2 * config.num_hidden_layers)
    ]
