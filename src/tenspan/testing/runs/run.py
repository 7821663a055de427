"""`Run`: prompts, settings, and what was generated for them."""

import copy
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from tenspan.interop.values import item
from tenspan.testing.arguments import as_integer, as_optional_integer
from tenspan.testing.canaries import LENGTH_CANARIES
from tenspan.testing.runs.compacting import compact_output
from tenspan.testing.runs.folder import read_run, write_run
from tenspan.testing.runs.format1 import Options
from tenspan.testing.runs.output import Output, add_response
from tenspan.testing.runs.stored import StoredRun
from tenspan.testing.runs.values import (
    SETTINGS,
    Key,
    RequestId,
    as_end_ids,
    as_numbers,
    as_request,
    as_tokens,
    checked_settings,
    describe,
)

PathLike = str | os.PathLike[str]

_OWN_NOTES = (
    *("scored", "forced_tokens", "encoder_decoder", "experts", "transformers", "loaded_in"),
    *("full_context", "passed_end"),
    *LENGTH_CANARIES,
)


class Run:
    """An engine's outputs for some prompts. A golden is a `Run` too.

    `prompts` is a list of token lists, or a mapping to them from request ids (ints or strings).
    `run[request]` and `run[request, beam]` give an `Output`; iterating gives the pairs it holds.
    `meta` is saved with it, and may hold anything that JSON can.

    The settings, which are attributes too, say how the engine generates. `end_id` is one end token
    or several, and `end_ids` gives them all. An output ends after `max_new_tokens`, or with an end
    token unless `ignore_eos` is set. `pad_id` is the model's padding token. A `temperature` of 0
    means greedy decoding or a beam search; above 0, tokens are sampled within `top_k` and `top_p`.
    A search ranks beams by summed log-prob over length to the power `length_penalty`, which is None
    if it is not known.

    `may_have_lost_values` is true if the run was loaded from files that hold only tokens and do not
    say whether they once held more.
    """

    __module__ = "tenspan.testing"

    prompts: dict[RequestId, list[int]]
    max_new_tokens: int | None
    end_ids: tuple[int, ...]
    ignore_eos: bool
    pad_id: int | None
    temperature: float
    top_k: int
    top_p: float
    length_penalty: float | None
    may_have_lost_values: bool

    def __init__(
        self,
        prompts: Iterable[Any] | Mapping[Any, Any] = (),
        *,
        max_new_tokens: int | None = None,
        end_id: int | Iterable[int] | None = None,
        ignore_eos: bool = False,
        pad_id: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        length_penalty: float | None = None,
    ) -> None:
        self.prompts = {
            request: as_tokens(prompt, f"the prompt of {describe(request)}")
            for request, prompt in by_request(prompts).items()
        }
        settings = {
            "max_new_tokens": max_new_tokens,
            "end_id": end_id,
            "ignore_eos": ignore_eos,
            "pad_id": pad_id,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "length_penalty": length_penalty,
        }
        for name, value in checked_settings(settings).items():
            setattr(self, name, value)
        self._meta: dict[str, Any] = {}
        self.may_have_lost_values = False
        self._outputs: dict[Key, Output] = {}
        self._stated_width = self._added_width = 1

    @property
    def end_id(self) -> int | None:
        """The first of `end_ids`. Setting it, to one id or several, replaces them all."""
        return self.end_ids[0] if self.end_ids else None

    @end_id.setter
    def end_id(self, ids: int | Iterable[int] | None) -> None:
        self.end_ids = as_end_ids(ids)

    @property
    def meta(self) -> dict[str, Any]:
        """Your own notes. Assigning to it keeps what `record` and `score` noted for `verify`."""
        return self._meta

    @meta.setter
    def meta(self, notes: Mapping[str, Any]) -> None:
        kept = {name: self._meta[name] for name in _OWN_NOTES if name in self._meta}
        self._meta = kept | dict(notes)

    @property
    def outputs(self) -> Mapping[Key, Output]:
        """A read-only mapping from `(request, beam)` to each output."""
        return MappingProxyType(self._outputs)

    @property
    def is_search(self) -> bool:
        """Whether the settings are those of a beam search: several beams, and no temperature."""
        return self.beam_width > 1 and self.temperature == 0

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
        options = {"prompts": self.prompts, **self._settings(), "beam_width": self.beam_width}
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
        top_log_probs: object = None,
        cum_log_prob: object = None,
        logits: object = None,
        context_logits: object = None,
        includes_prompt: bool = False,
        cumulative: bool = False,
    ) -> None:
        """Copies a response and appends it to `beam`; a `cumulative` one replaces the earlier ones.

        `logits` has a row for each new token and stays on its device, and `context_logits` a row
        for each token of the prompt. `log_probs` are the new tokens' and `cum_log_prob` the sum so
        far, before temperature. `top_log_probs` has a mapping for each new token, from the ids of
        that step's best tokens to their log-probs. With `includes_prompt`, `tokens` starts with an
        echo of the prompt. A wrong response is kept for `verify` to report.
        """
        key = (as_request(request), as_integer("beam", beam, 0))
        new = as_tokens(tokens)
        total = None if cum_log_prob is None else _as_sum(cum_log_prob)
        prompt = self.prompts.get(key[0], []) if includes_prompt else []
        output = self._outputs.get(key) or Output([])
        fields = {"log_probs": log_probs, "logits": logits, "context_logits": context_logits}
        add_response(
            output,
            new,
            total,
            fields,
            top_log_probs,
            echoed_prompt=prompt,
            cumulative=cumulative,
            max_new_tokens=self.max_new_tokens,
        )
        self._put(key, output)

    def compact(self, *, noise: bool = True) -> "Run":
        """A copy that is small enough to commit, and gives the same verdicts.

        In place of each row of logits it keeps the best entries, which `top_log_probs` shows, and
        a summary of the others. It keeps the noise and the canaries too, unless `noise` is false.
        """
        run = self.blank()
        run.meta, run._stated_width = copy.deepcopy(self.meta), self._stated_width
        run.may_have_lost_values = self.may_have_lost_values
        for key, output in self._outputs.items():
            prompt = self.prompts.get(key[0], [])
            run._put(key, compact_output(output, prompt, self.end_ids, self.beam_width, noise))
        return run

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
        end_id: int | Iterable[int] | None = None,
    ) -> "Run":
        """Maps a folder that `save` wrote, or TensorRT-LLM's tokens file and those beside it.

        TensorRT-LLM's files need `inputs`, which is their prompts file, and a decoder's also need
        `pad_id`. There an output ends with its first `end_id`, which may be one id or several.
        Broken or inconsistent files raise `FormatError`.
        """
        pad_id = as_optional_integer("pad_id", pad_id)
        end_ids = as_end_ids(end_id)
        stored = read_run(
            Path(path), Options(None if inputs is None else Path(inputs), pad_id, end_ids)
        )
        given: dict[str, Any] = {"pad_id": pad_id, "end_id": end_ids or None}
        run = Run(**stored.settings | {name: id_ for name, id_ in given.items() if id_ is not None})
        run.prompts, run.meta = stored.prompts, stored.meta
        run.may_have_lost_values = stored.may_have_lost_values
        run.beam_width = 1 if stored.beams_are_copies else stored.beam_width
        for key, output in stored.outputs.items():
            run._put(key, output)
        return run

    def save(self, folder: PathLike) -> None:
        """Writes the run as `run.safetensors` in `folder`, whole or not at all.

        It replaces a run that is there, of either format, and never changes any other file.
        """
        checked = self.blank()  # The settings are attributes, so they may have been changed.
        stored = StoredRun(
            checked.prompts,
            self._outputs,
            checked._settings(),
            self.beam_width,
            _holds_copies(self),
            self.meta,
        )
        write_run(stored, Path(folder))

    def _put(self, key: Key, output: Output) -> None:
        self._outputs[key] = output
        self._added_width = max(self._added_width, key[1] + 1)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS} | {"end_id": self.end_ids}


