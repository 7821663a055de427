"""A serving engine in bfloat16, with chunked prefill, a prefix cache, padding and a sampler."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.verdicts.engines.decoder import KeysAndValues, RoutedCache, Store
from examples.support.caches import with_cache
from tenspan.testing.servers import Request

BLOCK, CHUNK = 16, 128
PADDING = -1


@dataclass
class Served:
    """One request's cache. `positions` has one for each slot, and `PADDING` where it is unused."""

    prompt: list[int]
    positions: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    cache: Any = None
    reused: int = 0


class Engine:
    """A correct one, which `audit` can call. Subclasses change one of its steps."""

    attention: str | None = None
    # A subclass may define `edit(self, network)`, which is given a copy of the model to change.
    edit: Callable[..., None] | None = None

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network, self.tokenizer = network, tokenizer
        if self.edit or self.attention:
            self.network = copy.deepcopy(network)
        if self.attention:
            self.network.set_attn_implementation(self.attention)
        if self.edit:
            self.edit(self.network)
        self.prefixes: dict[tuple[int, ...], list[KeysAndValues]] = {}

    def __call__(self, requests: Sequence[Request]) -> list[dict[str, Any]]:
        longest = max(len(request.prompt) for request in requests)
        with torch.no_grad():
            return [self.serve(request, longest - len(request.prompt)) for request in requests]

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        render = self.tokenizer.apply_chat_template
        text = render(list(messages), tokenize=False, add_generation_prompt=True)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def serve(self, request: Request, padding: int) -> dict[str, Any]:
        """The rows of a batch do not interact, so each runs by itself, padded on the left."""
        state = self.state = Served(list(request.prompt), cache=RoutedCache(self.attend))
        if padding:
            self.feed([self.tokenizer.eos_token_id] * padding, [PADDING] * padding)
        if request.use_cache:
            self.reuse()
        for start in range(state.reused, len(state.prompt), CHUNK):
            logits = self.prefill(range(start, min(start + CHUNK, len(state.prompt))))
        if request.use_cache:
            self.remember(padding)

        random, tops = self.generator(request), []
        for position in range(len(state.prompt), len(state.prompt) + request.max_tokens):
            log_probs = logits.float().log_softmax(-1)
            scores = log_probs.clone()
            for token, bias in request.logit_bias.items():
                scores[token] += bias
            token = self.sample(scores, request, random) if request.temperature else scores.argmax()
            state.tokens.append(token := int(token))
            listed = [*log_probs.topk(request.top_log_probs).indices.tolist(), token]
            tops.append(dict(zip(listed, log_probs[listed].tolist(), strict=True)))
            is_end = token in self.end_ids() and not request.ignore_end
            if is_end or len(state.tokens) == request.max_tokens:
                break
            logits = self.feed([token], [position])
        return {"tokens": state.tokens, "top_log_probs": tops}

    def prefill(self, positions: range) -> torch.Tensor:
        return self.feed([self.state.prompt[n] for n in positions], list(positions))

    def feed(self, tokens: list[int], positions: list[int]) -> torch.Tensor:
        state, config = self.state, self.network.config
        state.positions += positions
        keys, queries = torch.tensor(state.positions), torch.tensor(positions)[:, None]
        is_earlier = torch.ones(len(tokens), len(keys), dtype=torch.bool).tril(
            len(keys) - len(tokens)
        )

        def mask(window: int | None) -> torch.Tensor:
            is_seen = is_earlier & self.visible(queries, keys, window)
            hidden = torch.finfo(self.network.dtype).min
            return torch.where(is_seen, 0, hidden).to(self.network.dtype)[None, None]

        masks: Any = mask(getattr(config, "sliding_window", None))
        if config.model_type == "gemma2":
            masks = {"sliding_attention": masks, "full_attention": mask(None)}
        return self.network(
            torch.tensor([tokens]),
            attention_mask=masks,
            position_ids=queries.T.clamp(min=0),
            **with_cache(self.network, state.cache),
            use_cache=True,
            logits_to_keep=1,
        ).logits[0, -1]

    def visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> Any:
        is_used = (keys != PADDING) | (queries == PADDING)
        return is_used & (keys > queries - window) if window else is_used

    def attend(self, store: Store, *new: torch.Tensor) -> KeysAndValues:
        return store(*new)

    def reuse(self) -> None:
        state = self.state
        for stop in range(BLOCK, len(state.prompt), BLOCK):
            if (block := self.prefixes.get(tuple(state.prompt[:stop]))) is None:
                break
            for layer, pair in enumerate(block):
                state.cache.update(*pair, layer)
            state.positions += range(stop - BLOCK, stop)
            state.reused = stop

    def remember(self, padding: int) -> None:
        state = self.state
        for stop in range(state.reused + BLOCK, len(state.prompt) + 1, BLOCK):
            slots = slice(padding + stop - BLOCK, padding + stop)
            block = [(c.keys[:, :, slots], c.values[:, :, slots]) for c in state.cache.layers]
            self.prefixes[tuple(state.prompt[:stop])] = block

    def generator(self, request: Request) -> torch.Generator:
        return torch.Generator().manual_seed(request.seed or 0)

    def sample(self, scores: torch.Tensor, request: Request, random: torch.Generator) -> Any:
        ranked = (scores / request.temperature).sort(descending=True)
        probs = ranked.values[: request.top_k].softmax(-1)
        if request.top_p < 1:
            probs = probs[probs.cumsum(0) - probs < request.top_p]
        return ranked.indices[(probs.log() + self.noise(len(probs), random)).argmax()]

    def noise(self, count: int, random: torch.Generator) -> torch.Tensor:
        return -torch.empty(count).exponential_(generator=random).log()

    def end_ids(self) -> list[int]:
        return list(torch.as_tensor(self.network.generation_config.eos_token_id).ravel().tolist())


class Eager(Engine):
    attention = "eager"
