"""Measuring a run's errors beside those of the golden's twins, step by step."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenspan.testing.precisions import Precision
from tenspan.testing.runs import RequestId, TopRows
from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.roundings import (
    FLOAT32_STEP,
    Rounding,
    rounded_errors,
    rounding_of,
)
from tenspan.testing.verification.scope import NO_VALUES, Alignment, Scope
from tenspan.testing.verification.steps import Steps, new_steps, prompt_steps

BEST_ENTRIES = 10  # A step's error is taken over this many, so that all servers are judged alike.
TYPICAL_LIMIT = 1.5  # Of the noise ratio of a long run. A shorter one gets more room.
SIGMAS = 4.5  # A test of a mean allows this many standard errors.
FAR = 3.0  # Times the noise. Rounding explains one error of this size, but not many.
OUT_OF_REACH = 1e3  # Times the noise. Such an error has no chance at all.
SPIKE = 8.0  # Times the noise. No step of a correct engine is farther off.
SPIKE_OF_FLIP = 4.0  # Other experts change their own step by at most this many times `Noise.flip`.
# A sum in float16 loses more with each term. Every so many positions add a twin's noise once more.
HALF_SUM_TERMS, _MOST_GROWTH = 400, 32

_LOST_TERM = 2.0**-24  # A softmax that sums in one float32 may lose this share with each token.
# The log-prob of a token that is nearly certain has almost no error, and its ratios mean nothing.
_LONE_FLOOR = 0.1
_WITHIN_REACH = 16  # A token that is this many times the noise below the best is its rival.
_FIRST_COLUMNS, _LEVEL = 15, 0.1  # The rest are a twin's last. Within so much noise is level.
_MOST_LIFT = 2.0  # Times the noise, which is about the greatest error among a few rivals.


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
    is_quantised: bool
    temperature: float  # At which the rows' tokens were drawn, or 0 if they were not.
    lost: np.ndarray | float  # As `_lost_shares` gives them.

    @functools.cached_property
    def twin_fits(self) -> dict[str, tuple[float, np.ndarray]]:
        """`signature_fits` keeps the twins' shares here, for the run and for every canary."""
        return {}

    @functools.cached_property
    def run(self) -> Errors:
        return self.steps.errors[self.field].unshifted(self.lost)

    @property
    def loops(self) -> np.ndarray:
        """The clusters, joined where a loop gives them a part of their errors in common."""
        return self.clusters if self.is_quantised else self.steps.loops

    @functools.cached_property
    def twin_errors(self) -> list[Errors]:
        return [self.simulated(errors) for errors in self.twins.transpose(1, 0, 2)]

    @functools.cached_property
    def twin_levels(self) -> np.ndarray:
        return np.stack([self.levels(errors) for errors in self.twin_errors])

    @functools.cached_property
    def twin_spread(self) -> float:
        """How far apart the typical levels of the twins' outputs lie."""
        typical = [np.median(self.twin_levels[:, part], 1) for part in self.steps.by_output]
        return float(np.ptp(typical))

    def simulated(self, errors: np.ndarray) -> Errors:
        """What an engine with these errors would show, if it gave as many entries as the run."""
        run = self.run.first(min(BEST_ENTRIES, errors.shape[1]))
        expected = self.steps.rows.log_probs[:, : errors.shape[1]].astype(np.float64)
        values, is_live = expected + errors, np.isfinite(expected)
        if self.rounding is not None:
            errors = rounded_errors(expected, errors, self.rounding)
        # Choosing the best entries favours errors upwards.
        best = np.argsort(-values, 1, kind="stable")[:, : run.columns.shape[1]]
        is_few = self._is_drawn[:, None]
        is_given = np.arange(best.shape[1]) < run.counts[:, None]
        is_given &= np.take_along_axis(is_live, best, 1)
        columns = np.where(is_few, run.columns, best)
        shown = Errors(run.values, columns, np.where(is_few, run.is_compared, is_given))
        return shown.along(errors).unshifted(self.lost)

    @property
    def _is_drawn(self) -> np.ndarray:
        """The steps that hold little but their own token. A greedy one's two are the best two."""
        return np.asarray(self.run.counts <= (2 if self.temperature else 1))

    @functools.cached_property
    def is_swamped(self) -> np.ndarray:
        """The steps at which a twin ranks one of its last columns first, or level with the first.

        An engine's best entries may then lie beyond those columns, and be lifted by more.
        """
        values = self.steps.rows.log_probs[:, None, : self.twins.shape[2]] + self.twins
        values = np.nan_to_num(values, nan=-np.inf, neginf=-np.inf)
        last = values[..., _FIRST_COLUMNS:].max(2, initial=-np.inf)
        return np.asarray((last >= values.max(2) - _LEVEL * self.scales[:, None]).any(1))

    def selection(self) -> Errors:
        """The mean errors of lone entries, as a token that rounding lifts is drawn more often."""
        lifts = self.scales**2 / np.hypot(self.temperature, self.scales / _MOST_LIFT)
        lifts *= -np.expm1(self.steps.rows.log_probs[:, 0]) * self._is_drawn
        return self.run.first(BEST_ENTRIES).along(lifts[:, None])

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
    return np.asarray(np.maximum(SPIKE * noise, SPIKE_OF_FLIP * flip))


def chance_of_error(sizes: np.ndarray) -> np.ndarray:
    """That a logit gains at least so many times the noise on another.

    It is the tail of Student's t with 4 degrees of freedom, which is above that of real engines.
    """
    share = sizes / np.sqrt(4 + sizes**2)
    return np.asarray((1 - share) ** 2 * (2 + share) / 4)


