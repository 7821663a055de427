"""Writing a run as a folder."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from tenspan.interop.values import on_host
from tenspan.io.npy import write_header
from tenspan.tensor import Tensor
from tenspan.testing.runs import layout
from tenspan.testing.runs.folders import replacing_files
from tenspan.testing.runs.holdings import VALUES, context_logits_of, lacking
from tenspan.testing.runs.meta_file import meta_text
from tenspan.testing.runs.output import response_faults, shape_faults
from tenspan.testing.runs.values import Key, describe
from tenspan.testing.softmax import host_rows

if TYPE_CHECKING:
    from tenspan.testing.runs.run import Run


def write_run(run: "Run", folder: Path, holds_copies: bool) -> None:
    _require_storable(run, holds_copies)
    meta = meta_text(run, holds_copies)
    with replacing_files(folder) as staged:
        try:
            for name, array in _small_arrays(run):
                np.save(staged / f"{name}.npy", array)
        except OverflowError:
            raise ValueError(
                "cannot save this run: a token, pad_id or end_id is past int64"
            ) from None
        _write_generation_logits(run, staged / f"{layout.GENERATION_LOGITS}.npy")
        _write_context_logits(run, staged / f"{layout.CONTEXT_LOGITS}.npy")
        (staged / layout.META).write_text(meta, encoding="utf-8")


def _refuse(obstacle: str) -> NoReturn:
    raise ValueError(
        f"cannot save this run, as a folder could not show that {obstacle}; "
        "verify reports it from the run in memory"
    )


def _require_storable(run: "Run", holds_copies: bool) -> None:
    """A fault that the files cannot hold would be gone when they are loaded, and pass."""
    may_rewrite = run.is_search and not holds_copies
    for key in run:
        if key[0] not in run.prompts:
            _refuse(f"{describe(key[0])} has no prompt")
        output = run[key]
        faults = [
            f for kind, f in response_faults(output).items() if kind != "stream" or not may_rewrite
        ]
        for fault in faults + shape_faults(output, len(run.prompts[key[0]])):
            _refuse(f"in {describe(*key)}, {fault.message}")
    for name in VALUES:
        held, without = lacking(run, list(run), name)
        if held and without:
            _refuse(f"{describe(*without[0])} lacks the {name} that others hold")


def _places(run: "Run") -> Iterator[tuple[int, Key]]:
    """The row of the prompts, and the key, of each output."""
    for row, request in enumerate(run.prompts):
        for beam in range(run.beam_width):
            if (request, beam) in run:
                yield row, (request, beam)


def _longest_output(run: "Run") -> int:
    return max((len(run[key].tokens) for key in run), default=0)


def _small_arrays(run: "Run") -> Iterator[tuple[str, np.ndarray]]:
    count, width = len(run.prompts), run.beam_width
    longest_prompt = max(map(len, run.prompts.values()), default=0)
    total = longest_prompt + _longest_output(run)
    pad = run.pad_id or 0
    prompts = np.full((count, longest_prompt), pad, np.int64)
    sequences = np.full((count, width, total), pad if run.end_id is None else run.end_id, np.int64)
    log_probs, sums = np.zeros((count, width, total)), np.zeros((count, width))
    for row, prompt in enumerate(run.prompts.values()):
        prompts[row, : len(prompt)] = sequences[row, :, : len(prompt)] = prompt
    for row, (request, beam) in _places(run):
        output, used = run[request, beam], len(run.prompts[request])
        new = slice(used, used + len(output.tokens))
        sequences[row, beam, new] = output.tokens
        if output.log_probs is not None:
            log_probs[row, beam, new] = on_host(output.log_probs)
        if output.cum_log_prob is not None:
            sums[row, beam] = output.cum_log_prob

    yield layout.INPUT_TOKENS, _narrowed(prompts, np.int32)
    yield layout.OUTPUT_TOKENS, _narrowed(sequences.reshape(count * width, total), np.int32)
    if any(run[key].log_probs is not None for key in run):
        yield layout.LOG_PROBS, _narrowed(log_probs, np.float32)
    if any(run[key].cum_log_prob is not None for key in run):
        yield layout.CUM_LOG_PROBS, _narrowed(sums, np.float32)


def _narrowed(array: np.ndarray, dtype: type) -> np.ndarray:
    """In TensorRT-LLM's dtype, unless that would change a value."""
    with np.errstate(over="ignore"):
        narrow: np.ndarray = array.astype(dtype)
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array


def _write_generation_logits(run: "Run", path: Path) -> None:
    steps = _longest_output(run)
    parts = [
        ((row * run.beam_width + key[1]) * steps, logits)
        for row, key in _places(run)
        if (logits := run[key].logits) is not None
    ]
    _write_rows(path, (len(run.prompts), run.beam_width, steps), parts)


def _write_context_logits(run: "Run", path: Path) -> None:
    parts, start = [], 0
    for request, prompt in run.prompts.items():
        held = [logits for _, logits in context_logits_of(run, request)]
        if len(held) > 1:
            _refuse(f"the beams of {describe(request)} have different context_logits")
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
        _refuse(f"some logits have {widths[0]} columns and others {widths[-1]}")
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
