"""Measuring, for each row of a golden, the noise of the twins and the errors of the canaries."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tenspan.testing.canaries import TEMPERATURE
from tenspan.testing.precisions import INT4_BLOCKS, Precision, as_precisions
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
_MAX_WINDOW = 32
_ROWS_AT_ONCE = 32
_UNROUNDED = Precision("reference", "float32", "float32")
_FOUR_BITS = _UNROUNDED._replace(weights=INT4_BLOCKS)


class _Sequence(NamedTuple):
    key: Key
    prompt: list[int]
    tokens: list[int]
    tops: dict[str, TopRows]  # By field.


# For each sequence of a batch, by field, some log-probs of the first kept tokens of each row.
_Values = list[dict[str, np.ndarray]]
# For one sequence, by field, the arrays of errors under their names in `TopRows`.
_Errors = dict[str, dict[str, np.ndarray]]


def wanted_precisions(names: str | Iterable[str], reference: Reference | None) -> list[Precision]:
    """The default gives way where no twin can run, but a precision that was asked for does not."""
    precisions = as_precisions(names)
    if reference is None or not reference.is_unrounded:
        if precisions and names is not DEFAULT_PRECISIONS:
            raise ValueError(
                "precisions needs an unquantised Hugging Face model in float32, whose rounding "
                "can be simulated: pass one, or precisions=()"
            )
        return []
    return precisions


def calibrate(
    reference: Reference,
    golden: Run,
    precisions: list[Precision],
    progress: Progress | None,
) -> None:
    """Gives each output of `golden` its top rows, with the noise of these precisions."""
    if not precisions:
        return
    sequences = [_sequence(golden, key) for key in golden if golden[key].tokens]
    errors: dict[Key, _Errors] = {}
    try:
        for batch in tracked(list(_batches(reference, sequences)), lambda _: "noise", progress):
            measured, has_experts = _errors(reference, batch, precisions)
            if has_experts:
                golden.meta["experts"] = True
            errors |= {sequence.key: own for sequence, own in zip(batch, measured, strict=True)}
    except (RuntimeError, TypeError, ValueError, NotImplementedError) as error:
        # A model with kernels of its own may not run in another dtype. Its golden is still right.
        message = f"the golden has no noise, because a twin of this model cannot run: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return

    unusable = {
        name
        for own in errors.values()
        for name, array in own["logits"].items()
        if name.startswith(TWIN) and not np.isfinite(array).all(-1).any(-1).all()
    }
    for name in sorted(name.removeprefix(TWIN) for name in unusable):
        message = f"the golden has no noise for {name}, in which this model overflows"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    for key, _, _, tops in sequences:
        kept = {
            field: {n: a.astype(ml_dtypes.bfloat16) for n, a in own.items() if n not in unusable}
            for field, own in errors[key].items()
        }
        set_tops(golden[key], {f: TopRows({**rows.arrays, **kept[f]}) for f, rows in tops.items()})


def _sequence(golden: Run, key: Key) -> _Sequence:
    output = golden[key]
    has_context = key[1] == 0 or (key[0], 0) not in golden
    tops = {
        "logits": new_top_rows(output, golden.end_ids, golden.beam_width),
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
    reference: Reference, batch: list[_Sequence], precisions: list[Precision]
) -> tuple[list[_Errors], bool]:
    """Those of each sequence, and whether the model chose among experts."""
    from tenspan.testing.reference.twins import Twin

    def values(twin: Any, **options: Any) -> _Values:
        sequences = [(sequence.prompt, sequence.tokens) for sequence in batch]
        rows = batch_logits(reference, sequences, twin, **options)
        return [_values(sequence, *own) for sequence, own in zip(batch, rows, strict=True)]

    plain = Twin(reference.module, _UNROUNDED, fused=True)
    with_prompt = any("context_logits" in sequence.tops for sequence in batch)
    longest = max(len(sequence.prompt) + len(sequence.tokens) for sequence in batch)
    is_one_pass = not reference.depends_on_length(longest)
    base = (
        [_own_values(each) for each in batch]
        if is_one_pass
        else values(plain, with_prompt=with_prompt)
    )
    errors: list[_Errors] = [{f: {} for f in each.tops} for each in batch]

    for precision in precisions:
        twins = (Twin(reference.module, precision, fused=fused) for fused in (False, True))
        pairs = zip(*(values(twin, with_prompt=with_prompt) for twin in twins), strict=True)
        for own, clean, pair in zip(errors, base, pairs, strict=True):
            for field in own:
                found = np.stack([_difference(each[field], clean[field]) for each in pair], 1)
                # One overflow spoils the rest of a twin's sequence.
                found[:, ~np.isfinite(found).all((0, 2))] = np.nan
                own[field][TWIN + precision.name] = found

    coarse = Twin(reference.module, _FOUR_BITS, fused=True)
    canaries = {"weights": values(coarse), "positions": values(plain, skips_position=True)}
    if coarse.routings:  # A fault shows least in the last layer.
        swapping = Twin(reference.module, _UNROUNDED, fused=True, swapped=coarse.routings)
        canaries["experts"] = values(swapping)
    # The canary's window must be shorter than the model's own, or it would change nothing.
    own_window = getattr(reference.module.config.get_text_config(), "sliding_window", None)
    most = min(_MAX_WINDOW, max((own_window or 2 * _MAX_WINDOW) // 2, 1))
    lost_window = functools.partial(_lost_window, most)
    for name, hides in (("slot", _lost_slot), ("window", lost_window)):
        if reference.has_encoder:
            canaries[name] = values(plain, hidden_prompt=_ENCODER_FAULTS[name])
            continue
        hidden = _hidden_keys(hides, [len(sequence.prompt) for sequence in batch], reference.device)
        planted = values(twin := Twin(reference.module, _UNROUNDED, fused=True, hidden=hidden))
        if twin.attended:  # A model without attention cannot have this fault.
            canaries[name] = planted
    for number, (own, sequence) in enumerate(zip(errors, batch, strict=True)):
        for name, planted in canaries.items():
            found = _difference(planted[number]["logits"], base[number]["logits"])
            own["logits"][CANARY + name] = np.nan_to_num(found, posinf=1e4, neginf=-1e4)
        own["logits"][CANARY + "temperature"] = _temperature_errors(sequence.tops["logits"])
    return errors, coarse.routings > 0


def _columns(field: str) -> slice:
    return slice((NEW_ROWS if field == "logits" else PROMPT_ROWS).errors)


def _own_values(sequence: _Sequence) -> dict[str, np.ndarray]:
    return {field: rows.log_probs[:, _columns(field)] for field, rows in sequence.tops.items()}


def _values(sequence: _Sequence, context: Any, logits: Any) -> dict[str, np.ndarray]:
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


def _lost_slot(prompt: Any, query: Any, key: Any) -> Any:
    """Decode steps cannot read one slot in the middle of the prompt."""
    return (key == prompt // 2) & (query >= prompt)


def _lost_window(most: int, prompt: Any, query: Any, key: Any) -> Any:
    """Each token attends only to the last few, as under a sliding window that is far too short."""
    return key <= query - (prompt // 2).clamp(1, most)


# An encoder-decoder keeps its prompt in the cache of the cross-attention. These give the part lost.
_ENCODER_FAULTS: dict[str, Callable[[int], slice]] = {
    "slot": lambda length: slice(length // 2, min(length // 2 + 1, length - 1)),
    "window": lambda length: slice(length // 2),
}


def _hidden_keys(hides: Any, prompt_lengths: list[int], device: Any) -> Callable[[int, int], Any]:
    torch = import_torch()
    prompts = torch.tensor(prompt_lengths, device=device)[:, None, None, None]

    def hidden(queries: int, keys: int) -> Any:
        query, key = (torch.arange(count, device=device) for count in (queries, keys))
        return hides(prompts, query[:, None], key)

    return hidden
