"""`meta.json`: a run's settings, and where its outputs lie in the arrays beside it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tenspan._core.errors import FormatError
from tenspan.io.json_objects import read_object
from tenspan.io.opened import OpenFile, quoted
from tenspan.testing.arguments import as_integer
from tenspan.testing.runs import layout
from tenspan.testing.runs.values import SETTINGS, RequestId, as_request

if TYPE_CHECKING:
    from tenspan.testing.runs.run import Run

_OWN_KEYS = frozenset([*layout.LAYOUT_KEYS, layout.COPIES, *SETTINGS])


class Index(NamedTuple):
    """Where each output lies in the arrays."""

    requests: list[RequestId]
    input_lengths: list[int]
    output_lengths: list[list[int | None]]  # None for a beam that the run does not hold
    beam_width: int
    settings: dict[str, Any]
    meta: dict[str, Any]
    beams_are_copies: bool = False


def meta_text(run: "Run", holds_copies: bool) -> str:
    if taken := run.meta.keys() & _OWN_KEYS - {"length_penalty"}:
        raise ValueError(f"meta.json needs the key {min(taken)!r} for itself: rename it in meta")
    checked = run.blank()  # the settings are attributes, so anything may have been put there
    beams = range(run.beam_width)
    entries = {
        "format": layout.FORMAT,
        **{name: getattr(checked, name) for name in SETTINGS},
        **({"end_id": checked.end_ids} if len(checked.end_ids) > 1 else {}),
        "beam_width": run.beam_width,
        **({layout.COPIES: True} if holds_copies else {}),
        "request_ids": list(checked.prompts),
        "input_lengths": [len(prompt) for prompt in run.prompts.values()],
        "output_lengths": [
            [len(run[r, beam].tokens) if (r, beam) in run else None for beam in beams]
            for r in run.prompts
        ],
    }
    entries |= run.meta | {"scored": run.scored}
    # A key a line, so that a change to a golden reads well in a diff.
    return "{\n " + ",\n ".join(_line(*entry) for entry in entries.items()) + "\n}\n"


def _line(key: str, value: object) -> str:
    try:
        return json.dumps({key: value}, allow_nan=False)[1:-1]
    except (TypeError, ValueError) as error:
        error.args = (f"cannot save meta[{key!r}]: {error}; store what JSON can hold",)
        raise


def read_meta(path: Path) -> dict[str, Any]:
    stored = read_object(OpenFile(path), "text")
    version = stored.get("format")
    if type(version) is not int or version < 1:
        raise FormatError(f'{path} does not describe a run: it has no whole "format" from 1 up')
    if version > layout.FORMAT:
        raise FormatError(
            f"{path} has format {quoted(version)}, and this tenspan reads up to format "
            f"{layout.FORMAT}: upgrade tenspan"
        )
    if absent := [key for key in layout.LAYOUT_KEYS if key not in stored]:
        raise FormatError(f"{path} lacks {', '.join(absent)}")
    return stored


def stated_index(
    path: Path, stored: dict[str, Any], prompts: np.ndarray, sequences: np.ndarray
) -> Index:
    count, total = len(prompts), sequences.shape[1]

    def entries(name: str, value: object, needed: int, reason: str) -> list[Any]:
        if not isinstance(value, list) or len(value) != needed:
            raise ValueError(f"{name} must be a list of {quoted(needed)}, {reason}")
        return value

    def per_request(key: str) -> list[Any]:
        return entries(key, stored[key], count, "one for each row of input_tokens.npy")

    def length(name: str, value: object, room: int, file: str) -> int:
        if (found := as_integer(f"each of {name}", value, 0)) > room:
            raise ValueError(
                f"{name} has {quoted(found)}, but {file}.npy has room for {room} tokens"
            )
        return found

    try:
        width = as_integer("beam_width", stored["beam_width"], 1)
        requests = [as_request(request) for request in per_request("request_ids")]
        if len(set(requests)) != count:
            raise ValueError("request_ids names a request twice")
        if len(sequences) != count * width:
            raise ValueError(
                f"{count} requests with beam_width {quoted(width)} need {quoted(count * width)} "
                f"rows, but output_tokens.npy has {len(sequences)}"
            )
        inputs = [
            length("input_lengths", value, prompts.shape[1], layout.INPUT_TOKENS)
            for value in per_request("input_lengths")
        ]
        outputs = [
            [
                None
                if n is None
                else length("output_lengths", n, total - used, layout.OUTPUT_TOKENS)
                for n in entries("each row of output_lengths", row, width, "one for each beam")
            ]
            for used, row in zip(inputs, per_request("output_lengths"), strict=True)
        ]
        for key in ("scored", layout.COPIES):
            if not isinstance(stored.get(key, False), bool):
                raise TypeError(f"{key} must be true or false, not {quoted(stored[key])}")
    except (TypeError, ValueError) as error:
        raise FormatError(f"{path}: {error}") from None
    settings = {key: stored[key] for key in SETTINGS if key in stored}
    settings.setdefault("ignore_eos", stored.get("stops_at_end_id") is False)
    meta = {k: v for k, v in stored.items() if k not in _OWN_KEYS}
    if stored.get("length_penalty") is not None:
        meta["length_penalty"] = stored["length_penalty"]
    return Index(requests, inputs, outputs, width, settings, meta, stored.get(layout.COPIES, False))
