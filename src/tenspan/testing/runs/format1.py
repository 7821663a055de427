"""Reading format 1, a folder of padded `.npy` files, and TensorRT-LLM's files, which it extends."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tenspan._core.errors import CopyRefusedError, FormatError
from tenspan.interop.values import on_host
from tenspan.io.files import load
from tenspan.io.json_objects import read_object
from tenspan.io.opened import OpenFile, quoted
from tenspan.tensor import Tensor
from tenspan.testing.arguments import as_integer
from tenspan.testing.runs.output import Output, through_end
from tenspan.testing.runs.stored import StoredRun
from tenspan.testing.runs.values import (
    SETTINGS,
    RequestId,
    as_flag,
    as_requests,
    checked_settings,
    describe,
    is_finite_number,
)
from tenspan.testing.tokens import prompt_lengths

META = "meta.json"
INPUT_TOKENS = "input_tokens.npy"
OUTPUT_TOKENS = "output_tokens.npy"
VALUE_KINDS = ("log_probs", "cum_log_probs", "logits_context", "logits_generation")
FILES = (OUTPUT_TOKENS, INPUT_TOKENS, META, *(f"{kind}.npy" for kind in VALUE_KINDS))

_REQUIRED_KEYS = ("format", "beam_width", "request_ids", "input_lengths", "output_lengths")
# The other settings were once free for `run.meta` to use, so they stay there.
_SETTING_KEYS = tuple(name for name in SETTINGS if name not in ("ignore_eos", "length_penalty"))
_OWN_KEYS = frozenset([*_REQUIRED_KEYS, *_SETTING_KEYS, "beams_are_copies"])


class Options(NamedTuple):
    """What the caller of `Run.load` says about files that do not describe themselves."""

    inputs: Path | None = None
    pad_id: int | None = None
    end_ids: tuple[int, ...] = ()


class _Files(NamedTuple):
    prompts: Path
    sequences: Path
    values: dict[str, Path]  # by kind, and only those that exist


class _Index(NamedTuple):
    """Where each output lies in the arrays."""

    requests: list[RequestId]
    input_lengths: list[int]
    output_lengths: list[list[int | None]]  # None for a beam that the run does not hold
    beam_width: int


def read_folder(folder: Path, options: Options) -> StoredRun:
    """A folder of format 1. Without `meta.json`, it is read as TensorRT-LLM's files are."""
    meta = read_meta(folder)
    prompts = options.inputs if meta is None and options.inputs else folder / INPUT_TOKENS
    files = _Files(prompts, folder / OUTPUT_TOKENS, _value_files(folder, ""))
    if meta is not None:
        return _read_described(folder / META, meta, files)
    if options.pad_id is None:
        raise FormatError(_needs_pad_id(folder))
    return _read_padded(files, options.pad_id, options.end_ids)


def read_trtllm(path: Path, options: Options) -> StoredRun:
    """TensorRT-LLM's tokens file, with the value files beside it."""
    if options.inputs is None:
        raise ValueError(
            f"{path} is a lone tokens file, as TensorRT-LLM writes: pass its prompts file as "
            "inputs (--inputs) and pad_id (--pad-id), or pass a run's folder"
        )
    if _mapped(options.inputs).ndim == 1:
        return _read_encoder_decoder(path, options.inputs, options.end_ids)
    if options.pad_id is None:
        raise ValueError(_needs_pad_id(path))
    files = _Files(options.inputs, path, _value_files(path.parent, f"{path.stem}_"))
    return _read_padded(files, options.pad_id, options.end_ids)


def _read_encoder_decoder(path: Path, inputs: Path, end_ids: tuple[int, ...]) -> StoredRun:
    """The prompts are joined end to end, and their lengths lie in a file beside them.

    Each row of outputs is the decoder's start token and the best beam, filled with end tokens.
    """
    lengths_file = inputs.with_name("input_lengths.npy")
    if not lengths_file.exists():
        raise FormatError(
            f"{inputs} is flat, as an encoder-decoder's prompts are, but {lengths_file.name} is "
            "not beside it"
        )
    tokens, lengths = _token_array(inputs, 1), _token_array(lengths_file, 1).tolist()
    if min(lengths, default=0) < 0 or sum(lengths) != len(tokens):
        raise FormatError(f"{lengths_file} does not divide up the {len(tokens)} tokens of {inputs}")
    sequences = _token_array(path)
    if len(sequences) != len(lengths) or not sequences.size or np.ptp(sequences[:, 0]):
        raise FormatError(
            f"{path} has shape {sequences.shape}, but needs a row for each of the {len(lengths)} "
            f"prompts in {inputs}, all beginning with the decoder's start token"
        )
    if not end_ids:
        raise ValueError(f"{path} is filled out with end tokens: pass end_id (--end-id)")
    prompts = [prompt.tolist() for prompt in np.split(tokens, np.cumsum(lengths)[:-1])]
    outputs = [Output(through_end(new, end_ids)) for new in sequences[:, 1:].tolist()]
    return StoredRun(
        dict(enumerate(prompts)),
        {(request, 0): output for request, output in enumerate(outputs)},
        {"max_new_tokens": sequences.shape[1] - 1},
        beam_width=1,
    )


