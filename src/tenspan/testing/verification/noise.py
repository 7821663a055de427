"""Measuring a run's errors beside those of the golden's twins, step by step."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.canaries import CANARIES
from tenspan.testing.masks import MILDEST_MASK
from tenspan.testing.precisions import Precision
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
from tenspan.testing.verification.scope import NO_VALUES, Alignment, Scope, log_probs_in
from tenspan.testing.verification.signatures import SIGNATURES

BEST_ENTRIES = 10  # A step's error is taken over this many, so that all servers are judged alike.
BLOCK = 16  # The smallest block of a KV cache that is in common use.
TYPICAL_LIMIT = 1.5  # Of the noise ratio of a long run. A shorter one gets more room.
FAR = 3.0  # Times the noise. Rounding explains one error of this size, but not many.
OUT_OF_REACH = 1e3  # Times the noise. Such an error has no chance at all.
SPIKE_OF_FLIP = 4.0  # Other experts change their own step by at most this many times `Noise.flip`.

_SPIKE = 8.0
_FIELDS = ("logits", "top_log_probs", "log_probs")  # The one that shows most comes first.
_ALL_ENTRIES = NEW_ROWS._replace(entries=32, probes=0, quantiles=1)
_FLOAT32_STEP = 2.0**-23
_DECIMALS = range(2, 6)
_FAR_DOWN = -60  # Below this log-prob, a logit's own rounding may exceed the noise of the best.
# The log-prob of a token that is nearly certain has almost no error, and its ratios mean nothing.
_LONE_FLOOR = 0.1
_WITHIN_REACH = 16  # A token that is this many times the noise below the best is its rival.
_MOST_LIFT = 2.0  # Times the noise, which is about the greatest error among a few rivals.
_SHARED_TOKENS = 4  # Among fewer, rounding too seldom changes the experts of one.

Rounding = Callable[[np.ndarray], np.ndarray]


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
    def occurrences(self) -> tuple[np.ndarray, np.ndarray]:
        """For each kept token, whether it is in the prompt, and how often in the output so far."""
        in_prompt, in_output = np.zeros((2, *self.rows.tokens.shape), int)
        for part in self.by_output if self.steps[0] >= 0 else ():
            aligned, tokens = self.alignments[self.owners[part.start]], self.rows.tokens[part]
            in_prompt[part] = np.isin(tokens, aligned.prompt)
            for step, token in enumerate(aligned.tokens[: len(tokens) - 1], 1):
                in_output[part][step:] += tokens[step:] == token
        return in_prompt, in_output

    @functools.cached_property
    def signatures(self) -> dict[str, np.ndarray]:
        is_seen = np.add(*self.occurrences) > 0
        found = {name: each.errors(self.rows, is_seen) for name, each in SIGNATURES.items()}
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
        tokens = [aligned.prompt + aligned.tokens for aligned in self.alignments]
        return _numbered(tuple(tokens[n][max(end - 2, 0) : end]) for n, end in self._lengths())

    def _lengths(self) -> Iterator[tuple[int, int]]:
        """Each row's output, and the number of tokens that it follows."""
        for owner, step in zip(self.owners.tolist(), self.steps.tolist(), strict=True):
            yield owner, len(self.alignments[owner].prompt) + step + (step < 0)

    @functools.cached_property
    def errors(self) -> dict[str, Errors]:
        return {field: errors_of(entries, self.rows) for field, entries in self.entries.items()}


