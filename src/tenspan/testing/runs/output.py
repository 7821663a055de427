"""What one beam of one request generated."""

from typing import Any, NamedTuple

from tenspan._core.allocate import empty
from tenspan._core.handle import Handle
from tenspan.ops.copy import converted
from tenspan.tensor import Tensor
from tenspan.testing.runs.rows import Rows
from tenspan.testing.runs.values import as_numbers

FIELDS = ("log_probs", "logits", "context_logits")


class Slip(NamedTuple):
    """A fault in a response that its output no longer shows. `verify` reports it."""

    message: str
    step: int | None = None
    expected: Any = None
    actual: Any = None


class Output:
    """One beam's new `tokens`, with `cum_log_prob` and the fields, each of which may be None."""

    __module__ = "tenspan.testing"
    __slots__ = ("_fields", "_slips", "cum_log_prob", "tokens")

    def __init__(
        self, tokens: list[int], cum_log_prob: float | None = None, **fields: Handle | None
    ) -> None:
        self.tokens = tokens
        self.cum_log_prob = cum_log_prob
        self._fields = {name: Rows(t) for name, t in fields.items() if t is not None}
        self._slips: dict[str, Slip] = {}  # the first of each failure kind

    @property
    def log_probs(self) -> Tensor | None:
        """The log-prob of each new token."""
        return self._field("log_probs")

    @property
    def logits(self) -> Tensor | None:
        """The row of logits that chose each new token."""
        return self._field("logits")

    @property
    def context_logits(self) -> Tensor | None:
        """A row of logits for each token of the prompt."""
        return self._field("context_logits")

    def __repr__(self) -> str:
        return f"<Output: {', '.join([f'{len(self.tokens)} tokens', *self._fields])}>"

    def _field(self, name: str) -> Tensor | None:
        rows = self._fields.get(name)
        return None if rows is None else rows.tensor

    def _share_context(self, other: "Output") -> None:
        if (logits := other.context_logits) is not None:
            self._fields["context_logits"] = Rows(logits)

    def _misfits(self, prompt_length: int) -> list[Slip]:
        """The fields that do not have a row for each token."""
        found = []
        for name, rows in self._fields.items():
            count = len(rows)
            needed = prompt_length if name == "context_logits" else len(self.tokens)
            if count != needed:
                tokens = "prompt tokens" if name == "context_logits" else "new tokens"
                message = f"{name} has {count} rows for {needed} {tokens}"
                found.append(Slip(message, None, needed, count))
        return found

    def _receive(
        self,
        tokens: list[int],
        cum_log_prob: float | None,
        fields: dict[str, object],
        cumulative: bool,
        usual_most: int | None,
    ) -> None:
        """Takes in a response whole, or raises and stays as it was."""
        held, slips = dict(self._fields), {}
        if cumulative:
            # Engines send the prompt's logits once, however they stream the rest.
            keeps_context = fields["context_logits"] is None
            held = {n: rows for n, rows in held.items() if n == "context_logits" and keeps_context}
            if rewrite := _rewrite(self.tokens, tokens):
                slips["stream"] = rewrite
        for name, given in fields.items():
            if given is None:
                continue
            if isinstance(rows := _as_rows(name, given), Slip):
                slips["shape"] = rows
            elif name not in held or not len(held[name]):
                held[name] = Rows.copy_of(rows)
            elif not len(rows):
                continue
            elif rows.shape[1:] == held[name].row_shape:
                held[name] = held[name].extended(rows, usual_most)
            else:
                old, new = held[name].row_shape[0], rows.shape[1]
                message = f"{name} went from {old} to {new} columns between responses"
                slips["shape"] = Slip(message, None if cumulative else len(self.tokens), old, new)

        self._fields, self._slips = held, slips | self._slips
        if cum_log_prob is not None or cumulative:
            self.cum_log_prob = cum_log_prob
        if cumulative:
            self.tokens = tokens
        else:
            self.tokens += tokens


def shared_prefix(first: list[int], second: list[int]) -> int:
    """The number of leading tokens that are equal."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(step for step in range(shorter) if first[step] != second[step])


def token_at(tokens: list[int], step: int) -> int | None:
    return tokens[step] if step < len(tokens) else None


def _rewrite(old: list[int], new: list[int]) -> Slip | None:
    step = shared_prefix(old, new)
    if step == len(old):
        return None
    message = "a cumulative response rewrote a token that had been sent"
    return Slip(message, step, old[step], token_at(new, step))


def _as_rows(name: str, given: object) -> Handle | Slip:
    """A response's field with one row for each token. A lone row needs no axis for that."""
    t = as_numbers(name, given)
    if t.dtype._category in ("complex", "bool") or t.dtype.bits < 8:
        raise TypeError(f"{name} must hold real numbers of 8 bits or more, not {t.dtype}")
    rank = 1 if name == "log_probs" else 2
    if t.size == 0:  # kept, since no rows for some tokens is a fault, and no field is not
        return empty((0, *t.shape[-1:])[:rank], t.dtype)
    given_shape = t.shape
    while t.ndim > rank and 1 in t.shape[: t.ndim - rank + 1]:
        t = t.squeeze(t.shape.index(1))  # the axes of a batch or a beam of one
    if t.ndim == rank - 1:
        t = t.unsqueeze(0)
    if t.ndim != rank:
        return Slip(f"{name} of shape {given_shape} is not a row for each token")
    return converted(t, "cpu") if name == "log_probs" and t.device.kind != "cpu" else t
