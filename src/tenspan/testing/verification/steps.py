"""The compared steps of all outputs, with the run's entries beside the golden's rows."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.canaries import CANARIES, LEAKED, PENALTY, TEMPERATURE
from tenspan.testing.runs import (
    NEW_ROWS,
    NO_TOKEN,
    Entries,
    Output,
    TopRows,
    context_logits_of,
    context_top_rows_of,
    top_entries,
    top_rows_of,
)
from tenspan.testing.softmax import host_rows
from tenspan.testing.verification.entries import Errors, errors_of
from tenspan.testing.verification.scope import Alignment, Scope, log_probs_in
from tenspan.testing.verification.signatures import SIGNATURES, Occurrences

BLOCK = 16  # The smallest block of a KV cache that is in common use.

_FIELDS = ("logits", "top_log_probs", "log_probs")  # The one that shows most comes first.
_ALL_ENTRIES = NEW_ROWS._replace(entries=32, probes=0, quantiles=1)
_FAR_DOWN = -60  # Below this log-prob, a logit's own rounding may exceed the noise of the best.
_LOOP_TOKENS = 4  # Text that is no loop seldom repeats so many.
_SHARED_TOKENS = 4  # Among fewer, rounding too seldom changes the experts of one.


@dataclass(frozen=True)
class Steps:
    """The compared rows of several outputs, joined end to end."""

    rows: TopRows
    owners: np.ndarray  # The number of each row's output.
    steps: np.ndarray
    positions: np.ndarray  # Of the token that was fed to give each row.
    entries: dict[str, Entries]  # The run's, by field.
    alignments: Sequence[Alignment]  # By the number of the output.

    @functools.cached_property
    def occurrences(self) -> Occurrences:
        in_prompt, in_output = np.zeros((2, *self.rows.tokens.shape), int)
        for part in self.by_output if self.steps[0] >= 0 else ():
            aligned, tokens = self.alignments[self.owners[part.start]], self.rows.tokens[part]
            in_prompt[part] = np.isin(tokens, aligned.prompt)
            for step, token in enumerate(aligned.tokens[: len(tokens) - 1], 1):
                in_output[part][step:] += tokens[step:] == token
        return Occurrences(in_prompt, in_output)

    @functools.cached_property
    def signatures(self) -> dict[str, np.ndarray]:
        found = {
            name: each.errors(self.rows, self.occurrences) for name, each in SIGNATURES.items()
        }
        return {name: a.astype(np.float64) for name, a in found.items() if a is not None}

    @functools.cached_property
    def canaries(self) -> dict[str, np.ndarray]:
        """The errors of each one that these steps could have, in the order of `CANARIES`."""
        found = {name: errors.astype(np.float64) for name, errors in self.rows.canaries.items()}
        for errors in list(found.values())[:1]:
            found = {name: a[:, : errors.shape[1]] for name, a in self.signatures.items()} | found
        if "slot" in found:
            found["blocks"] = found["slot"] * (self.positions % BLOCK == 0)[:, None]
        if "window" in found and len(parts := self.by_output) > 1:
            owner = self.owners[parts[len(parts) // 2].start]
            found["request"] = found["window"] * (self.owners == owner)[:, None]
        for name, size in (("repetition", PENALTY), ("temperature", TEMPERATURE)):
            if name in found and len(self.by_output) > 1:
                # The errors of such a setting grow about as its logarithm does.
                sizes = math.log(LEAKED, size) * (self.owners % 4 == self.owners[0] % 4)
                found[f"leaked {name}"] = sizes[:, None] * found[name]
        return {name: found[name] for name in CANARIES if name in found}

    @functools.cached_property
    def by_output(self) -> list[slice]:
        """The rows of each output. A request whose beams disagree on its prompt has several."""
        starts = np.flatnonzero(
            np.diff(self.owners, prepend=-1) | (np.diff(self.steps, prepend=0) < 0)
        )
        return list(map(slice, starts, [*starts[1:], len(self.steps)]))

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """For each row, a number that it shares with those whose prompts start alike."""
        starts = (tuple(aligned.prompt[:_SHARED_TOKENS]) for aligned in self.alignments)
        return np.take(_numbered(starts), self.owners)

    @functools.cached_property
    def prompts(self) -> np.ndarray:
        """For each row, a number that it shares with those that have the same prompt."""
        return np.take(_numbered(tuple(aligned.prompt) for aligned in self.alignments), self.owners)

    @functools.cached_property
    def is_copy(self) -> np.ndarray:
        """For each row, whether another output has its prompt too."""
        firsts = np.unique(self.owners, return_index=True)[1]
        return np.asarray(np.bincount(self.prompts[firsts])[self.prompts] > 1)

    @functools.cached_property
    def contexts(self) -> np.ndarray:
        """For each row, a number that it shares with those that follow the same tokens."""
        contexts = [aligned.contexts() for aligned in self.alignments]
        return _numbered(contexts[owner][length] for owner, length in self._lengths())

    @functools.cached_property
    def bigrams(self) -> np.ndarray:
        """For each row, a number that it shares with those whose last two tokens are the same."""
        return _numbered(self._last_tokens(2))

    @functools.cached_property
    def loops(self) -> np.ndarray:
        """As `contexts`, but each later turn of an output's loop has the numbers of the first."""
        turns = _numbered(zip(self.owners.tolist(), self._last_tokens(_LOOP_TOKENS), strict=True))
        return np.asarray(self.contexts[np.unique(turns, return_index=True)[1][turns]])

    def _last_tokens(self, count: int) -> Iterator[tuple[int, ...]]:
        tokens = [aligned.prompt + aligned.tokens for aligned in self.alignments]
        return (tuple(tokens[n][max(end - count, 0) : end]) for n, end in self._lengths())

    def _lengths(self) -> Iterator[tuple[int, int]]:
        """Each row's output, and the number of tokens that it follows."""
        for owner, step in zip(self.owners.tolist(), self.steps.tolist(), strict=True):
            yield owner, len(self.alignments[owner].prompt) + step + (step < 0)

    @functools.cached_property
    def errors(self) -> dict[str, Errors]:
        return {field: errors_of(entries, self.rows) for field, entries in self.entries.items()}


