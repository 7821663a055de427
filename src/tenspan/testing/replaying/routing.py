"""Choices among experts, which rounding can change at a near tie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

TIE_FACTOR = 8  # Two scores tie if they are no further apart than this many times their noise.


@dataclass
class Routing:
    """One of the model's choices: each token's scores, and the experts that it took."""

    scores: Any
    chosen: Any
    noise: Any = 0.0  # For each token, this is how far a twin's leading scores were off.

    def reach(self, eps: float) -> Any:
        """For each token, how far below a chosen score another may be and still win."""
        least = self.scores.gather(-1, self.chosen).amin(-1, keepdim=True)
        return TIE_FACTOR * self.noise + 2 * eps * least.abs()

    def allows(self, chosen: Any, eps: float) -> Any:
        """For each token, whether these experts are the model's, but for near ties."""
        if ((chosen < 0) | (chosen >= self.scores.shape[-1])).any():
            return torch.zeros(chosen.shape[:-1], dtype=torch.bool)
        worst_taken = self.scores.gather(-1, chosen).amin(-1, keepdim=True)
        best_left = self.scores.scatter(-1, chosen, -torch.inf).amax(-1, keepdim=True)
        are_distinct = (chosen.sort(-1).values.diff(dim=-1) != 0).all(-1)
        return (best_left - worst_taken <= self.reach(eps))[..., 0] & are_distinct

    def flipped(self, eps: float) -> Any:
        """The choices, with the runner-up in place of the last one wherever the two tie."""
        taken = self.scores.gather(-1, self.chosen)
        worst, place = taken.min(-1, keepdim=True)
        best, runner_up = self.scores.scatter(-1, self.chosen, -torch.inf).max(-1, keepdim=True)
        is_tie = worst - best <= self.reach(eps)
        return torch.where(is_tie, self.chosen.scatter(-1, place, runner_up), self.chosen)


class Router(TorchFunctionMode):  # type: ignore[misc]
    """Records the model's choices, or has a twin follow those already in `routings`.

    Given `flip_eps`, the twin takes the other expert at each near tie.
    """

    def __init__(self, routings: list[Routing], flip_eps: float | None = None) -> None:
        super().__init__()
        self.routings, self._flip_eps = routings, flip_eps
        self._is_following = bool(routings)
        self.count = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "topk" or not args:
            return result
        scores, chosen = args[0], result[1]
        if scores.shape[:-1] != chosen.shape[:-1] or scores.shape == chosen.shape:
            return result
        self.count += 1
        if not self._is_following:
            self.routings.append(Routing(scores.float().cpu().clone(), chosen.cpu().clone()))
            return result
        if self.count > len(self.routings):
            return result
        routing = self.routings[self.count - 1]
        if routing.scores.shape != scores.shape:
            return result
        if self._flip_eps is None:
            _add_noise(routing, scores.float().cpu())
        chosen = routing.chosen if self._flip_eps is None else routing.flipped(self._flip_eps)
        chosen = chosen.to(scores.device, copy=True)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def _add_noise(routing: Routing, scores: Any) -> None:
    """The scores on each side of the cut are those that can change places."""
    around = routing.scores.topk(routing.chosen.shape[-1] + 1).indices[..., -2:]
    errors = (scores - routing.scores).gather(-1, around).nan_to_num(0, 0, 0)
    typical = errors.square().mean().sqrt()
    own = errors.abs().amax(-1, keepdim=True) / 2
    routing.noise = torch.maximum(own, typical).clamp_min(routing.noise)
