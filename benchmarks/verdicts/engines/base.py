"""What every engine is, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from benchmarks.verdicts.causes import Canary, Cause
from benchmarks.verdicts.models import Checkpoint, Model

TOP = 10


@dataclass
class Reply:
    """All that a server gives for one request."""

    tokens: list[int] = field(default_factory=list)
    top_log_probs: list[dict[int, float]] = field(default_factory=list)


Generate = Callable[[Checkpoint, list[list[int]], int], list[Reply]]


@dataclass(frozen=True)
class Engine:
    """`generate(checkpoint, prompts, count)` decodes, and claims to do so in `precision`.

    A faulty engine has `causes`: those that would point an engineer the right way. Its `canary`
    is the name of its kind of fault in `blind_to`, if there is one.
    """

    name: str
    generate: Generate
    precision: str = "bf16"
    applies_to: Callable[[Model], bool] = lambda model: True
    causes: tuple[Cause, ...] = ()
    canary: Canary | None = None

    @property
    def faulty(self) -> bool:
        return bool(self.causes)


def choose(replies: list[Reply], logits: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
    """Appends a greedy step to each reply, from its row. Gives the tokens as a column."""
    best = logits.topk(TOP).indices
    values = log_probs.gather(-1, best)
    for reply, tokens, row in zip(replies, best.tolist(), values.tolist(), strict=True):
        reply.tokens.append(tokens[0])
        reply.top_log_probs.append(dict(zip(tokens, row, strict=True)))
    return best[:, :1]
