"""`weights`: going through two checkpoints, a weight at a time."""

import collections
import functools
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tenspan.io.gguf import is_gguf
from tenspan.io.opened import OpenFile
from tenspan.memory.pools import trim
from tenspan.testing.conversion import judging
from tenspan.testing.conversion.causes import Causes
from tenspan.testing.conversion.checkpoints import HuggingFace
from tenspan.testing.conversion.ggufs import Gguf
from tenspan.testing.conversion.pairing import Pair, Pairing, paired
from tenspan.testing.conversion.stored import BrokenWeightError, Checkpoint
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.limits import as_slack
from tenspan.testing.diffing.names import Selection, listed
from tenspan.testing.diffing.result import Diff
from tenspan.testing.reference.loading import checkpoint_folder

_NUMBER = re.compile(r"[0-9]+")
_REPLAY = "run the converted model, and check its activations with tenspan replay"


def weights(
    original: str | os.PathLike[str],
    converted: str | os.PathLike[str],
    *,
    slack: float = 1,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_pickle: bool = False,
    progress: Callable[[int, int, str], object] | None = None,
) -> Diff:
    """Checks that `converted` holds the weights of `original`, as nearly as its format allows.

    Each is a checkpoint's folder or file, or a Hugging Face name. `converted` may be GGUF, FP8 with
    scales for blocks, compressed-tensors, or plain. The result is a `Diff` under the original's
    names, whose tensors are ranked by `noise_ratio`: their error over what rounding explains.

    `slack` multiplies the limits, and the globs of `only` and `exclude` select weights by either
    name. `allow_pickle` opens a `pytorch_model.bin`. `progress(done, total, name)` is called before
    each weight.
    """
    slack, selection = as_slack(slack), Selection.of(only, exclude)
    ours, theirs = _opened(original, allow_pickle), _opened(converted, allow_pickle)
    pairing = paired(ours, theirs)
    pairs = [pair for pair in pairing.pairs if selection.holds([pair.name, pair.converted_name])]
    for glob in selection.only.idle([*ours.names, *theirs.names]):
        raise ValueError(f"--only {glob} matches no weight; tenspan show lists their names")
    causes, tensors = Causes(isinstance(theirs, HuggingFace), slack), []
    with np.errstate(all="ignore"):
        for done, pair in enumerate(pairs):
            if progress is not None:
                progress(done, len(pairs), pair.name)
            tensors.append(_judged(pair, ours, causes, slack))
            trim("cpu")  # Weights of many sizes would pile up in the pool.
        tensors = list(causes.explained(tensors))
    for names, problem in (
        (pairing.missing, "missing from the converted checkpoint"),
        (pairing.extra, "not in the original"),
    ):
        tensors += [TensorDiff(n, problem=problem) for n in names if selection.holds([n])]
    whole, row, column = (f"{slack * factor:g}" for factor in judging.FACTORS)
    found = Diff(
        ours.label,
        theirs.label,
        f"{whole}, {row} and {column} times the rounding of each weight's format",
        tuple(tensors),
        ("the two are the same checkpoint",) * os.path.samefile(ours.label, theirs.label),
        unmatched=tuple(n for n in pairing.unnamed + pairing.ignored if selection.holds([n])),
        is_ranked=True,
    )
    found = _with_doubts(found, pairing, theirs)
    return replace(found, tensors=tuple(sorted(found.tensors, key=_rank)))


def _opened(source: str | os.PathLike[str], allow_pickle: bool) -> Checkpoint:
    path = Path(source) if os.path.exists(source) else checkpoint_folder(os.fspath(source))
    return (
        Gguf(path)
        if path.is_file() and is_gguf(OpenFile(path))
        else HuggingFace(path, allow_pickle)
    )


def _judged(pair: Pair, original: Checkpoint, causes: Causes, slack: float) -> TensorDiff:
    try:
        values = original.read(pair.source).values
    except BrokenWeightError as error:
        raise ValueError(f"{original.label}: {pair.source}: {error}") from error
    try:
        weight = pair.read()
    except BrokenWeightError as error:
        return TensorDiff(pair.name, pair.converted_name, problem=str(error))
    expected = values if pair.arranged is None else np.ascontiguousarray(pair.arranged(values))
    if pair.has_vocabulary and weight.values.shape[1:] == expected.shape[1:]:
        # A converter may pad the vocabulary.
        weight = replace(weight, values=weight.values[: len(expected)])
    mistakes = {hint: functools.partial(wrong, values) for hint, wrong in pair.mistakes.items()}
    tensor = judging.judged(pair.name, pair.converted_name, weight, expected, mistakes, slack)
    if not tensor.ok:
        causes.add(pair.name, weight, expected)
        if pair.is_tied:
            return replace(tensor, hint="the head is missing, so the embedding stands in for it")
    return tensor


def _rank(tensor: TensorDiff) -> tuple[int, float]:
    ratio = tensor.noise_ratio
    is_unmeasured = not tensor.ok if ratio is None else math.isnan(ratio)
    return ("fail", "inconclusive", "pass").index(tensor.verdict), (
        -math.inf if is_unmeasured else -(ratio or 0)
    )


def _with_doubts(found: Diff, pairing: Pairing, converted: Checkpoint) -> Diff:
    """A weight may differ on purpose, in a way that only running the model can check."""
    doubt, excused = None, set()
    matrices = [t for t in found.tensors if len(t.expected_shape or ()) > 1]
    failing = {t.name for t in found.tensors if not t.ok}
    changed = {t.name for t in found.tensors if t.expected_shape and not t.nonfinite_mismatches}
    if isinstance(converted, HuggingFace) and converted.is_rotated:
        doubt, excused = "its config says that the weights were rotated", failing & changed
    elif not pairing.is_known:
        kinds = collections.defaultdict(set)
        for tensor in found.tensors:
            kinds[_NUMBER.sub("", tensor.name)].add(tensor.name)
        if pairing.missing and pairing.extra:  # The converter may have split or joined them.
            changed.update(pairing.missing, pairing.extra)
        excused = {name for names in kinds.values() if names <= failing & changed for name in names}
        excused = excused if any(map(_NUMBER.search, excused)) else set()
        doubt = "tenspan does not know how llama.cpp rearranges the weights of this architecture"
    is_unexplained = all(not t.ok and t.hint is None for t in matrices) and len(matrices) > 2
    if is_unexplained and not excused:
        note = "every matrix differs, so these may be checkpoints of two different models"
        return replace(found, notes=(*found.notes, note))
    tensors = tuple(replace(t, is_doubtful=True) if t.name in excused else t for t in found.tensors)
    found = replace(found, tensors=tensors)
    if found.bad:
        return found
    if excused:
        return replace(found, doubt=doubt, remedy=_REPLAY)
    if failing:
        doubt = "channels were rescaled between layers, as AWQ and SmoothQuant do"
        return replace(found, doubt=doubt, remedy=_REPLAY)
    if unnamed := [name for name in pairing.unnamed if name in found.unmatched]:
        doubt = f"the gguf package has no name for {listed(unnamed)}, which went unchecked"
        return replace(found, doubt=doubt, remedy="upgrade gguf, or leave them out with --exclude")
    return found
