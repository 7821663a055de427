"""Writing a run as a folder."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tenspan.interop.values import on_host
from tenspan.io.npy import write_header
from tenspan.tensor import Tensor
from tenspan.testing.runs import format1
from tenspan.testing.runs.folders import replacing_files
from tenspan.testing.runs.holdings import context_logits_of
from tenspan.testing.runs.stored import StoredRun, refuse_to_save, require_storable
from tenspan.testing.runs.values import Key, describe
from tenspan.testing.softmax import host_rows


def write_run(run: StoredRun, folder: Path) -> None:
    require_storable(run)
    meta = meta_text(run)
    with replacing_files(folder) as staged:
        try:
            for name, array in _small_arrays(run):
                np.save(staged / f"{name}.npy", array)
        except OverflowError:
            raise ValueError(
                "cannot save this run: a token, pad_id or end_id is past int64"
            ) from None
        _write_generation_logits(run, staged / "logits_generation.npy")
        _write_context_logits(run, staged / "logits_context.npy")
        (staged / format1.META).write_text(meta, encoding="utf-8")


def _places(run: StoredRun) -> Iterator[tuple[int, Key]]:
    """The row of the prompts, and the key, of each output."""
    for row, request in enumerate(run.prompts):
        for beam in range(run.beam_width):
            if (request, beam) in run.outputs:
                yield row, (request, beam)


def _longest_output(run: StoredRun) -> int:
    return max((len(run.outputs[key].tokens) for key in run.outputs), default=0)


def _small_arrays(run: StoredRun) -> Iterator[tuple[str, np.ndarray]]:
    count, width = len(run.prompts), run.beam_width
    longest_prompt = max(map(len, run.prompts.values()), default=0)
    total = longest_prompt + _longest_output(run)
    pad = run.settings["pad_id"] or 0
    prompts = np.full((count, longest_prompt), pad, np.int64)
    sequences = np.full((count, width, total), (*run.settings["end_id"], pad)[0], np.int64)
    log_probs, sums = np.zeros((count, width, total)), np.zeros((count, width))
    for row, prompt in enumerate(run.prompts.values()):
        prompts[row, : len(prompt)] = sequences[row, :, : len(prompt)] = prompt
    for row, (request, beam) in _places(run):
        output, used = run.outputs[request, beam], len(run.prompts[request])
        new = slice(used, used + len(output.tokens))
        sequences[row, beam, new] = output.tokens
        if output.log_probs is not None:
            log_probs[row, beam, new] = on_host(output.log_probs)
        if output.cum_log_prob is not None:
            sums[row, beam] = output.cum_log_prob

    yield "input_tokens", _narrowed(prompts, np.int32)
    yield "output_tokens", _narrowed(sequences.reshape(count * width, total), np.int32)
    if any(run.outputs[key].log_probs is not None for key in run.outputs):
        yield "log_probs", _narrowed(log_probs, np.float32)
    if any(run.outputs[key].cum_log_prob is not None for key in run.outputs):
        yield "cum_log_probs", _narrowed(sums, np.float32)


def _narrowed(array: np.ndarray, dtype: type) -> np.ndarray:
    """In TensorRT-LLM's dtype, unless that would change a value."""
    with np.errstate(over="ignore"):
        narrow: np.ndarray = array.astype(dtype)
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array


def _write_generation_logits(run: StoredRun, path: Path) -> None:
    steps = _longest_output(run)
    parts = [
        ((row * run.beam_width + key[1]) * steps, logits)
        for row, key in _places(run)
        if (logits := run.outputs[key].logits) is not None
    ]
    _write_rows(path, (len(run.prompts), run.beam_width, steps), parts)


def _write_context_logits(run: StoredRun, path: Path) -> None:
    parts, start = [], 0
    for request, prompt in run.prompts.items():
        held = [logits for _, logits in context_logits_of(run, request)]
        if len(held) > 1:
            refuse_to_save(f"the beams of {describe(request)} have different context_logits")
        parts += [(start, logits) for logits in held]
        start += len(prompt)
    _write_rows(path, (start,), parts)


def _write_rows(path: Path, leading: tuple[int, ...], parts: list[tuple[int, Tensor]]) -> None:
    """An array of zeros but for `parts`, each from its row on, written a piece at a time."""
    parts = [(first, logits) for first, logits in parts if len(logits)]
    widths = sorted({logits.shape[1] for _, logits in parts})
    if not widths:
        return
    if len(widths) > 1:
        refuse_to_save(f"some logits have {widths[0]} columns and others {widths[-1]}")
    dtype = _common_dtype(logits for _, logits in parts)
    row_bytes = widths[0] * dtype.itemsize
    with path.open("wb") as file:
        write_header(file, dtype, (*leading, widths[0]))
        origin = file.tell()
        for first, logits in parts:
            file.seek(origin + first * row_bytes)
            for _, rows in host_rows(logits):
                file.write(np.ascontiguousarray(rows, dtype).data)
        file.truncate(origin + math.prod(leading) * row_bytes)


def _common_dtype(tensors: Iterable[Tensor]) -> np.dtype:
    """NumPy's files cannot name bfloat16 or float8, which float32 holds exactly."""
    names = {t.dtype.name if t.dtype._in_numpy else "float32" for t in tensors}
    return np.result_type(np.float16, *names)


def meta_text(run: StoredRun) -> str:
    if taken := run.meta.keys() & format1.OWN_KEYS:
        raise ValueError(f"meta.json needs the key {min(taken)!r} for itself: rename it in meta")
    ends = run.settings["end_id"]
    beams = range(run.beam_width)
    entries = {
        "format": 1,
        **{
            name: v
            for name, v in run.settings.items()
            if name not in ("ignore_eos", "length_penalty") or (v is not None and v is not False)
        },
        "end_id": ends if len(ends) > 1 else (*ends, None)[0],
        "beam_width": run.beam_width,
        **({"beams_are_copies": True} if run.beams_are_copies else {}),
        "request_ids": list(run.prompts),
        "input_lengths": [len(prompt) for prompt in run.prompts.values()],
        "output_lengths": [
            [
                len(run.outputs[r, beam].tokens) if (r, beam) in run.outputs else None
                for beam in beams
            ]
            for r in run.prompts
        ],
    }
    entries |= run.meta | {"scored": bool(run.meta.get("scored"))}
    # A key a line, so that a change to a golden reads well in a diff.
    return "{\n " + ",\n ".join(_line(*entry) for entry in entries.items()) + "\n}\n"


def _line(key: str, value: object) -> str:
    try:
        return json.dumps({key: value}, allow_nan=False)[1:-1]
    except (TypeError, ValueError) as error:
        error.args = (f"cannot save meta[{key!r}]: {error}; store what JSON can hold",)
        raise
