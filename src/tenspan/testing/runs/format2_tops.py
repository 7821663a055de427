"""The tensors of format 2 that hold `top_log_probs`, and a golden's top rows with their noise."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tenspan._core.dtype import bfloat16
from tenspan.interop.values import on_host
from tenspan.tensor import Tensor
from tenspan.testing.runs.stored import refuse_to_save
from tenspan.testing.runs.top_log_probs import NO_TOKEN, TopLogProbs
from tenspan.testing.runs.top_rows import ARRAYS, CANARY, TWIN, TopRows

ENTRY_TENSORS = ("top_lengths", "top_tokens", "top_log_probs")
TOP_ROWS_PREFIXES = {"logits": "top_rows.", "context_logits": "context_top_rows."}

_ERROR_RANKS = {TWIN: 3, CANARY: 2}


def is_top_rows_tensor(name: str) -> bool:
    prefix, dot, rest = name.partition(".")
    is_known = rest in ARRAYS or rest.startswith((TWIN, CANARY))
    return prefix + dot in TOP_ROWS_PREFIXES.values() and is_known


def as_array(name: str, t: Tensor) -> np.ndarray:
    """The errors stay in bfloat16, so that saving a loaded golden gives the same bytes."""
    is_errors = name.partition(".")[2].startswith((TWIN, CANARY))
    return t.to_numpy() if is_errors and t.dtype is bfloat16 else on_host(t)


def entry_arrays(parts: Sequence[TopLogProbs]) -> dict[str, np.ndarray]:
    counts, tokens, wide = map(np.concatenate, zip(*(part.arrays() for part in parts), strict=True))
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    log_probs = narrow if np.array_equal(narrow, wide, equal_nan=True) else wide
    arrays = counts.astype(np.int32), tokens.astype(np.int32), log_probs
    return dict(zip(ENTRY_TENSORS, arrays, strict=True))


def split_entries(
    arrays: Mapping[str, np.ndarray], places: Sequence[slice], total: int
) -> Iterator[TopLogProbs]:
    for name in ENTRY_TENSORS:
        if name not in arrays:
            raise ValueError(f"it lacks {name}, which goes with its other top_ tensors")
    counts, tokens, log_probs = (arrays[name] for name in ENTRY_TENSORS)
    _require("top_lengths", counts, (total,), True)
    if counts.min(initial=0) < 0 or counts.max(initial=0) > tokens.size:
        raise ValueError("each of top_lengths must lie between 0 and the number of top_tokens")
    starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    _require("top_tokens", tokens, (int(starts[-1]),), True)
    _require("top_log_probs", log_probs, tokens.shape, False)
    if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= 2**31:
        raise ValueError("top_tokens holds a number that is no token id")
    for place in places:
        own = slice(starts[place.start], starts[place.stop])
        yield TopLogProbs.of(counts[place], tokens[own], log_probs[own])


def top_rows_arrays(
    field: str, parts: Sequence[TopRows | None], has_logits: bool
) -> dict[str, np.ndarray]:
    """Top rows that only some outputs have are of no use beside the logits, and are left out."""
    held = [part for part in parts if part is not None]
    if not held:
        return {}
    layouts = {
        tuple((name, a.shape[1:]) for name, a in sorted(part.arrays.items())) for part in held
    }
    if len(held) < len(parts) or len(layouts) > 1:
        if has_logits:
            return {}
        refuse_to_save("only some of its outputs are compact")
    prefix = TOP_ROWS_PREFIXES[field]
    return {prefix + n: np.concatenate([p.arrays[n] for p in held]) for n in sorted(held[0].arrays)}


def top_rows_in(field: str, arrays: Mapping[str, np.ndarray], total: int) -> TopRows | None:
    prefix = TOP_ROWS_PREFIXES[field]
    own = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
    if not own:
        return None
    for name, (rank, is_integer) in ARRAYS.items():
        if name not in own:
            raise ValueError(f"it lacks the tensor {prefix}{name}")
        _require(prefix + name, own[name], (total, None)[:rank], is_integer)
    _require(f"{prefix}log_probs", own["log_probs"], own["tokens"].shape, False)
    tokens, widths = own["tokens"], own["widths"]
    if ((tokens < NO_TOKEN) | (tokens >= widths[:, None])).any() or (widths > 1 << 24).any():
        raise ValueError(f"{prefix}tokens and {prefix}widths describe no rows of logits")
    errors = {name: a for name, a in sorted(own.items()) if name not in ARRAYS}
    columns = min([tokens.shape[1], *(a.shape[-1] for a in errors.values() if a.ndim)])
    for name, array in errors.items():
        middle = (None,) * (_ERROR_RANKS[TWIN if name.startswith(TWIN) else CANARY] - 2)
        _require(prefix + name, array, (total, *middle, columns), False)
    return TopRows({name: own[name] for name in ARRAYS} | errors)


def _require(name: str, array: np.ndarray, shape: tuple[int | None, ...], is_integer: bool) -> None:
    """None in `shape` allows any length but 0."""
    if (array.dtype.kind in "iu") != is_integer or array.dtype.kind in "bc":
        kind = "integers" if is_integer else "floating-point numbers"
        raise ValueError(f"{name} holds {array.dtype}, not {kind}")
    pairs = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(not n if need is None else n != need for n, need in pairs):
        needed = ", ".join("any" if length is None else str(length) for length in shape)
        raise ValueError(f"{name} has shape {array.shape}, but needs ({needed})")