@dataclass(frozen=True)
class FieldNoise:
    """One field of the run, and what the twins' errors would be if they gave the same field."""

    field: str
    steps: Steps
    twins: np.ndarray  # Their errors in the first columns of the top rows.
    scales: np.ndarray  # As `_noise_scales` gives them.
    rounding: Rounding | None  # What the run did to its values after it had computed them.
    flip: float  # As in `Noise`.
    clusters: np.ndarray  # Rows that have the same number may have the same error.
    temperature: float  # At which the rows' tokens were drawn, or 0 if they were not.

    @property
    def run(self) -> Errors:
        return self.steps.errors[self.field]

    @functools.cached_property
    def twin_errors(self) -> list[Errors]:
        return [self.simulated(errors) for errors in self.twins.transpose(1, 0, 2)]

    @functools.cached_property
    def twin_levels(self) -> np.ndarray:
        return np.stack([self.levels(errors) for errors in self.twin_errors])

    def simulated(self, errors: np.ndarray) -> Errors:
        """What an engine with these errors would show, if it gave as many entries as the run."""
        run = self.run.first(min(BEST_ENTRIES, errors.shape[1]))
        expected = self.steps.rows.log_probs[:, : errors.shape[1]].astype(np.float64)
        values, is_live = expected + errors, np.isfinite(expected)
        if self.rounding is not None:
            errors = _rounded_errors(expected, errors, self.rounding)
        # Choosing the best entries favours errors upwards. One or two are mostly the drawn token.
        best = np.argsort(-values, 1, kind="stable")[:, : run.columns.shape[1]]
        is_few = (run.counts <= 2)[:, None]
        is_given = np.arange(best.shape[1]) < run.counts[:, None]
        is_given &= np.take_along_axis(is_live, best, 1)
        columns = np.where(is_few, run.columns, best)
        return Errors(run.values, columns, np.where(is_few, run.is_compared, is_given)).along(
            errors
        )

    def selection(self) -> Errors:
        """The mean errors of lone entries, as a token that rounding lifts is drawn more often."""
        lifts = self.scales**2 / np.hypot(self.temperature, self.scales / _MOST_LIFT)
        lifts *= -np.expm1(self.steps.rows.log_probs[:, 0]) * (self.run.counts <= 2)
        return self.run.first(BEST_ENTRIES).along(lifts[:, None] * (self.temperature > 0))

    def levels(self, errors: Errors) -> np.ndarray:
        """The logarithm of each step's error, which the rounding of float32 keeps above 0."""
        errors = errors.first(BEST_ENTRIES)
        floors = np.where(errors.counts > 1, 0, _LONE_FLOOR * self.scales)
        return np.asarray(np.log(np.hypot(errors.sizes, floors + _resolution(self.steps.rows))))

    @functools.cached_property
    def spike_limits(self) -> np.ndarray:
        """The greatest of `step_ratios` that a correct engine has."""
        # A lone entry is the chosen token, which other experts may have lifted most.
        flips = self.flip * np.where(self.run.counts > 2, 1, 2)
        return np.asarray(allowed_error(self.scales, flips) / self.scales)

    def step_ratios(self, errors: Errors) -> np.ndarray:
        """Each step's error over its noise."""
        return np.asarray(np.maximum(errors.sizes, errors.first(BEST_ENTRIES).sizes) / self.scales)

    def ratio(self, levels: np.ndarray, group: np.ndarray) -> float:
        """The geometric mean of the errors of a group of steps, over that of the noisier twin."""
        # Another expert changes some steps, or one whole output, by far more than any rounding.
        centre: Any = np.median if self.flip else np.mean
        ours, *twins = (
            centre(self.cluster_means(each, group)) for each in (levels, *self.twin_levels)
        )
        return float(np.exp(ours - max(twins)))

    def cluster_means(self, values: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Of each cluster's rows in the group."""
        counts = np.bincount(clusters := self.clusters[group])
        return np.asarray(np.bincount(clusters, values[group])[counts > 0] / counts[counts > 0])

    @functools.cached_property
    def is_compared(self) -> np.ndarray:
        return np.asarray((self.run.counts > 0) & (self.twin_errors[0].counts > 0))


@dataclass(frozen=True)
class Noise:
    """All that is measured of a run against the twins of one precision."""

    precision: Precision
    new: Steps
    # In a mixture of experts, about how much a step changes if rounding picks another expert.
    flip: float
    fields: list[FieldNoise]  # Only those that have a compared step, with the prompt's last.
    # These two are for each output, at all of the golden's steps.
    scales: list[np.ndarray]
    rivals: list[np.ndarray]  # How many tokens rounding might put in the place of the best.

    @property
    def ratio(self) -> float | None:
        """The run's typical error over the twins', in the field that shows most."""
        for each in self.fields:
            return each.ratio(each.levels(each.run), each.is_compared)
        return None


def allowed_error(noise: np.ndarray | float, flip: np.ndarray | float) -> np.ndarray:
    """The greatest error that a correct engine has at a step with this noise."""
    return np.asarray(np.maximum(_SPIKE * noise, SPIKE_OF_FLIP * flip))


def chance_of_error(sizes: np.ndarray) -> np.ndarray:
    """That a logit gains at least so many times the noise on another.

    It is the tail of Student's t with 4 degrees of freedom, which is above that of real engines.
    """
    share = sizes / np.sqrt(4 + sizes**2)
    return np.asarray((1 - share) ** 2 * (2 + share) / 4)


def measure_noise(
    scope: Scope, alignments: Sequence[Alignment], precision: Precision
) -> Noise | None:
    if (new := new_steps(scope, alignments)) is None:
        return None
    fields, flip = [], _flip(scope, precision)
    held = [scope.golden_top_rows(scope.golden[aligned.golden_key]) for aligned in alignments]
    whole = [NO_VALUES if rows is None else _noise_scales(rows, precision) for rows in held]
    rivals = list(map(_rivals, held, whole))
    for steps in filter(None, (new, _prompt_steps(scope, alignments))):
        twins = _twins(steps.rows, precision)
        # An engine quantises otherwise than the twin, and a loop repeats that difference.
        clusters = steps.bigrams if precision.weights else steps.contexts
        scales = np.concatenate(
            [
                whole[steps.owners[part.start]][: part.stop - part.start]
                if steps is new
                else _noise_scales(steps.rows[part], precision)
                for part in steps.by_output
            ]
        )
        for field, entries in steps.entries.items():
            rounding, own = _rounding_of(entries.log_probs, precision), scales
            if rounding is not None:
                expected = steps.rows.log_probs[:, :BEST_ENTRIES].astype(np.float64)
                added = _sizes(steps.rows, _rounded_errors(expected, 0, rounding))
                own = np.hypot(scales, np.maximum(added, np.median(added)))
            temperature = scope.run.temperature if steps is new else 0.0
            fields.append(
                FieldNoise(field, steps, twins, own, rounding, flip, clusters, temperature)
            )
    fields = [each for each in fields if each.is_compared.any()]
    return Noise(precision, new, flip, fields, whole, rivals)


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _rivals(rows: TopRows | None, scales: np.ndarray) -> np.ndarray:
    if rows is None:
        return NO_VALUES
    reach = rows.log_probs.max(1) - _WITHIN_REACH * scales
    return np.asarray((rows.log_probs > reach[:, None]).sum(1) - 1)


def _noise_scales(rows: TopRows, precision: Precision) -> np.ndarray:
    """For each row of one output, the size of the errors that rounding gives its logits.

    That is the noisier twin's error in the best entries. One sample of noise may be small by luck,
    so it is at least the output's median.
    """
    sizes = [_sizes(rows, errors) for errors in _twins(rows, precision).transpose(1, 0, 2)]
    # Large logits may all round to one value, and a twin then shows less error than it can have.
    best = np.nan_to_num(abs(rows.normalizers + rows.log_probs.max(1)))
    least = precision.eps * best / 8
    noise = np.hypot(np.maximum(np.max(sizes, 0), least), _resolution(rows))
    return np.asarray(np.maximum(noise, np.median(noise) if len(noise) else 0))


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


def _prompt_steps(scope: Scope, alignments: Sequence[Alignment]) -> Steps | None:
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


def _sizes(rows: TopRows, errors: np.ndarray) -> np.ndarray:
    best = errors[:, :BEST_ENTRIES].astype(np.float64)
    is_live = np.isfinite(rows.log_probs[:, : best.shape[1]])
    return Errors(best, is_live, is_live).sizes


def _flip(scope: Scope, precision: Precision) -> float:
    """4-bit weights change the experts at most steps. float32 almost never does."""
    if not scope.golden.meta.get("experts") or precision.name == "fp32":
        return 0.0
    held = map(scope.golden_top_rows, scope.golden.outputs.values())
    rows = TopRows.joined([each for each in held if each is not None])
    coarse = rows.canaries.get("weights")
    return 0.0 if coarse is None else float(np.median(_sizes(rows, coarse)))


def _twins(rows: TopRows, precision: Precision) -> np.ndarray:
    """Where a twin overflowed, another one stands in for it."""
    twins = rows.twins[precision.name].astype(np.float64)
    for other in twins.transpose(1, 0, 2):
        twins = np.where(np.isnan(twins), other[:, None], twins)
    return np.nan_to_num(twins)


def _rounded_errors(
    expected: np.ndarray, errors: np.ndarray | float, rounding: Rounding
) -> np.ndarray:
    expected = np.maximum(expected, MILDEST_MASK)
    return np.asarray(rounding(expected + errors) - expected)


def _resolution(rows: TopRows) -> np.ndarray:
    best = np.nan_to_num(rows.log_probs[:, :BEST_ENTRIES], neginf=0)
    return np.asarray(_FLOAT32_STEP * (1 + np.minimum(np.abs(best), 30).mean(1)))


def _rounding_of(values: np.ndarray, precision: Precision) -> Rounding | None:
    """Some engines take the softmax in their own dtype, and some print only a few decimals."""
    dtype = getattr(ml_dtypes, precision.dtype, precision.dtype)
    values = values[np.isfinite(values) & (values > MILDEST_MASK)]

    def rounded(x: np.ndarray, decimals: int | None) -> np.ndarray:
        return x.astype(dtype).astype(np.float64) if decimals is None else x.round(decimals)

    for rounding in (functools.partial(rounded, decimals=n) for n in (*_DECIMALS, None)):
        if len(values) > 3 and np.allclose(rounding(values), values, _FLOAT32_STEP, 0):
            return rounding
    return None
