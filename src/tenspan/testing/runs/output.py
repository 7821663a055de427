"""What one beam of one request generated."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tenspan._core.allocate import empty
from tenspan._core.handle import Handle
from tenspan.ops.copy import converted
from tenspan.tensor import Tensor
from tenspan.testing.runs.rows import Rows
from tenspan.testing.runs.top_log_probs import TopLogProbs, as_top_log_probs
from tenspan.testing.runs.top_rows import TopRows
from tenspan.testing.runs.values import as_numbers


class FieldSpec(NamedTuple):
    """A field has one row for each new token, or if `per_prompt`, for each token of the prompt."""

    rank: int  # 1 if a row is one number, and 2 if it is a vector
    per_prompt: bool = False


# The fields that are tensors. A new one needs a row here, a property of `Output` and an
# argument of `Run.add`.
FIELD_SPECS = {
    "log_probs": FieldSpec(rank=1),
    "logits": FieldSpec(rank=2),
    "context_logits": FieldSpec(rank=2, per_prompt=True),
}
FIELDS = ("log_probs", "top_log_probs", "logits", "context_logits")

_NULL = "a log-prob is null (None), which is how JSON gives a NaN or an infinity"


class ResponseFault(NamedTuple):
    """A fault in an engine's response, kept so that `verify` can report it."""

    message: str
    step: int | None = None
    expected: Any = None
    actual: Any = None


class Output:
    """One beam's new `tokens`, with `cum_log_prob` and the fields, each of which may be None."""

    __module__ = "tenspan.testing"
    __slots__ = ("_faults", "_fields", "_top_log_probs", "_top_rows", "cum_log_prob", "tokens")

    def __init__(
        self, tokens: list[int], cum_log_prob: float | None = None, **fields: Handle | None
    ) -> None:
        self.tokens = tokens
        self.cum_log_prob = cum_log_prob
        self._fields = {name: Rows(t) for name, t in fields.items() if t is not None}
        self._top_log_probs: TopLogProbs | None = None
        self._top_rows: Mapping[str, TopRows] = {}
        self._faults: dict[str, ResponseFault] = {}

    @property
    def log_probs(self) -> Tensor | None:
        """The log-prob of each new token."""
        return self._field("log_probs")

    @property
    def top_log_probs(self) -> list[dict[int, float]] | None:
        """For each new token, a new mapping from its step's best tokens to their log-probs."""
        return None if self._top_log_probs is None else self._top_log_probs.mappings()

    @property
    def logits(self) -> Tensor | None:
        """The row of logits that chose each new token."""
        return self._field("logits")

    @property
    def context_logits(self) -> Tensor | None:
        """A row of logits for each token of the prompt."""
        return self._field("context_logits")

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the fields that this output holds."""
        return (*self._fields, *(() if self._top_log_probs is None else ("top_log_probs",)))

    def __repr__(self) -> str:
        return f"<Output: {', '.join([f'{len(self.tokens)} tokens', *self.fields])}>"

    def _field(self, name: str) -> Tensor | None:
        rows = self._fields.get(name)
        return None if rows is None else rows.tensor


def response_faults(output: Output) -> dict[str, ResponseFault]:
    """Faults of the responses that the output no longer shows: the first of each failure kind."""
    return output._faults


def values_in(output: Output) -> tuple[str, ...]:
    """The names of its fields, and `cum_log_prob` if it has one."""
    return output.fields if output.cum_log_prob is None else (*output.fields, "cum_log_prob")


def top_entries(output: Output) -> TopLogProbs | None:
    return output._top_log_probs


def held_top_rows(output: Output, field: str = "logits") -> TopRows | None:
    """What a compact or calibrated golden keeps of a field of logits."""
    return output._top_rows.get(field)


def set_tops(
    output: Output, rows: Mapping[str, TopRows], entries: TopLogProbs | None = None
) -> None:
    output._top_rows = rows
    if entries is not None:
        output._top_log_probs = entries


def without_logits(output: Output) -> Output:
    copy = Output(list(output.tokens), output.cum_log_prob, log_probs=output.log_probs)
    copy._faults = dict(output._faults)
    if output._top_log_probs is not None:
        copy._top_log_probs = TopLogProbs.of(*output._top_log_probs.arrays())
    return copy


def shape_faults(output: Output, prompt_length: int) -> list[ResponseFault]:
    """A fault for each field that does not have one row for each token."""
    found = []
    counts = {name: len(rows) for name, rows in output._fields.items()}
    if output._top_log_probs is not None:
        counts["top_log_probs"] = len(output._top_log_probs)
    for name, count in counts.items():
        per_prompt = name in FIELD_SPECS and FIELD_SPECS[name].per_prompt
        needed = prompt_length if per_prompt else len(output.tokens)
        if count != needed:
            tokens = "prompt tokens" if per_prompt else "new tokens"
            message = f"{name} has {count} rows for {needed} {tokens}"
            found.append(ResponseFault(message, None, needed, count))
    return found


def prompt_fault(expected: list[int], actual: list[int], what: str) -> ResponseFault | None:
    if expected == actual:
        return None
    at = shared_prefix(expected, actual)
    return ResponseFault(
        f"{what} differs at token {at}", None, token_at(expected, at), token_at(actual, at)
    )


def share_context_logits(source: Output, target: Output) -> None:
    """Gives `target` the context logits of `source`, without a copy."""
    if (logits := source.context_logits) is not None:
        target._fields["context_logits"] = Rows(logits)


def add_response(
    output: Output,
    tokens: list[int],
    cum_log_prob: float | None,
    fields: dict[str, object],
    top_log_probs: object,
    *,
    echoed_prompt: list[int],
    cumulative: bool,
    max_new_tokens: int | None,
) -> None:
    """Adds a whole response to `output`, or raises and leaves it as it was."""
    echo, tokens = tokens[: len(echoed_prompt)], tokens[len(echoed_prompt) :]
    held, faults = dict(output._fields), {}
    if cumulative:
        # Engines send the prompt's logits once, however they stream the rest.
        keeps_context = fields["context_logits"] is None
        held = {n: rows for n, rows in held.items() if n == "context_logits" and keeps_context}
        if rewrite := _rewrite(output.tokens, tokens):
            faults["stream"] = rewrite
    first_step = 0 if cumulative else len(output.tokens)
    entries = None if cumulative else output._top_log_probs
    # A stream's first and last chunks may have no tokens, and an empty list for any field.
    is_after_all = bool(first_step) and not tokens
    if tokens and not output.tokens:
        held, entries = {name: rows for name, rows in held.items() if len(rows)}, entries or None
    if top_log_probs is not None:
        more, null = as_top_log_probs(top_log_probs)
        if len(more) or not is_after_all:
            entries = more if entries is None else entries.extended(more)
        if null is not None:
            faults["top_log_probs"] = ResponseFault(_NULL, first_step + null)
    for name, given in fields.items():
        if given is None:
            continue
        if (
            name == "log_probs"
            and isinstance(given, list | tuple)
            and any(v is None for v in given)
        ):
            faults[name] = ResponseFault(_NULL, first_step + [v is None for v in given].index(True))
            given = [math.nan if value is None else value for value in given]
        if isinstance(rows := _as_rows(name, given), ResponseFault):
            faults["shape"] = rows
        elif not len(rows) and (is_after_all or len(held.get(name, ()))):
            continue
        elif name not in held or not len(held[name]):
            held[name] = Rows.copy_of(rows)
        elif rows.shape[1:] == held[name].row_shape:
            held[name] = held[name].extended(rows, max_new_tokens)
        else:
            old, new = held[name].row_shape[0], rows.shape[1]
            message = f"{name} went from {old} to {new} columns between responses"
            faults["shape"] = ResponseFault(
                message, None if cumulative else len(output.tokens), old, new
            )
    if wrong_echo := prompt_fault(echoed_prompt, echo, "the echo of the prompt"):
        faults["prompt"] = wrong_echo

    output._fields, output._faults = held, faults | output._faults
    output._top_log_probs, output._top_rows = entries, {}
    if cum_log_prob is not None or cumulative:
        output.cum_log_prob = cum_log_prob
    if cumulative:
        output.tokens = tokens
    else:
        output.tokens += tokens


def shared_prefix(first: list[int], second: list[int]) -> int:
    """The number of leading tokens that are equal."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(step for step in range(shorter) if first[step] != second[step])


