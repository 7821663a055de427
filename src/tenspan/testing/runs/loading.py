"""Reading a run from a folder, or from TensorRT-LLM's files."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tenspan._core.errors import CopyRefusedError, FormatError
from tenspan.interop.values import on_host
from tenspan.io.files import load
from tenspan.tensor import Tensor
from tenspan.testing.runs import layout
from tenspan.testing.runs.meta_file import Index, read_meta, stated_index
from tenspan.testing.runs.output import Output
from tenspan.testing.runs.values import describe
from tenspan.testing.tokens import prompt_lengths

if TYPE_CHECKING:
    from tenspan.testing.runs.run import Run


def read_run(
    make: Callable[..., "Run"],
    path: Path,
    inputs: Path | None,
    pad_id: int | None,
    end_ids: tuple[int, ...],
) -> "Run":
    files = _locate(path, inputs)
    meta_file = path / layout.META
    # Read first: a later format may have other files.
    stored = read_meta(meta_file) if os.path.lexists(meta_file) else None
    if path.is_dir() and not files[layout.OUTPUT_TOKENS].exists():
        raise FormatError(
            f"{path} has no output_tokens.npy, so it holds no run: pass a folder that Run.save or "
            "`tenspan record` wrote, or TensorRT-LLM's tokens file"
        )
    prompts = _token_array(files[layout.INPUT_TOKENS])
    sequences = _token_array(files[layout.OUTPUT_TOKENS])
    if stored is not None:
        index = stated_index(meta_file, stored, prompts, sequences)
    elif pad_id is None:
        raise (FormatError if path.is_dir() else ValueError)(
            f"{path} comes without {layout.META}, so the prompts' lengths are unknown: "
            "pass pad_id (--pad-id)"
        )
    else:
        index = _inferred_index(files, prompts, sequences, pad_id, end_ids)

    given = {"pad_id": pad_id, "end_id": end_ids or None}
    settings = index.settings | {name: id_ for name, id_ in given.items() if id_ is not None}
    cut = zip(index.requests, prompts, index.input_lengths, strict=True)
    try:
        run = make({request: row[:length].tolist() for request, row, length in cut}, **settings)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{meta_file}: {error}") from None
    run.beam_width = 1 if index.beams_are_copies else index.beam_width
    run.meta = index.meta
    _fill(run, index, sequences, files)
    run.may_have_lost_values = "scored" in index.meta and not any(
        files[name].exists() for name in layout.VALUE_FILES
    )
    return run


def _locate(path: Path, inputs: Path | None) -> dict[str, Path]:
    for given in (path, inputs):
        if given is not None and not given.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(given))
    if path.is_dir():
        files = {Path(name).stem: path / name for name in layout.ARRAY_FILES}
        if inputs is not None and not (path / layout.META).exists():
            files[layout.INPUT_TOKENS] = inputs
        return files
    if path.suffix != ".npy":
        raise FormatError(f"{path} is neither a run's folder nor TensorRT-LLM's .npy tokens file")
    if inputs is None:
        raise ValueError(
            f"{path} is a lone tokens file, as TensorRT-LLM writes: pass its prompts file as "
            "inputs (--inputs) and pad_id (--pad-id), or pass a run's folder"
        )
    beside = {name: path.with_name(f"{path.stem}_{name}.npy") for name in layout.VALUE_FILES}
    return {layout.INPUT_TOKENS: inputs, layout.OUTPUT_TOKENS: path, **beside}


def _mapped(path: Path) -> Tensor:
    try:
        t = load(path, mmap=True)
    except CopyRefusedError:
        t = load(path)
    if not isinstance(t, Tensor):
        raise FormatError(f"{path} is an archive of arrays, not the one array that its name says")
    return t


def _token_array(path: Path) -> np.ndarray:
    if not path.exists():
        raise FormatError(f"{path} is missing: a run needs both its prompts and its outputs")
    tokens = on_host(_mapped(path))
    if tokens.dtype.kind not in "iu" or tokens.ndim != 2:
        raise FormatError(
            f"{path} holds {tokens.dtype} of shape {tokens.shape}, not a matrix of token ids"
        )
    return tokens


def _inferred_index(
    files: dict[str, Path],
    prompts: np.ndarray,
    sequences: np.ndarray,
    pad_id: int,
    end_ids: tuple[int, ...],
) -> Index:
    count, most = len(prompts), sequences.shape[1] - prompts.shape[1]
    # Rows of no columns take no bytes, so a tiny file could claim billions.
    if not count or not sequences.size or len(sequences) % count or most < 0:
        raise FormatError(
            f"{files[layout.OUTPUT_TOKENS]} has shape {sequences.shape}, which cannot be the "
            f"outputs for {files[layout.INPUT_TOKENS]}, of shape {prompts.shape}"
        )
    width, inputs = len(sequences) // count, prompt_lengths(prompts, pad_id)

    def length(new: list[int]) -> int:
        return next((n for n, token in enumerate(new, 1) if token in end_ids), most)

    outputs: list[list[int | None]] = [
        [length(row[used : used + most].tolist()) for row in beams]
        for used, beams in zip(inputs, sequences.reshape(count, width, -1), strict=True)
    ]
    return Index(list(range(count)), inputs, outputs, width, {"max_new_tokens": most}, {})


def _values(path: Path, exact: tuple[int, ...], least: tuple[int, ...], why: str) -> Tensor | None:
    """The file's floats, if it exists: the first axes are `exact`, the others at `least` these."""
    if not os.path.lexists(path):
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


def _fill(run: "Run", index: Index, sequences: np.ndarray, files: dict[str, Path]) -> None:
    beams = (len(index.requests), index.beam_width)
    longest = max((n or 0 for row in index.output_lengths for n in row), default=0)
    log_probs = _values(
        files[layout.LOG_PROBS], beams, (sequences.shape[1],), "requests, beams, positions"
    )
    sums = _values(files[layout.CUM_LOG_PROBS], beams, (), "requests, beams")
    logits = _values(
        files[layout.GENERATION_LOGITS], beams, (longest, 1), "requests, beams, steps, vocabulary"
    )
    context = _values(
        files[layout.CONTEXT_LOGITS], (sum(index.input_lengths),), (1,), "prompt tokens, vocabulary"
    )
    start = 0
    for row, (request, prompt) in enumerate(run.prompts.items()):
        used = len(prompt)
        for beam, length in enumerate(index.output_lengths[row]):
            if length is None:
                continue
            sequence = sequences[row * index.beam_width + beam, : used + length].tolist()
            if sequence[:used] != prompt:
                raise FormatError(
                    f"{files[layout.OUTPUT_TOKENS]}: {describe(request, beam)} does not start with "
                    f"its prompt in {files[layout.INPUT_TOKENS]}; are they from the same run?"
                )
            output = Output(
                sequence[used:],
                None if sums is None else sums[row, beam].item(),
                log_probs=None if log_probs is None else log_probs[row, beam, used : used + length],
                logits=None if logits is None else logits[row, beam, :length],
                context_logits=None if context is None else context[start : start + used],
            )
            run._put((request, beam), output)
        start += used
