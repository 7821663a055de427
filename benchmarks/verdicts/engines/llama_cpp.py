"""llama.cpp, one request at a time. Its activations are float32, and its cache is float16."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.verdicts.engines.base import Reply, choose
from benchmarks.verdicts.models import Checkpoint, Model
from examples.support import llama_cpp_engine
from examples.support.llama_cpp_engine.convert import ARCHITECTURES


def converts(model: Model) -> bool:
    return model.family in ARCHITECTURES


@dataclass(frozen=True)
class LlamaCpp:
    """It runs a GGUF file of `dtype`, whose rope base is the model's over `rope_divisor`."""

    dtype: str
    rope_divisor: int = 1

    def __call__(self, checkpoint: Checkpoint, prompts: list[list[int]], count: int) -> list[Reply]:
        name = f"{self.dtype}-{self.rope_divisor}.gguf"
        path = checkpoint.converted(name, lambda path: self._convert(checkpoint, path))
        replies = [Reply() for _ in prompts]
        with llama_cpp_engine.Engine(path) as engine:
            for tokens, reply in zip(prompts, replies, strict=True):
                engine.reset()
                for _ in range(count):
                    logits = torch.from_dlpack(engine.decode(tokens))[-1:]
                    tokens = choose([reply], logits, logits.log_softmax(-1))[0].tolist()
        return replies

    def _convert(self, checkpoint: Checkpoint, path: Path) -> None:
        network = copy.copy(checkpoint.load(torch.float32))
        if self.rope_divisor != 1:
            network.config = copy.deepcopy(network.config)
            network.config.rope_parameters["rope_theta"] /= self.rope_divisor
        llama_cpp_engine.write_gguf(network, path, self.dtype)
