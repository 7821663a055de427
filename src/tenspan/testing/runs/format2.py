"""Format 2: a whole run in one safetensors file, with the outputs joined end to end.

`docs/runs.md` specifies it. Each field is stored under its own name, so a new row in `FIELD_SPECS`
is saved and loaded with no change here. A name that the reader does not know is refused, because
ignoring a misspelt field would let a run pass without it.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import numpy as np

import tenspan.testing.runs.format2_tops as tops
from tenspan._core.dtype import DType, as_dtype, bfloat16
from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.io.json_objects import parse_object
from tenspan.io.opened import OpenFile, quoted
from tenspan.io.reading import map_tensor
from tenspan.io.safetensors import open_safetensors, write_safetensors
from tenspan.io.writing import Outgoing
from tenspan.ops.copy import converted
from tenspan.tensor import Tensor
from tenspan.testing.runs.holdings import context_logits_of, context_top_rows_of
from tenspan.testing.runs.output import FIELD_SPECS, Output, held_top_rows, set_tops, top_entries
from tenspan.testing.runs.stored import StoredRun, refuse_to_save
from tenspan.testing.runs.values import (
    SETTINGS,
    Key,
    RequestId,
    as_flag,
    as_requests,
    checked_settings,
    describe,
)

FORMAT = 2

_METADATA_KEY = "tenspan.run"
_DESCRIPTION_KEYS = ("format", *SETTINGS, "beams_are_copies", "request_ids", "meta")
_REQUIRED_TENSORS = ("prompt_lengths", "prompt_tokens", "output_lengths", "output_tokens")
_TENSORS = (*_REQUIRED_TENSORS, "cum_log_probs", *FIELD_SPECS, *tops.ENTRY_TENSORS)
_ABSENT = -1  # the length of an output that the run does not hold
_CONVERTED_ROWS = 64  # at a time, which bounds the memory that a change of dtype takes
_INTEGERS, _FLOATS = "integers", "floating-point numbers"
_CATEGORIES = {_INTEGERS: ("int", "uint"), _FLOATS: ("float",)}

_Name = TypeVar("_Name")


@dataclass(frozen=True)
class _Joined:
    """Tensors that are written one after another as a single tensor, without joining them first."""

    shape: tuple[int, ...]
    dtype: DType
    parts: list[Handle]

    def write(self, out: IO[bytes]) -> None:
        for part in self.parts:
            if part.dtype is self.dtype:
                _write(part, out)
                continue
            for start in range(0, len(part), _CONVERTED_ROWS):
                _write(converted(part[start : start + _CONVERTED_ROWS], "cpu", self.dtype), out)


def _write(t: Handle, out: IO[bytes]) -> None:
    Outgoing(t.shape, t.dtype, lambda: t, None).write(out)


class Writer:
    """Checks a run and lays out its file, so that a refusal comes before anything is written.

    The bytes depend only on the run's contents, and not on the order in which outputs were added.
    """

    def __init__(self, run: StoredRun) -> None:
        self._description = _description(run)
        grid = list(itertools.product(run.prompts, range(run.beam_width)))
        held = [run.outputs.get(key) for key in grid]
        outputs = [output for output in held if output is not None]
        shape = (len(run.prompts), run.beam_width)
        lengths = _integers(_ABSENT if output is None else len(output.tokens) for output in held)
        arrays = {
            "prompt_lengths": _integers(map(len, run.prompts.values())),
            "prompt_tokens": _integers(itertools.chain.from_iterable(run.prompts.values())),
            "output_lengths": lengths.reshape(shape),
            "output_tokens": _integers(itertools.chain.from_iterable(o.tokens for o in outputs)),
        }
        sums = [None if output is None else output.cum_log_prob for output in held]
        if any(total is not None for total in sums):
            filled = [0.0 if total is None else total for total in sums]
            arrays["cum_log_probs"] = np.array(filled, np.float64).reshape(shape)
        if entries := [each for each in map(top_entries, outputs) if each is not None]:
            arrays |= tops.entry_arrays(entries)
        is_full = all("logits" in output.fields for output in outputs if output.tokens)
        news = [held_top_rows(output) for output in outputs if output.tokens]
        arrays |= tops.top_rows_arrays("logits", news, is_full)
        served = dict.fromkeys(key[0] for key in grid if key in run.outputs)
        contexts = [context_top_rows_of(run, request) for request in served if run.prompts[request]]
        arrays |= tops.top_rows_arrays("context_logits", contexts, is_full)
        self._tensors = {
            name: _Joined(array.shape, as_dtype(array.dtype), [operand(array)])
            for name, array in arrays.items()
        }
        for name, spec in FIELD_SPECS.items():
            found = _context_logits(run) if spec.per_prompt else (getattr(o, name) for o in outputs)
            if parts := [part for part in found if part is not None and len(part)]:
                self._tensors[name] = _join(name, parts)

    def write(self, out: IO[bytes]) -> None:
        write_safetensors(out, self._tensors, {_METADATA_KEY: self._description})


def _description(run: StoredRun) -> str:
    meta: dict[str, Any] = {}
    for key, value in run.meta.items():
        try:
            meta |= json.loads(json.dumps({key: value}, allow_nan=False))
        except (TypeError, ValueError) as error:
            error.args = (f"cannot save meta[{key!r}]: {error}; store what JSON can hold",)
            raise
    return json.dumps(
        {
            "format": FORMAT,
            **run.settings,
            "beams_are_copies": run.beams_are_copies,
            "meta": meta,
            "request_ids": list(run.prompts),
        },
        separators=(",", ":"),
    )


def _integers(values: Iterable[int]) -> np.ndarray:
    """As int32, unless that would change a value."""
    try:
        wide = np.fromiter(values, np.int64)
    except OverflowError:
        raise ValueError("cannot save this run: a token is past int64") from None
    narrow = wide.astype(np.int32)
    return narrow if np.array_equal(narrow, wide) else wide


def _context_logits(run: StoredRun) -> Iterator[Tensor]:
    for request in run.prompts:
        held = context_logits_of(run, request)
        if len(held) > 1:
            refuse_to_save(f"the beams of {describe(request)} have different context_logits")
        yield from (logits for _, logits in held)


def _join(name: str, parts: list[Handle]) -> _Joined:
    row_shapes = sorted({part.shape[1:] for part in parts})
    if len(row_shapes) > 1:
        refuse_to_save(
            f"some {name} have {row_shapes[0][0]} columns and others {row_shapes[-1][0]}"
        )
    shape = (sum(map(len, parts)), *row_shapes[0])
    return _Joined(shape, _common_dtype({part.dtype for part in parts}), parts)


def _common_dtype(dtypes: set[DType]) -> DType:
    """A floating-point type of 16 bits or more that holds all of these exactly."""
    if dtypes == {bfloat16}:
        return bfloat16
    names = [dtype.name if dtype._in_numpy else "float32" for dtype in dtypes]
    return as_dtype(np.result_type(np.float16, *names))


def is_run(file: OpenFile) -> bool:
    """Whether the header marks it as a run, even a damaged one or one of a later format."""
    header_bytes = min(int.from_bytes(file.read(0, 8), "little"), 1 << 20)
    return f'"{_METADATA_KEY}"'.encode() in file.read(8, header_bytes)


def read(file: OpenFile) -> StoredRun:
    """The fields are read-only views of the mapped file."""
    contents = open_safetensors(file)
    if _METADATA_KEY not in contents.metadata:
        raise file.bad(f"its metadata has no {_METADATA_KEY!r}, so it holds no run")
    text = contents.metadata[_METADATA_KEY].encode()
    description = parse_object(file, text, f"{_METADATA_KEY!r} metadata")
    version = description.get("format")
    if type(version) is not int or version < FORMAT:
        raise file.bad(f'its {_METADATA_KEY!r} metadata needs "format": {FORMAT}')
    if version > FORMAT:
        raise file.bad(
            f"it has format {quoted(version)}, and this tenspan reads up to format {FORMAT}: "
            "upgrade tenspan"
        )
    tensors = {name: map_tensor(entry()) for name, entry in contents.entries.items()}
    try:
        _require_known("key", description, _DESCRIPTION_KEYS)
        _require_known("tensor", itertools.filterfalse(tops.is_top_rows_tensor, tensors), _TENSORS)
        return _split(description, tensors)
    except (TypeError, ValueError) as error:
        raise file.bad(str(error)) from None


def _require_known(what: str, names: Iterable[str], known: tuple[str, ...]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(
                f"it has the {what} {quoted(name)}, which is none of {', '.join(known)}: "
                "correct the name, or upgrade tenspan"
            )


def _split(description: dict[str, Any], tensors: dict[str, Tensor]) -> StoredRun:
    if absent := [name for name in _REQUIRED_TENSORS if name not in tensors]:
        raise ValueError(f"it lacks the tensor {absent[0]}")
    if not isinstance(meta := description.get("meta", {}), dict):
        raise TypeError(f"meta must be a JSON object, not {quoted(meta)}")
    prompt_lengths = _lengths(tensors, "prompt_lengths", {"requests": None}, 0)
    count = len(prompt_lengths)
    requests = as_requests(description.get("request_ids", list(range(count))), count)
    places, total = _places(dict(zip(requests, prompt_lengths, strict=True)))
    tokens = on_host(_checked(tensors, "prompt_tokens", {"prompt tokens": total}, _INTEGERS))
    prompts = {request: tokens[place].tolist() for request, place in places.items()}
    outputs = _outputs(tensors, prompts)
    return StoredRun(
        prompts,
        outputs,
        checked_settings({name: description[name] for name in SETTINGS if name in description}),
        beam_width=tensors["output_lengths"].shape[1],
        beams_are_copies=as_flag("beams_are_copies", description.get("beams_are_copies", False)),
        meta=meta,
    )


def _outputs(tensors: dict[str, Tensor], prompts: dict[RequestId, list[int]]) -> dict[Key, Output]:
    grid = _lengths(tensors, "output_lengths", {"requests": len(prompts), "beams": None}, _ABSENT)
    if not (width := tensors["output_lengths"].shape[1]):
        raise ValueError("output_lengths has no columns, but needs one for each beam")
    lengths = _by_key(prompts, grid)
    places, total = _places({key: n for key, n in lengths.items() if n != _ABSENT})
    tokens = on_host(_checked(tensors, "output_tokens", {"new tokens": total}, _INTEGERS))
    sums = {}
    if "cum_log_probs" in tensors:
        axes = {"requests": len(prompts), "beams": width}
        sums = _by_key(prompts, on_host(_checked(tensors, "cum_log_probs", axes)).tolist())

    # A request's beams share its prompt's rows, and a request without outputs has none.
    prompt_places, prompt_total = _places({request: len(prompts[request]) for request, _ in places})
    fields: dict[Key, dict[str, Tensor]] = {key: {} for key in places}
    for name, spec in FIELD_SPECS.items():
        if name not in tensors:
            continue
        rows = {"prompt tokens": prompt_total} if spec.per_prompt else {"new tokens": total}
        t = _checked(tensors, name, rows if spec.rank == 1 else {**rows, "columns": None})
        if 0 in t.shape[1:]:
            raise ValueError(f"{name} has no columns")
        for key, place in places.items():
            fields[key][name] = t[prompt_places[key[0]] if spec.per_prompt else place]
    outputs = {
        key: Output(tokens[place].tolist(), sums.get(key), **fields[key])
        for key, place in places.items()
    }

    arrays = {name: tops.as_array(name, t) for name, t in tensors.items() if "top_" in name}
    new = tops.top_rows_in("logits", arrays, total)
    context = tops.top_rows_in("context_logits", arrays, prompt_total)
    has_entries = not arrays.keys().isdisjoint(tops.ENTRY_TENSORS)
    entries = list(tops.split_entries(arrays, [*places.values()], total)) if has_entries else []
    for number, (key, place) in enumerate(places.items() if arrays else ()):
        held = {} if new is None else {"logits": new[place]}
        if context is not None:
            held["context_logits"] = context[prompt_places[key[0]]]
        set_tops(outputs[key], held, entries[number] if entries else None)
    return outputs


def _by_key(requests: Iterable[RequestId], grid: list[list[Any]]) -> dict[Key, Any]:
    rows = zip(requests, grid, strict=True)
    return {(request, beam): value for request, row in rows for beam, value in enumerate(row)}


def _places(lengths: dict[_Name, int]) -> tuple[dict[_Name, slice], int]:
    """Where each part lies when they are joined end to end, and their total length."""
    starts = [0, *itertools.accumulate(lengths.values())]
    return dict(zip(lengths, map(slice, starts, starts[1:]), strict=True)), starts[-1]


def _lengths(
    tensors: dict[str, Tensor], name: str, axes: Mapping[str, int | None], least: int
) -> list[Any]:
    lengths = on_host(_checked(tensors, name, axes, _INTEGERS))
    if lengths.size and (smallest := int(lengths.min())) < least:
        raise ValueError(f"each of {name} must be at least {least}, not {smallest}")
    return list(lengths.tolist())


def _checked(
    tensors: dict[str, Tensor], name: str, axes: Mapping[str, int | None], kind: str = _FLOATS
) -> Tensor:
    """The tensor, if it holds that kind of number and has these axes. None allows any length."""
    t = tensors[name]
    if t.dtype._category not in _CATEGORIES[kind] or t.dtype.bits < 8:
        raise ValueError(f"{name} holds {t.dtype}, not {kind} of 8 bits or more")
    if t.ndim != len(axes) or any(
        needed not in (None, found) for found, needed in zip(t.shape, axes.values(), strict=True)
    ):
        shape = ", ".join(axis if n is None else f"{n} {axis}" for axis, n in axes.items())
        raise ValueError(f"{name} has shape {quoted(t.shape)}, but needs ({shape})")
    return t