def _needs_pad_id(path: Path) -> str:
    return (
        f"{path} comes without {META}, so the prompts' lengths are unknown: pass pad_id (--pad-id)"
    )


def _value_files(folder: Path, prefix: str) -> dict[str, Path]:
    paths = {kind: folder / f"{prefix}{kind}.npy" for kind in VALUE_KINDS}
    return {kind: path for kind, path in paths.items() if os.path.lexists(path)}


def read_meta(folder: Path) -> dict[str, Any] | None:
    if not os.path.lexists(path := folder / META):
        return None
    stored = read_object(OpenFile(path), "text")
    version = stored.get("format")
    if type(version) is not int or version < 1:
        raise FormatError(f'{path} does not describe a run: it has no whole "format" from 1 up')
    if version > 1:
        raise FormatError(
            f"{path} has format {quoted(version)}, and this tenspan reads only format 1 from a "
            f"{META}: correct it, or upgrade tenspan"
        )
    if absent := [key for key in _REQUIRED_KEYS if key not in stored]:
        raise FormatError(f"{path} lacks {', '.join(absent)}")
    return stored


def _read_described(path: Path, stored: dict[str, Any], files: _Files) -> StoredRun:
    prompts, sequences = _token_array(files.prompts), _token_array(files.sequences)
    try:
        index = _stated_index(stored, prompts, sequences)
        settings = checked_settings({key: stored[key] for key in _SETTING_KEYS if key in stored})
        are_copies = as_flag("beams_are_copies", stored.get("beams_are_copies", False))
        as_flag("scored", stored.get("scored", False))
    except (TypeError, ValueError) as error:
        raise FormatError(f"{path}: {error}") from None
    settings["ignore_eos"] = (
        stored.get("ignore_eos") is True or stored.get("stops_at_end_id") is False
    )
    if is_finite_number(stored.get("length_penalty")):
        settings["length_penalty"] = float(stored["length_penalty"])
    run = _cut(files, index, prompts, sequences, settings)
    run.beams_are_copies = are_copies
    run.meta = {key: value for key, value in stored.items() if key not in _OWN_KEYS}
    # Run.save listed no files, but always wrote "scored", which an engine has no reason to write.
    run.may_have_lost_values = "scored" in stored and not files.values
    return run


def _stated_index(stored: dict[str, Any], prompts: np.ndarray, sequences: np.ndarray) -> _Index:
    count, total = len(prompts), sequences.shape[1]

    def entries(name: str, value: object, needed: int, each: str) -> list[Any]:
        if not isinstance(value, list) or len(value) != needed:
            raise ValueError(f"{name} must be a list of {quoted(needed)}, one for each {each}")
        return value

    def per_request(key: str) -> list[Any]:
        return entries(key, stored[key], count, f"row of {INPUT_TOKENS}")

    def length(name: str, value: object, capacity: int, file: str) -> int:
        if (found := as_integer(f"each of {name}", value, 0)) > capacity:
            raise ValueError(
                f"{name} has {quoted(found)}, but {file} has room for {capacity} tokens"
            )
        return found

    width = as_integer("beam_width", stored["beam_width"], 1)
    requests = as_requests(per_request("request_ids"), count)
    if len(sequences) != count * width:
        raise ValueError(
            f"{count} requests with beam_width {quoted(width)} need {quoted(count * width)} "
            f"rows, but {OUTPUT_TOKENS} has {len(sequences)}"
        )
    inputs = [
        length("input_lengths", value, prompts.shape[1], INPUT_TOKENS)
        for value in per_request("input_lengths")
    ]
    outputs = [
        [
            None if n is None else length("output_lengths", n, total - used, OUTPUT_TOKENS)
            for n in entries("each row of output_lengths", row, width, "beam")
        ]
        for used, row in zip(inputs, per_request("output_lengths"), strict=True)
    ]
    return _Index(requests, inputs, outputs, width)