def stop_length(run: Run, tokens: list[int]) -> int | None:
    """How many tokens the run's settings give an output that starts with `tokens`.

    That is up to its first end token, or `max_new_tokens`. It is None if neither sets a length.
    """
    ends = () if run.ignore_eos else run.end_ids
    limited = tokens[: run.max_new_tokens]
    return next((n for n, token in enumerate(limited, 1) if token in ends), run.max_new_tokens)


def fills_context(golden: Run, prompt: list[int], tokens: list[int]) -> bool:
    """Whether the golden's model has no room for a token after these."""
    start = 1 if golden.meta.get("encoder_decoder") else len(prompt)  # A decoder has its own.
    return bool(start + len(tokens) >= golden.meta.get("full_context", math.inf))


def is_from_reference(golden: Run) -> bool:
    """Whether `record` or `score` made it, and not an engine."""
    return golden.scored or "transformers" in golden.meta


def _holds_copies(run: Run) -> bool:
    """Whether the beams past 0 are copies of a greedy output, and not a search."""
    if run._stated_width > 1 or not run.is_search:
        return False
    return all(r in run and run[r, beam].tokens == run[r].tokens for r, beam in run)


def without_copies(run: Run) -> Run:
    """The run itself, or only its beam 0 if the other beams are copies of a greedy output."""
    if not _holds_copies(run):
        return run
    single = run.blank(beam_width=1)
    single.meta = dict(run.meta)
    single._outputs = {key: run[key] for key in run if key[1] == 0}
    return single


def by_request(prompts: Iterable[Any] | Mapping[Any, Any]) -> dict[RequestId, Any]:
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string")
    # Iterating over these gives their keys or their columns, which could pass for prompts.
    if isinstance(prompts, Run):
        raise TypeError("prompts must be a list of prompts, not a Run: pass its `prompts`")
    if hasattr(prompts, "columns"):
        raise TypeError("prompts must be a list of prompts, not a table: pass one of its columns")
    pairs = prompts.items() if isinstance(prompts, Mapping) else enumerate(prompts)
    found = {as_request(request): _from_cell(prompt) for request, prompt in pairs}
    others = (prompt for prompt in found.values() if not isinstance(prompt, str))
    if any(isinstance(p, int) or getattr(p, "ndim", None) == 0 for p in others):
        raise TypeError("prompts must be a list of prompts, each a list of ids: [[1, 2], [3]]")
    return found


def _from_cell(prompt: Any) -> Any:
    """Arrow's text would be read as an array of bytes, and pandas keeps messages in an array."""
    if hasattr(prompt, "as_py"):
        return prompt.as_py()
    return prompt.tolist() if isinstance(prompt, np.ndarray) and prompt.dtype == object else prompt


def _as_sum(given: object) -> float:
    total = as_numbers("cum_log_prob", given)
    if total.size != 1:
        raise ValueError(f"cum_log_prob must be one beam's sum, not of shape {total.shape}")
    return float(item(total))
