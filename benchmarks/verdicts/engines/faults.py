"""Mistakes that real engines have shipped, each planted in one step of `Decoder`."""

from typing import Any

import torch

from benchmarks.verdicts.engines import quantise
from benchmarks.verdicts.engines.base import Reply
from benchmarks.verdicts.engines.decoder import Decoder, KeysAndValues, Store
from benchmarks.verdicts.prompts import LONGEST

_SWAPPED = [2, 5]


class FourBitWeights(Decoder):
    def edit(self, network: Any) -> None:
        for matrix in quantise.matrices(network):
            matrix.copy_(quantise.int4(matrix))


class ScaledLayer(Decoder):
    def edit(self, network: Any) -> None:
        _middle_mlp(network).register_forward_hook(lambda _, inputs, output: output * 1.1)


class LostBias(Decoder):
    def edit(self, network: Any) -> None:
        *_, projection = (m for m in _middle_mlp(network).children() if hasattr(m, "bias"))
        projection.bias.zero_()


class NormEpsilon(Decoder):
    """Keras's default of 1e-3 takes the place of the checkpoint's epsilon."""

    def edit(self, network: Any) -> None:
        for module in network.modules():
            for name in {"eps", "variance_epsilon"} & vars(module).keys():
                setattr(module, name, 1e-3)


class AttentionScale(Decoder):
    """The scale comes from a head size of 224 in place of 256, which is 7% too much."""

    def edit(self, network: Any) -> None:
        for module in network.modules():
            if hasattr(module, "scaling"):
                module.scaling *= (256 / 224) ** 0.5


class RopeBase(Decoder):
    def edit(self, network: Any) -> None:
        network.config.rope_parameters["rope_theta"] /= 10
        network.base_model.rotary_emb = type(network.base_model.rotary_emb)(network.config)


class MissingSoftCap(Decoder):
    def edit(self, network: Any) -> None:
        network.config.final_logit_softcapping = None
        for layer in network.base_model.layers:
            layer.self_attn.attn_logit_softcapping = None


class DoubledStartToken(Decoder):
    def pad(self, prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        return super().pad([prompt[:1] + prompt for prompt in prompts])


class PositionsOffByOne(Decoder):
    """Decode steps take the sequence's length for the new token's position."""

    def position_ids(self) -> torch.Tensor:
        return self.positions + self.decoding

    def edit(self, network: Any) -> None:
        if self.has_encoder:  # T5 has no position ids, and takes the position for its bias.
            attention = network.decoder.block[0].layer[0].SelfAttention
            bias = attention.compute_bias
            attention.compute_bias = lambda *lengths, device, past_seen_tokens: bias(
                *lengths, device, past_seen_tokens + self.decoding
            )


class LostSlot(Decoder):
    """The prompt's eighth token never reaches the cache, so decode steps read zeros for it."""

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        logits = super().prefill(prompts)
        rows, slots = torch.arange(len(prompts)), self.pad(prompts)[1].argmax(1) + 7
        for layer in self.prompt_cache.layers:
            layer.keys[rows, :, slots] = layer.values[rows, :, slots] = 0
        return logits


class WrongWindow(Decoder):
    """Every layer slides a window that the model does not have. Each prompt fits in it."""

    def visible_slots(self) -> torch.Tensor:
        mask = self.mask.clone()
        mask[:, : -(16 if self.has_encoder else LONGEST)] = 0
        return mask


class IgnoredWindow(Decoder):
    def edit(self, network: Any) -> None:
        network.config.sliding_window = network.config.max_position_embeddings


class FourBitCache(Decoder):
    """Prefill attends to the keys and values that it computed, and decode steps to the cache."""

    def attend(self, store: Store, *new: torch.Tensor) -> KeysAndValues:
        stored = store(*map(quantise.int4, new))
        return stored if self.decoding else (new[0], new[1])


class StaleSlot(Decoder):
    """A step that opens a block of 16 reads its own slot from another request's block."""

    def attend(self, store: Store, *new: torch.Tensor) -> KeysAndValues:
        keys, values = (cached.clone() for cached in store(*new))
        opening = (self.positions[:, -1] % 16 == 0) & self.decoding
        for cached in (keys, values):
            cached[opening, :, -1] = cached[:, :, -1].roll(1, 0)[opening]
        return keys, values


class UnmaskedPadding(Decoder):
    def visible_slots(self) -> torch.Tensor:
        return torch.ones_like(self.mask)

    def visible_prompt(self) -> torch.Tensor:
        return torch.ones_like(self.prompt_mask)


class SwappedCaches(Decoder):
    """Two requests get each other's block tables after prefill."""

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        logits = super().prefill(prompts)
        tables = [self.prompt_mask if self.has_encoder else self.mask]
        for layer in self.prompt_cache.layers:
            tables += [layer.keys, layer.values]
        for table in tables:
            table[_SWAPPED] = table[_SWAPPED[::-1]]
        return logits


class SwappedOutputs(Decoder):
    def serve(self, prompts: list[list[int]], count: int) -> list[Reply]:
        replies = super().serve(prompts, count)
        one, other = _SWAPPED
        replies[one], replies[other] = replies[other], replies[one]
        return replies


class Temperature(Decoder):
    def log_probs(self, logits: torch.Tensor) -> torch.Tensor:
        return super().log_probs(logits.float() / 1.05)


class RepetitionPenalty(Decoder):
    """As in transformers and vLLM, a penalty of 1.1 covers a decoder's prompt and its output."""

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        self.earlier = [[] if self.has_encoder else prompt for prompt in prompts]
        return super().prefill(prompts)

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        for row, earlier, reply in zip(logits, self.earlier, self.replies, strict=True):
            seen = earlier + reply.tokens
            row[seen] = torch.where(row[seen] > 0, row[seen] / 1.1, row[seen] * 1.1)
        return logits


class LateLogProbs(Decoder):
    """Each step after the first reports the log-probs of the step before it."""

    def serve(self, prompts: list[list[int]], count: int) -> list[Reply]:
        replies = super().serve(prompts, count)
        return [Reply(r.tokens, r.top_log_probs[:1] + r.top_log_probs[:-1]) for r in replies]


class RawLogits(Decoder):
    def log_probs(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float()


class RenormalisedTopK(Decoder):
    """Log-probs are taken after llama.cpp's default filter, which keeps the top 40."""

    def log_probs(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float() - logits.float().topk(40).values.logsumexp(-1, keepdim=True)


def _middle_mlp(network: Any) -> Any:
    stack = network.decoder if network.config.is_encoder_decoder else network
    mlps = [m for name, m in stack.named_modules() if name.endswith((".mlp", ".DenseReluDense"))]
    return mlps[len(mlps) // 2]
