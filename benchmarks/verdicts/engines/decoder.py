"""A batched, cached decoding loop around a transformers model, in torch's real dtypes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache

from benchmarks.verdicts.engines.base import Reply, choose
from benchmarks.verdicts.models import Checkpoint
from examples.support.caches import with_cache

KeysAndValues = tuple[torch.Tensor, torch.Tensor]
Store = Callable[..., KeysAndValues]


class Decoder:
    """A correct engine. Subclasses change one of its steps, harmlessly or not.

    A decoder's prompts are padded on the left, and an encoder's on the right. `mask` covers the
    slots of the self-attention cache, and `positions` are those of the tokens being fed.
    """

    dtype = torch.bfloat16
    attention: str | None = None  # By default it is fused, if the model allows that.
    prefill_chunk: int | None = None
    # A subclass may define `edit(self, network)`, which is given a copy of the model to change.
    edit: Callable[..., None] | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.has_encoder = checkpoint.model.has_encoder
        self.network = checkpoint.load(self.dtype)
        if self.edit or self.attention:
            self.network = copy.deepcopy(self.network)
        if self.attention:
            # An encoder-decoder's two stacks each have a config of their own.
            for module in self.network.modules():
                if hasattr(module, "set_attn_implementation"):
                    module.set_attn_implementation(self.attention)
        if self.edit:
            self.edit(self.network)

    @classmethod
    def generate(cls, checkpoint: Checkpoint, prompts: list[list[int]], count: int) -> list[Reply]:
        with torch.no_grad():
            return cls(checkpoint).serve(prompts, count)

    def serve(self, prompts: list[list[int]], count: int) -> list[Reply]:
        self.replies = [Reply() for _ in prompts]
        self.decoding = False
        logits = self.prefill(prompts)
        self.decoding = True
        for step in range(count):
            logits = self.process(logits)
            tokens = choose(self.replies, logits, self.log_probs(logits))
            if step < count - 1:
                logits = self.feed(tokens, torch.ones_like(tokens))
        return self.replies

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        self.cache = self.prompt_cache = RoutedCache(self.attend)
        self.mask = torch.zeros(len(prompts), 0, dtype=torch.long)
        tokens, mask = self.pad(prompts)
        if self.has_encoder:
            self.prompt_cache, self.prompt_mask = DynamicCache(), mask
            self.encoded = self.network.encoder(tokens, attention_mask=self.visible_prompt())
            tokens = torch.full((len(prompts), 1), self.network.config.decoder_start_token_id)
            mask = torch.ones_like(tokens)
        size = self.prefill_chunk or tokens.shape[1]
        for chunk in zip(tokens.split(size, 1), mask.split(size, 1), strict=True):
            logits = self.feed(*chunk)
        return logits

    def pad(self, prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [torch.tensor(prompt) for prompt in prompts]
        side = "right" if self.has_encoder else "left"
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
        config = self.network.config
        filler = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
        return tokens.where(tokens >= 0, filler), (tokens >= 0).long()

    def feed(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Appends a column or more of tokens to the cache, and gives the last one's logits."""
        self.mask = torch.cat([self.mask, mask], 1)
        self.positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if self.has_encoder:
            result = self.network(
                encoder_outputs=self.encoded,
                attention_mask=self.visible_prompt(),
                decoder_input_ids=tokens,
                decoder_attention_mask=self.visible_slots(),
                **with_cache(self.network, EncoderDecoderCache(self.cache, self.prompt_cache)),
                use_cache=True,
            )
        else:
            result = self.network(
                tokens,
                attention_mask=self.visible_slots(),
                position_ids=self.position_ids(),
                **with_cache(self.network, self.cache),
                use_cache=True,
                logits_to_keep=1,
            )
        return result.logits[:, -1]

    def position_ids(self) -> torch.Tensor:
        return self.positions

    def visible_slots(self) -> torch.Tensor:
        return self.mask

    def visible_prompt(self) -> torch.Tensor:
        return self.prompt_mask

    def attend(self, store: Store, *new: torch.Tensor) -> KeysAndValues:
        """Stores a layer's new keys and values, and gives all that its attention reads."""
        return store(*new)

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def log_probs(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().log_softmax(-1)


class RoutedCache(DynamicCache):
    """A cache that keeps every slot, and whose writes and reads pass through `attend`."""

    def __init__(self, attend: Callable[..., KeysAndValues]) -> None:
        super().__init__()
        self._attend = attend

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        update = super().update
        return self._attend(lambda *new: update(*new, *args, **kwargs), keys, values)
