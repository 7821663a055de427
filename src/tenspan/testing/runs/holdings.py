"""Which values the outputs of a run hold."""

from collections.abc import Mapping
from typing import Protocol

from tenspan.functions import compare
from tenspan.tensor import Tensor
from tenspan.testing.runs.output import FIELDS, Output, held_top_rows, values_in
from tenspan.testing.runs.top_rows import TopRows
from tenspan.testing.runs.values import Key, RequestId

VALUES = (*FIELDS, "cum_log_prob")


class RunLike(Protocol):
    """A `Run` or a `StoredRun`."""

    prompts: dict[RequestId, list[int]]

    @property
    def outputs(self) -> Mapping[Key, Output]: ...

    @property
    def beam_width(self) -> int: ...


def lacking(run: RunLike, keys: list[Key], name: str) -> tuple[bool, list[Key]]:
    """Whether any of these outputs holds the value `name`, and those that should but do not.

    An output without tokens needs no values, and one beam may hold the context logits for its
    whole request.
    """
    outputs = run.outputs
    holders = {key for key in keys if name in values_in(outputs[key])}
    if name != "context_logits":
        return bool(holders), [key for key in keys if key not in holders and outputs[key].tokens]
    served = {request for request, _ in holders}
    first_beams = {key[0]: key for key in reversed(keys) if run.prompts.get(key[0])}
    return bool(holders), [key for r, key in reversed(first_beams.items()) if r not in served]


def context_logits_of(run: RunLike, request: RequestId) -> list[tuple[int, Tensor]]:
    """The first beam that holds context logits and those logits, then any beams that disagree."""
    found: list[tuple[int, Tensor]] = []
    for beam in range(run.beam_width):
        output = run.outputs.get((request, beam))
        logits = None if output is None else output.context_logits
        if logits is not None and not (found and _same(logits, found[0][1])):
            found.append((beam, logits))
    return found


def context_top_rows_of(run: RunLike, request: RequestId) -> TopRows | None:
    beams = (run.outputs.get((request, beam)) for beam in range(run.beam_width))
    held = (held_top_rows(output, "context_logits") for output in beams if output is not None)
    return next((rows for rows in held if rows is not None), None)


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return first.ptr == second.ptr or compare(first, second, atol=0, equal_nan=True).ok