def new_steps(
    scope: Scope, alignments: Sequence[Alignment], most: int | None = None
) -> Steps | None:
    """Up to `most` compared steps of each output, if the golden has rows for any."""
    parts = []
    for owner, aligned in enumerate(alignments):
        rows = scope.golden_top_rows(scope.golden[aligned.golden_key])
        if rows is not None and (count := min(aligned.compared, most or aligned.compared)):
            output = scope.run[aligned.key]
            found = {field: _entries(scope, output, field, rows[:count]) for field in _FIELDS}
            parts.append((owner, 0, scope.first_position(aligned), rows[:count], found))
    return _joined(alignments, parts)


def prompt_steps(scope: Scope, alignments: Sequence[Alignment]) -> Steps | None:
    parts, requests = [], set()
    for owner, aligned in enumerate(alignments):
        request, count = aligned.key[0], len(aligned.prompt)
        held = [] if request in requests else context_logits_of(scope.run, request)
        requests.add(request)
        rows = scope.cut(context_top_rows_of(scope.golden, request))
        for _, given in held:
            if rows is not None and rows.twins and (logits := scope.rows(given, count)) is not None:
                found: dict[str, Entries | None] = {"context_logits": _logit_entries(logits, rows)}
                parts.append((owner, -count, 0, rows, found))
    return _joined(alignments, parts)


def _logit_entries(logits: Tensor, rows: TopRows) -> Entries:
    """The run's best entries, then its values for the golden's worst, which sample the tail."""
    best = top_rows_of(logits, _ALL_ENTRIES._replace(entries=max(rows.tokens.shape[1] // 2, 10)))
    tail = slice(best.tokens.shape[1], None)
    is_used = (rows.log_probs[:, tail] > _FAR_DOWN) & (rows.tokens[:, tail] < logits.shape[1])
    tokens = np.where(is_used, rows.tokens[:, tail], NO_TOKEN)
    values = np.concatenate([np.take_along_axis(r, tokens[p], 1) for p, r in host_rows(logits)])
    with np.errstate(invalid="ignore"):  # A finite mask counts as an error here.
        log_probs = np.maximum(values - best.normalizers[:, None], 2 * _FAR_DOWN)
    return Entries(np.hstack([best.tokens, tokens]), np.hstack([best.log_probs, log_probs]))


def _entries(scope: Scope, output: Output, field: str, rows: TopRows) -> Entries | None:
    count = len(rows)
    if field == "logits" and (logits := scope.logits(output)) is not None:
        return _logit_entries(logits[:count], rows)
    held = top_entries(output)
    if field == "top_log_probs" and held is not None and len(held) == len(output.tokens):
        return Entries(*(array[:count] for array in held.best(_ALL_ENTRIES.entries)))
    if field == "log_probs" and len(log_probs := log_probs_in(output)):
        tokens = [token if 0 <= token < 2**31 else NO_TOKEN for token in output.tokens[:count]]
        return Entries(np.array(tokens)[:, None], log_probs[:count, None])
    return None


def _joined(
    alignments: Sequence[Alignment],
    parts: list[tuple[int, int, int, TopRows, dict[str, Entries | None]]],
) -> Steps | None:
    """Each part has an output's number, its first step and position, its rows and its entries."""
    if not parts:
        return None
    owners, first_steps, first_positions, rows, found = zip(*parts, strict=True)
    counts = [len(each) for each in rows]
    within = np.concatenate([np.arange(count) for count in counts])
    entries = {
        field: Entries.joined([each[field] for each in found], counts)
        for field in found[0]
        if any(each[field] is not None for each in found)
    }
    steps, positions = (
        np.repeat(first, counts) + within for first in (first_steps, first_positions)
    )
    return Steps(
        TopRows.joined(rows), np.repeat(owners, counts), steps, positions, entries, alignments
    )


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