def _read_padded(files: _Files, pad_id: int, end_ids: tuple[int, ...]) -> StoredRun:
    """Finds the lengths from the padding and the end tokens."""
    prompts, sequences = _token_array(files.prompts), _token_array(files.sequences)
    count, max_new_tokens = len(prompts), sequences.shape[1] - prompts.shape[1]
    # Rows of no columns take no bytes, so a tiny file could claim billions.
    if not count or not sequences.size or len(sequences) % count or max_new_tokens < 0:
        raise FormatError(
            f"{files.sequences} has shape {sequences.shape}, which cannot be the "
            f"outputs for {files.prompts}, of shape {prompts.shape}"
        )
    width, inputs = len(sequences) // count, prompt_lengths(prompts, pad_id)
    outputs: list[list[int | None]] = [
        [len(through_end(row[used : used + max_new_tokens].tolist(), end_ids)) for row in beams]
        for used, beams in zip(inputs, sequences.reshape(count, width, -1), strict=True)
    ]
    index = _Index(list(range(count)), inputs, outputs, width)
    return _cut(files, index, prompts, sequences, {"max_new_tokens": max_new_tokens})


def _cut(
    files: _Files,
    index: _Index,
    prompts: np.ndarray,
    sequences: np.ndarray,
    settings: dict[str, Any],
) -> StoredRun:
    """Cuts each prompt and output from the padded arrays."""
    beams = (len(index.requests), index.beam_width)
    longest = max((n or 0 for row in index.output_lengths for n in row), default=0)
    file = files.values.get
    log_probs = _values(
        file("log_probs"), beams, (sequences.shape[1],), "requests, beams, positions"
    )
    sums = _values(file("cum_log_probs"), beams, (), "requests, beams")
    logits = _values(
        file("logits_generation"), beams, (longest, 1), "requests, beams, steps, vocabulary"
    )
    context = _values(
        file("logits_context"), (sum(index.input_lengths),), (1,), "prompt tokens, vocabulary"
    )
    run = StoredRun({}, {}, settings, index.beam_width)
    start = 0
    for row, (request, used) in enumerate(zip(index.requests, index.input_lengths, strict=True)):
        prompt = run.prompts[request] = prompts[row, :used].tolist()
        for beam, length in enumerate(index.output_lengths[row]):
            if length is None:
                continue
            sequence = sequences[row * index.beam_width + beam, : used + length].tolist()
            if sequence[:used] != prompt:
                raise FormatError(
                    f"{files.sequences}: {describe(request, beam)} does not start with "
                    f"its prompt in {files.prompts}; are they from the same run?"
                )
            run.outputs[request, beam] = Output(
                sequence[used:],
                None if sums is None else sums[row, beam].item(),
                log_probs=None if log_probs is None else log_probs[row, beam, used : used + length],
                logits=None if logits is None else logits[row, beam, :length],
                context_logits=None if context is None else context[start : start + used],
            )
        start += used
    return run


def _mapped(path: Path) -> Tensor:
    try:
        t = load(path, mmap=True)
    except CopyRefusedError:
        t = load(path)
    if not isinstance(t, Tensor):
        raise FormatError(f"{path} is an archive of arrays, not the one array that its name says")
    return t


def _token_array(path: Path, rank: int = 2) -> np.ndarray:
    if not path.exists():
        raise FormatError(f"{path} is missing: a run needs both its prompts and its outputs")
    tokens = on_host(_mapped(path))
    if tokens.dtype.kind not in "iu" or tokens.ndim != rank:
        wanted = "a matrix of token ids" if rank == 2 else "a list of integers"
        raise FormatError(f"{path} holds {tokens.dtype} of shape {tokens.shape}, not {wanted}")
    return tokens


def _values(
    path: Path | None, exact: tuple[int, ...], least: tuple[int, ...], why: str
) -> Tensor | None:
    """The file's floats. Its first axes must be `exact`, and the others at `least` these."""
    if path is None:
        return None
    t = _mapped(path)
    if t.dtype._category != "float":
        raise FormatError(f"{path} holds {t.dtype}, not floating-point numbers")
    rest = t.shape[len(exact) :]
    if (
        t.ndim != len(exact) + len(least)
        or t.shape[: len(exact)] != exact
        or any(length < needed for length, needed in zip(rest, least, strict=True))
    ):
        needed = ", ".join([*map(str, exact), *(f"{length} or more" for length in least)])
        raise FormatError(f"{path} has shape {t.shape}, but the tokens need ({needed}): {why}")
    return t
