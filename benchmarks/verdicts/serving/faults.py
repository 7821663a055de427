"""Kinds of fault that real engines have shipped. A short greedy prompt meets few of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdicts.engines.decoder import KeysAndValues, Store
from benchmarks.verdicts.serving.engine import BLOCK, CHUNK, Engine
from tenspan.testing.servers import Request

WINDOW, LONG_OUTPUT = 300, 50


class IgnoredWindow(Engine):
    def visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> Any:
        return super().visible(queries, keys, None)


class MisplacedWindow(Engine):
    """The layers that should see everything slide a window."""

    def visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> Any:
        return super().visible(queries, keys, window or WINDOW)


class UnusedRopeFactors(Engine):
    def edit(self, network: Any) -> None:
        base = network.config.rope_parameters["rope_theta"]
        network.config.rope_parameters = {"rope_type": "default", "rope_theta": base}
        network.base_model.rotary_emb = type(network.base_model.rotary_emb)(network.config)


class LostCacheScales(Engine):
    """Late in a long output, values are stored without the scale that reading them applies."""

    scale = 2

    def attend(self, store: Store, *new: torch.Tensor) -> KeysAndValues:
        return store(new[0], new[1] * (self.scale if len(self.state.tokens) >= LONG_OUTPUT else 1))


class LostChunkState(Engine):
    """A chunk of the prompt cannot read the earlier chunks."""

    def visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> Any:
        is_kept = (keys >= queries // CHUNK * CHUNK) | bool(self.state.tokens)
        return super().visible(queries, keys, window) & is_kept


class DoubledChunkState(Engine):
    """Each later chunk starts with the last block of the one before."""

    def prefill(self, positions: range) -> torch.Tensor:
        overlap = BLOCK * (positions.start > self.state.reused)
        return super().prefill(range(positions.start - overlap, positions.stop))


class WrongMerge(Engine):
    """The first block of a hit is left out of the attention."""

    def visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> Any:
        return super().visible(queries, keys, window) & ((keys >= BLOCK) | (not self.state.reused))


class OverreadPage(Engine):
    """A step that fills a block reads an older page in place of that block."""

    def attend(self, store: Store, *new: torch.Tensor) -> KeysAndValues:
        keys, values = store(*new)
        length = len(self.state.prompt) + len(self.state.tokens)
        if self.state.tokens and length % BLOCK == 0 and length > BLOCK:
            keys, values = keys.clone(), values.clone()
            for cached in (keys, values):
                cached[:, :, -BLOCK:] = cached[:, :, -2 * BLOCK : -BLOCK]
        return keys, values


class DroppedPaddingMask(Engine):
    def visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> Any:
        return super().visible(queries, keys.clamp(min=0), window)


class DoubledStartToken(Engine):
    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return [self.tokenizer.bos_token_id, *super().chat_prompt(messages)]


class RemovedStartToken(Engine):
    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return super().chat_prompt(messages)[1:]


class BiasedNoise(Engine):
    """The Gumbel noise has so few bits that it never lifts an unlikely token far enough."""

    def noise(self, count: int, random: torch.Generator) -> torch.Tensor:
        uniform = (torch.randint(32, (count,), generator=random) + 0.5) / 32
        return -(-uniform.log()).log()


class IgnoredTopP(Engine):
    def sample(self, scores: torch.Tensor, request: Request, random: torch.Generator) -> Any:
        return super().sample(scores, replace(request, top_p=1.0), random)


class SharedSeed(Engine):
    def generator(self, request: Request) -> torch.Generator:
        return torch.Generator().manual_seed(0)


class MissingSoftCap(Engine):
    def edit(self, network: Any) -> None:
        network.config.final_logit_softcapping = None


class IgnoredEnd(Engine):
    def end_ids(self) -> list[int]:
        return super().end_ids()[:-1]