def through_end(tokens: list[int], end_ids: tuple[int, ...]) -> list[int]:
    """The tokens up to and including the first end token, or all of them."""
    return tokens[: next((n for n, token in enumerate(tokens, 1) if token in end_ids), None)]


def token_at(tokens: list[int], step: int) -> int | None:
    return tokens[step] if step < len(tokens) else None


def _rewrite(old: list[int], new: list[int]) -> ResponseFault | None:
    step = shared_prefix(old, new)
    if step == len(old):
        return None
    message = "a cumulative response rewrote a token that had been sent"
    return ResponseFault(message, step, old[step], token_at(new, step))


def _as_rows(name: str, given: object) -> Handle | ResponseFault:
    """A response's field with one row for each token. A lone row needs no axis for that."""
    t = as_numbers(name, given)
    if t.dtype._category in ("complex", "bool") or t.dtype.bits < 8:
        raise TypeError(f"{name} must hold real numbers of 8 bits or more, not {t.dtype}")
    rank = FIELD_SPECS[name].rank
    if t.size == 0:  # kept, since no rows for some tokens is a fault, and no field is not
        return empty((0, *t.shape[-1:])[:rank], t.dtype)
    given_shape = t.shape
    while t.ndim > rank and 1 in t.shape[: t.ndim - rank + 1]:
        t = t.squeeze(t.shape.index(1))  # the axes of a batch or a beam of one
    if t.ndim == rank - 1:
        t = t.unsqueeze(0)
    if t.ndim != rank:
        return ResponseFault(f"{name} of shape {given_shape} is not a row for each token")
    return converted(t, "cpu") if rank == 1 and t.device.kind != "cpu" else t