def measure_noise(
    scope: Scope,
    alignments: Sequence[Alignment],
    precision: Precision,
    sums_in_half: bool,
    factors: Mapping[RequestId, float],
) -> Noise | None:
    """The last two arguments are as in `Method`."""
    by_output = np.array([factors.get(aligned.key[0], 1.0) for aligned in alignments])

    def grown(errors: np.ndarray, positions: np.ndarray, owners: np.ndarray | int) -> np.ndarray:
        growth = np.clip(positions / HALF_SUM_TERMS, 1, _MOST_GROWTH) if sums_in_half else 1
        return np.asarray((errors.T * growth * by_output[owners]).T)

    if (new := new_steps(scope, alignments)) is None:
        return None
    fields, flip = [], _flip(scope, precision)
    held = [scope.golden_top_rows(scope.golden[aligned.golden_key]) for aligned in alignments]
    whole = [NO_VALUES if rows is None else _noise_scales(rows, precision) for rows in held]
    starts = [scope.first_position(aligned) for aligned in alignments]
    whole = [grown(own, starts[n] + np.arange(len(own)), n) for n, own in enumerate(whole)]
    rivals, is_quantised = list(map(_rivals, held, whole)), precision.weights is not None
    for steps in filter(None, (new, prompt_steps(scope, alignments))):
        twins = grown(_twins(steps.rows, precision), steps.positions, steps.owners)
        # An engine quantises otherwise than the twin, and a loop repeats that difference.
        clusters = steps.bigrams if is_quantised else steps.contexts
        parts = steps.by_output
        if steps is new:
            scales = np.concatenate([whole[new.owners[p.start]][: p.stop - p.start] for p in parts])
        else:
            scales = np.concatenate([_noise_scales(steps.rows[part], precision) for part in parts])
            scales = grown(scales, steps.positions, steps.owners)
        for field, entries in steps.entries.items():
            rounding = rounding_of(entries.log_probs, steps.rows.normalizers, precision)
            own = scales
            if rounding is not None:
                expected = steps.rows.log_probs[:, :BEST_ENTRIES].astype(np.float64)
                added = error_sizes(steps.rows, rounded_errors(expected, 0, rounding))
                own = np.hypot(scales, np.maximum(added, np.median(added)))
            temperature = scope.run.temperature if steps is new else 0.0
            settings = is_quantised, temperature, _lost_shares(steps.rows, field, precision)
            fields.append(FieldNoise(field, steps, twins, own, rounding, flip, clusters, *settings))
    fields = [each for each in fields if each.is_compared.any()]
    return Noise(precision, new, flip, fields, whole, rivals)


def greatest_lift(precision: Precision, vocab_size: int) -> float:
    """How far an engine's softmax may lift a step's log-probs. Coarser noise covers that."""
    return vocab_size * _LOST_TERM if precision.name == "fp32" else 0.0


def _lost_shares(rows: TopRows, field: str, precision: Precision) -> np.ndarray | float:
    most = greatest_lift(precision, rows.shape[1]) if field.endswith("log_probs") else 0.0
    return np.asarray(np.fmin(np.exp(rows.tails), most)) if most else 0.0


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
    # Large logits may all round to one value, and a twin then shows less error than it can have.
    best = np.nan_to_num(abs(rows.normalizers + rows.log_probs.max(1)))
    least = precision.eps * best / 8
    noise = np.hypot(np.maximum(twin_sizes(rows, precision), least), _resolution(rows))
    return np.asarray(np.maximum(noise, np.median(noise) if len(noise) else 0))


def twin_sizes(rows: TopRows, precision: Precision) -> np.ndarray:
    """The noisier twin's error in each row."""
    twins = _twins(rows, precision).transpose(1, 0, 2)
    return np.asarray(np.max([error_sizes(rows, errors) for errors in twins], 0))


def error_sizes(rows: TopRows, errors: np.ndarray) -> np.ndarray:
    best = errors[:, :BEST_ENTRIES].astype(np.float64)
    is_live = np.isfinite(rows.log_probs[:, : best.shape[1]])
    return Errors(best, is_live, is_live).sizes


def _flip(scope: Scope, precision: Precision) -> float:
    """4-bit weights change the experts at most steps. float32 almost never does."""
    if not scope.golden.meta.get("experts") or precision.name == "fp32":
        return 0.0
    held = map(scope.golden_top_rows, scope.golden.outputs.values())
    sizes = coarse_sizes(TopRows.joined([each for each in held if each is not None]))
    return float(np.median(sizes)) if len(sizes) else 0.0


def coarse_sizes(rows: TopRows) -> np.ndarray:
    """Those of the errors that 4-bit weights give, if the rows have that canary."""
    errors = rows.canaries.get("weights")
    return np.empty(0) if errors is None else error_sizes(rows, errors)


def _twins(rows: TopRows, precision: Precision) -> np.ndarray:
    """Where a twin overflowed, another one stands in for it."""
    twins = rows.twins[precision.name].astype(np.float64)
    for other in twins.transpose(1, 0, 2):
        twins = np.where(np.isnan(twins), other[:, None], twins)
    return np.nan_to_num(twins)


def _resolution(rows: TopRows) -> np.ndarray:
    best = np.nan_to_num(rows.log_probs[:, :BEST_ENTRIES], neginf=0)
    return np.asarray(FLOAT32_STEP * (1 + np.minimum(np.abs(best), 30).mean(1)))
