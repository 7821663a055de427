"""Measuring, for each row of a golden, the noise of the twins and the errors of the canaries."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tenspan.testing.canaries import CANARIES, TEMPERATURE
from tenspan.testing.precisions import Precision, as_precisions
from tenspan.testing.reference.batches import batch_logits
from tenspan.testing.reference.libraries import import_torch
from tenspan.testing.reference.model import Reference
from tenspan.testing.reference.progress import Progress, tracked
from tenspan.testing.runs import (
    CANARY,
    NEW_ROWS,
    PROMPT_ROWS,
    TWIN,
    Key,
    Run,
    TopRows,
    new_top_rows,
    prompt_top_rows,
    set_tops,
)

DEFAULT_PRECISIONS = ("bf16", "fp16")

_BATCH_TOKENS = 384  # Rounding the weights costs as much as a pass over about a hundred tokens.
_ROWS_AT_ONCE = 32
_MODEL_ERRORS = RuntimeError, TypeError, ValueError, LookupError, AssertionError


class Wanted(NamedTuple):
    """The precisions to calibrate for, and whether the caller named them."""

    precisions: Sequence[Precision] = ()
    is_named: bool = False
    has_eager_twin: bool = True
    canaries: Collection[str] = CANARIES


class _Sequence(NamedTuple):
    key: Key
    prompt: list[int]
    tokens: list[int]
    tops: dict[str, TopRows]  # By field.


@dataclasses.dataclass
class _Seen:
    """What the passes show of the model."""

    has_experts: bool = False
    # The error of each twin or canary that cannot run, by its array's name. The rest still hold.
    failed: dict[str, str] = dataclasses.field(default_factory=dict)


# For one sequence, by field, some log-probs of the first kept tokens of each row.
_Fields = dict[str, np.ndarray]
_Values = list[_Fields]
# For one sequence, by field, the arrays of errors under their names in `TopRows`.
_Errors = dict[str, dict[str, np.ndarray]]


def wanted_precisions(names: str | Iterable[str], reference: Reference | None) -> Wanted:
    """The default gives way where no twin can run, but a precision that was asked for does not."""
    precisions, is_named = as_precisions(names), names is not DEFAULT_PRECISIONS
    if reference is None or not reference.is_unrounded:
        if precisions and is_named:
            raise ValueError(
                "precisions needs an unquantised Hugging Face model in float32, whose rounding "
                "can be simulated: pass one, or precisions=()"
            )
        return Wanted()
    return Wanted(precisions, is_named)


def calibrate(reference: Reference, golden: Run, wanted: Wanted, progress: Progress | None) -> None:
    """Gives each output of `golden` its top rows, with the noise of these precisions."""
    if not wanted.precisions:
        return
    # An empty output may still have the rows of its prompt.
    sequences = [each for key in golden if (each := _sequence(golden, key)).tops]
    errors: dict[Key, _Errors] = {}
    seen = _Seen()
    try:
        for batch in tracked(list(_batches(reference, sequences)), lambda _: "noise", progress):
            measured = _errors(reference, batch, wanted, seen)
            errors |= {sequence.key: own for sequence, own in zip(batch, measured, strict=True)}
    except _MODEL_ERRORS as error:
        if _is_out_of_memory(error):
            error.add_note("The twins need more memory: free some, or pass precisions=().")
            raise
        if wanted.is_named:
            names = [name.removeprefix(TWIN) for name in seen.failed if name.startswith(TWIN)]
            raise ValueError(
                f"a twin of this model cannot run ({error}): "
                + "".join(f"leave out {name}, or " for name in names)
                + "pass precisions=() for a golden without noise"
            ) from error
        # A model with kernels of its own may not run in another dtype. Its golden is still right.
        message = f"the golden has no noise, because a twin of this model cannot run: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return

    if seen.has_experts:
        golden.meta["experts"] = True
    unusable = {
        name
        for own in errors.values()
        for name, array in own.get("logits", {}).items()
        if name.startswith(TWIN) and not np.isfinite(array).all(-1).any(-1).all()
    }
    for name in sorted(name.removeprefix(TWIN) for name in unusable):
        message = f"the golden has no noise for {name}, in which this model overflows"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    for name, cause in seen.failed.items():
        lack = f"{name.removeprefix(CANARY)} canary"
        if name.startswith(TWIN):
            lack = f"noise for {name.removeprefix(TWIN)}"
        message = f"the golden has no {lack}, because this model cannot run it: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        unusable.add(name)
    for key, _, _, tops in sequences:
        kept = {
            field: {n: a.astype(ml_dtypes.bfloat16) for n, a in own.items() if n not in unusable}
            for field, own in errors[key].items()
        }
        set_tops(golden[key], {f: TopRows({**rows.arrays, **kept[f]}) for f, rows in tops.items()})


def _is_out_of_memory(error: Exception) -> bool:
    """torch has a class for the GPU's error, and only a message for the host's."""
    return isinstance(error, import_torch().cuda.OutOfMemoryError) or "allocate" in str(error)


def _sequence(golden: Run, key: Key) -> _Sequence:
    output = golden[key]
    has_context = key[1] == 0 or (key[0], 0) not in golden
    tops = {
        "logits": new_top_rows(output, golden.end_ids, golden.beam_width)
        if output.tokens
        else None,
        "context_logits": prompt_top_rows(output) if has_context else None,
    }
    held = {field: rows for field, rows in tops.items() if rows is not None}
    return _Sequence(key, golden.prompts[key[0]], output.tokens, held)


def _batches(reference: Reference, sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
    def length(sequence: _Sequence) -> int:
        return len(sequence.prompt) + len(sequence.tokens)

    batch: list[_Sequence] = []
    for sequence in sorted(sequences, key=length):
        is_full = (len(batch) + 1) * length(sequence) > _BATCH_TOKENS
        # Padding would change the frequencies of a model that scales them by the length.
        if batch and (is_full or reference.depends_on_length(length(sequence))):
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch


def _errors(
    reference: Reference, batch: list[_Sequence], wanted: Wanted, seen: _Seen
) -> list[_Errors]:
    from tenspan.testing.reference.planting import UNROUNDED, canary_passes
    from tenspan.testing.reference.twins import Twin

    sequences = [(sequence.prompt, sequence.tokens) for sequence in batch]
    with_prompt = any("context_logits" in sequence.tops for sequence in batch)

    def values(precision: Precision, fused: bool) -> _Values:
        twin = Twin(reference.module, precision, fused=fused)
        logits = batch_logits(reference, sequences, twin, with_prompt=with_prompt)
        seen.has_experts |= twin.has_experts
        return _values(batch, logits)

    longest = max(len(prompt) + len(tokens) for prompt, tokens in sequences)
    is_one_pass = not reference.depends_on_length(longest)
    base = [_own_values(each) for each in batch] if is_one_pass else values(UNROUNDED, True)
    errors: list[_Errors] = [{field: {} for field in each.tops} for each in batch]
    attentions = (False, True) if wanted.has_eager_twin else (True,)
    for precision in (each for each in wanted.precisions if TWIN + each.name not in seen.failed):
        try:
            twins = zip(*(values(precision, fused) for fused in attentions), strict=True)
        except _MODEL_ERRORS as error:
            seen.failed[TWIN + precision.name] = str(error)
            is_last = all(TWIN + each.name in seen.failed for each in wanted.precisions)
            if is_last or wanted.is_named or _is_out_of_memory(error):
                raise
            continue
        for own, clean, pair in zip(errors, base, twins, strict=True):
            for field in own:
                own[field][TWIN + precision.name] = _twin_errors(pair, clean, field)
    planted = [number for number, each in enumerate(batch) if each.tokens]
    for name, run in canary_passes(reference, sequences, wanted.canaries) if planted else ():
        try:
            faulty = _values(batch, run())
        except _MODEL_ERRORS as error:
            if _is_out_of_memory(error):
                raise
            seen.failed[CANARY + name] = str(error)
            continue
        for n in planted:
            found = _difference(faulty[n]["logits"], base[n]["logits"])
            errors[n]["logits"][CANARY + name] = np.nan_to_num(found, posinf=1e4, neginf=-1e4)
    for n in planted:
        errors[n]["logits"][CANARY + "temperature"] = _temperature_errors(batch[n].tops["logits"])
    return errors


def _twin_errors(twins: Iterable[_Fields], clean: _Fields, field: str) -> np.ndarray:
    found = np.stack([_difference(twin[field], clean[field]) for twin in twins], 1)
    # One overflow spoils the rest of a twin's sequence.
    found[:, ~np.isfinite(found).all((0, 2))] = np.nan
    return found


def _columns(field: str) -> slice:
    return slice((NEW_ROWS if field == "logits" else PROMPT_ROWS).errors)


def _own_values(sequence: _Sequence) -> _Fields:
    return {field: rows.log_probs[:, _columns(field)] for field, rows in sequence.tops.items()}


def _values(batch: list[_Sequence], logits: list[tuple[Any, Any]]) -> _Values:
    return [_kept(sequence, *own) for sequence, own in zip(batch, logits, strict=True)]


def _kept(sequence: _Sequence, context: Any, logits: Any) -> _Fields:
    torch, found = import_torch(), {}
    for field, rows in (("context_logits", context), ("logits", logits)):
        if rows is not None and field in sequence.tops:
            tokens = torch.tensor(sequence.tops[field].tokens[:, _columns(field)].astype(np.int64))
            normalizers = torch.cat([_normalizers(piece) for piece in rows.split(_ROWS_AT_ONCE)])
            kept = rows.gather(1, tokens.to(rows.device)).double()
            found[field] = (kept - normalizers).cpu().numpy()
    return found


def _normalizers(rows: Any) -> Any:
    """In float64, since the logits of a float32 twin differ only in their last bits."""
    best = rows.amax(1, keepdim=True).float()
    return best.double() + (rows - best).exp_().sum(1, keepdim=True).double().log()


def _difference(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """It is zero where the reference masks a token."""
    with np.errstate(invalid="ignore"):
        return np.where(expected == -np.inf, 0, actual - expected)


def _temperature_errors(rows: TopRows) -> np.ndarray:
    warmed = rows.changed(rows.log_probs / TEMPERATURE, TEMPERATURE)
    return _difference(warmed, rows.log_probs)[:, _columns("logits")]
