"""`Run`: prompts, settings, and what was generated for them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tenspan.interop.values import item
from tenspan.testing.arguments import as_integer, as_optional_integer, as_real
from tenspan.testing.runs.loading import read_run
from tenspan.testing.runs.output import Output, Slip, shared_prefix, token_at
from tenspan.testing.runs.saving import write_run
from tenspan.testing.runs.values import (
    SETTINGS,
    Key,
    RequestId,
    as_numbers,
    as_request,
    as_tokens,
    describe,
)

PathLike = str | os.PathLike[str]


class Run:
    """An engine's outputs for some prompts. A golden is a `Run` too.

    `prompts` is a list of token lists, or a mapping to them from request ids (ints or strings).
    `run[request]` and `run[request, beam]` give an `Output`; iterating gives the pairs it holds.
    `meta` is saved with it, and may hold anything that JSON can.

    The settings, which are attributes too, say how the engine generates. An output ends with
    `end_id` or after `max_new_tokens`, and `pad_id` fills the rows of saved files. A `temperature`
    of 0 is greedy, or a beam search; above that, tokens are drawn within `top_k` and `top_p`.
    """

    __module__ = "tenspan.testing"

    prompts: dict[RequestId, list[int]]
    max_new_tokens: int | None
    end_id: int | None
    pad_id: int | None
    temperature: float
    top_k: int
    top_p: float
    meta: dict[str, Any]

    def __init__(
        self,
        prompts: Iterable[Any] | Mapping[Any, Any] = (),
        *,
        max_new_tokens: int | None = None,
        end_id: int | None = None,
        pad_id: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> None:
        self.prompts = {
            request: as_tokens(prompt, f"the prompt of {describe(request)}")
            for request, prompt in by_request(prompts).items()
        }
        self.max_new_tokens = as_optional_integer("max_new_tokens", max_new_tokens, 0)
        self.end_id = as_optional_integer("end_id", end_id)
        self.pad_id = as_optional_integer("pad_id", pad_id)
        self.temperature = as_real("temperature", temperature)
        self.top_k = as_integer("top_k", top_k, 0)
        self.top_p = as_real("top_p", top_p, 1)
        self.meta = {}
        self._outputs: dict[Key, Output] = {}
        self._stated_width = self._added_width = 1

    @property
    def beam_width(self) -> int:
        """As it was set, or as many beams as were added if that is more."""
        return max(self._stated_width, self._added_width)

    @beam_width.setter
    def beam_width(self, width: int) -> None:
        self._stated_width = as_integer("beam_width", width, 1)

    @property
    def scored(self) -> bool:
        """Whether this is a model's scoring of another run's tokens, as `score` makes."""
        return bool(self.meta.get("scored"))

    def blank(self, **changes: Any) -> "Run":
        """An empty run with the same prompts, settings and `beam_width`, but for `changes`."""
        options = {name: getattr(self, name) for name in ("prompts", *SETTINGS, "beam_width")}
        if unknown := changes.keys() - options.keys():
            raise TypeError(f"a run has no setting {min(unknown)!r}, only {', '.join(options)}")
        options |= changes
        width = options.pop("beam_width")
        run = Run(**options)
        run.beam_width = width
        return run

    def add(
        self,
        request: RequestId,
        tokens: Any,
        *,
        beam: int = 0,
        log_probs: object = None,
        cum_log_prob: object = None,
        logits: object = None,
        context_logits: object = None,
        includes_prompt: bool = False,
        cumulative: bool = False,
    ) -> None:
        """Copies a response and appends it to `beam`; a `cumulative` one replaces the earlier ones.

        `logits` has a row for each new token and stays on its device, and `context_logits` a row
        for each token of the prompt. `log_probs` are the new tokens' and `cum_log_prob` the sum so
        far, before temperature. With `includes_prompt`, `tokens` starts with an echo of the prompt.
        A wrong response is kept for `verify` to report.
        """
        key = (as_request(request), as_integer("beam", beam, 0))
        new = as_tokens(tokens)
        total = None if cum_log_prob is None else _as_sum(cum_log_prob)
        prompt = self.prompts.get(key[0], []) if includes_prompt else []
        output = self._outputs.get(key) or Output([])
        fields = {"log_probs": log_probs, "logits": logits, "context_logits": context_logits}
        output._receive(new[len(prompt) :], total, fields, cumulative, self.max_new_tokens)
        if slip := prompt_slip(prompt, new[: len(prompt)], "the echo of the prompt"):
            output._slips.setdefault("prompt", slip)
        self._put(key, output)

    def prompt_for(self, n: int) -> tuple[RequestId, list[int]]:
        """The request and prompt at place `n`, counting round and round through the prompts."""
        if not self.prompts:
            raise ValueError("this run has no prompts")
        request = list(self.prompts)[as_integer("n", n) % len(self.prompts)]
        return request, list(self.prompts[request])

    def __getitem__(self, key: RequestId | Key) -> Output:
        request, beam = key if isinstance(key, tuple) else (key, 0)
        try:
            return self._outputs[request, beam]
        except KeyError:
            raise KeyError(f"this run has no output for {describe(request, beam)}") from None

    def __contains__(self, key: RequestId | Key) -> bool:
        return (key if isinstance(key, tuple) else (key, 0)) in self._outputs

    def __iter__(self) -> Iterator[Key]:
        return iter(self._outputs)

    def __repr__(self) -> str:
        return (
            f"<Run: {len(self.prompts)} prompts, {len(self._outputs)} outputs, "
            f"beam_width={self.beam_width}{', scored' if self.scored else ''}>"
        )

    @staticmethod
    def load(
        path: PathLike,
        *,
        inputs: PathLike | None = None,
        pad_id: int | None = None,
        end_id: int | None = None,
    ) -> "Run":
        """Maps a folder that `save` wrote, or TensorRT-LLM's tokens file and those beside it.

        TensorRT-LLM's files need `inputs`, its prompts file, and `pad_id`; there an output ends
        with its first `end_id`. Broken or inconsistent files are a `FormatError`.
        """
        pad_id = as_optional_integer("pad_id", pad_id)
        end_id = as_optional_integer("end_id", end_id)
        return read_run(Run, Path(path), None if inputs is None else Path(inputs), pad_id, end_id)

    def save(self, folder: PathLike) -> None:
        """Writes the run into `folder`, whole or not at all. Other files there are kept."""
        write_run(self, Path(folder))

    def _put(self, key: Key, output: Output) -> None:
        self._outputs[key] = output
        self._added_width = max(self._added_width, key[1] + 1)

    @property
    def _is_search(self) -> bool:
        return self.beam_width > 1 and self.temperature == 0

    @property
    def _holds_copies(self) -> bool:
        """Whether the beams past 0 are copies of a greedy output, and not a search."""
        if self._stated_width > 1 or not self._is_search:
            return False
        return all(r in self and self[r, beam].tokens == self[r].tokens for r, beam in self)

    def _without_copies(self) -> "Run":
        if not self._holds_copies:
            return self
        single = self.blank(beam_width=1)
        single.meta = dict(self.meta)
        single._outputs = {key: self[key] for key in self if key[1] == 0}
        return single


def by_request(prompts: Iterable[Any] | Mapping[Any, Any]) -> dict[RequestId, Any]:
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string")
    pairs = prompts.items() if isinstance(prompts, Mapping) else enumerate(prompts)
    found = {as_request(request): prompt for request, prompt in pairs}
    if any(isinstance(p, int) or getattr(p, "ndim", None) == 0 for p in found.values()):
        raise TypeError("prompts must be a list of prompts, each a list of ids: [[1, 2], [3]]")
    return found


def _as_sum(given: object) -> float:
    total = as_numbers("cum_log_prob", given)
    if total.size != 1:
        raise ValueError(f"cum_log_prob must be one beam's sum, not of shape {total.shape}")
    return float(item(total))


def prompt_slip(expected: list[int], actual: list[int], what: str) -> Slip | None:
    if expected == actual:
        return None
    at = shared_prefix(expected, actual)
    return Slip(f"{what} differs at token {at}", None, token_at(expected, at), token_at(actual, at))
