"""The rules that judge a measurement. Each is one class."""

import abc
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from tenspan.ops.comparison.tolerances import LOGITS_TOLERANCE, Tolerance
from tenspan.testing.canaries import CANARIES
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.runs import token_at
from tenspan.testing.verification.batches import FACTOR_WITHOUT_LOGITS
from tenspan.testing.verification.best_beams import best_beam_doubts, greedy_failures
from tenspan.testing.verification.failure import INVALID_ROW, Failure, Kind, and_later, failure_at
from tenspan.testing.verification.invariants import invariant_failures
from tenspan.testing.verification.lengths import length_failures
from tenspan.testing.verification.measurement import (
    Match,
    Measurement,
    Method,
    RowErrors,
    Summary,
    is_distinctive,
)
from tenspan.testing.verification.sampling import sampling_failures
from tenspan.testing.verification.scope import Scope, has_whole_rows
from tenspan.testing.verification.search import search_differences, search_failures
from tenspan.testing.verification.strength import (
    Strength,
    blindness_doubts,
    missed_under_limits,
    sparse_entry_doubts,
)
from tenspan.testing.verification.top_errors import EXACT_LOG_PROBS

LIMITS = ("margin", "max_log_prob", "mean_log_prob", "max_kl", "mean_kl", "scale")
_PRESETS = {  # The strictest comes first.
    "fp32": (1e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-4),
    "fp16": (0.08, 0.08, 0.012, 1.5e-3, 7e-5, 1e-3),
    "bf16": (0.5, 0.5, 0.1, 0.1, 6e-3, 0.01),
    "w8a16": (0.8, 0.8, 0.12, 0.25, 0.012, 0.015),
    "w8a8": (1.5, 3.0, 0.4, 1.0, 0.12, 0.2),
    "fp8": (4.0, 5.0, 0.8, 2.0, 0.2, 0.2),
    "w4a16": (12.0, 12.0, 2.0, 6.0, 1.0, 0.3),
}
_TELLING = ("fp32", "fp16", "bf16")  # The other rows are so wide that gross faults pass them.
_MARGIN_OVER_ROUNDING = 8
_COVERAGE = {"min_coverage": 0.25}
_EXACT_SUM = Tolerance(0.2, 5e-2)
_RESCORE = "the golden scored another run's tokens: score this one"


class StepError(NamedTuple):
    """One error of one step, for a page to show."""

    step: int
    description: str
    share: float  # Of its limit.


class Rule(abc.ABC):
    """Decides what in a measurement fails. It keeps nothing but its name and its limits."""

    POLICIES: ClassVar[Mapping[str, Mapping[str, float]]]  # The default limits, by policy name.
    follows_golden: ClassVar[bool] = True  # A run passes by agreeing with the golden.

    def __init__(self, name: str, limits: Mapping[str, float] | None = None) -> None:
        self.name, self.limits = name, self.POLICIES[name] if limits is None else limits

    @abc.abstractmethod
    def method(self, scope: Scope) -> Method:
        """How to measure `scope`. It raises `ValueError` if this rule cannot judge that."""

    def failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from invariant_failures(measured)
        yield from length_failures(measured, functools.partial(self._may_stop, measured))
        yield from self._own_failures(measured)
        yield from self._coverage(measured)

    @abc.abstractmethod
    def divergences(self, measured: Measurement) -> Iterator[Failure]:
        """The divergences that this rule tolerates."""

    def step_errors(self, match: Match, steps: Sequence[int]) -> Iterator[StepError]:
        return iter(())

    def doubts(self, measured: Measurement) -> Iterator[str]:
        """Why a run without failures is inconclusive, whatever canaries the golden has."""
        return iter(())

    def strength(self, measured: Measurement) -> Strength | None:
        """Its doubts make a run without failures inconclusive too."""
        return None

    def looser_policies(self, scope: Scope) -> list[str]:
        """The presets to try, strictest first, to learn whether rounding explains a failure."""
        return []

    @abc.abstractmethod
    def _own_failures(self, measured: Measurement) -> Iterator[Failure]: ...

    def _may_stop(self, measured: Measurement, match: Match) -> bool:
        """Whether an output that stops before the golden's may have left out an end token."""
        return False

    def _coverage(self, measured: Measurement) -> Iterator[Failure]:
        least, coverage = self.limits.get("min_coverage", 0.0), measured.coverage
        is_low = coverage < least or (self.follows_golden and not coverage)
        # With no output to compare, the missing outputs say it all, unless every one is flaky.
        if is_low if measured.matches else measured.scope.pairs:
            counts = f"{measured.compared_tokens} of {measured.scope.golden_tokens}"
            message = f"only {counts} tokens were compared"
            if any(match.aligned.diverges for match in measured.matches):
                message += "; verify against score(model, run), which cannot diverge"
            yield Failure("coverage", expected=least, actual=coverage, message=message)


class Differs(Rule):
    """Every output must differ from the golden's, as it does when sampling is on."""

    POLICIES: ClassVar = {"differs": {}}
    follows_golden = False

    def method(self, scope: Scope) -> Method:
        return Method(compares_values=False)

    def divergences(self, measured: Measurement) -> Iterator[Failure]:
        for match in measured.matches:
            if match.aligned.diverges:
                yield _divergence(match, "it differs, as it should")

    def _own_failures(self, measured: Measurement) -> Iterator[Failure]:
        for match in measured.matches:
            if not match.aligned.diverges:
                message = "it equals the golden, but a sampled output should differ"
                yield failure_at("token", match.key, message)
        matches = measured.matches if measured.scope.is_sampled else ()
        for request, group in itertools.groupby(matches, lambda match: match.key[0]):
            samples = [match.aligned.tokens for match in group]
            if samples.count(samples[0]) == len(samples) > 1:
                message = f"its {len(samples)} samples are all the same"
                yield Failure("sampler", request, message=message)


class Tolerant(Rule):
    """The run must agree with the golden. A subclass says how much error each value may have."""

    @abc.abstractmethod
    def allowed_margin(self, match: Match, step: int) -> float:
        """How far below the golden's best logit a greedy token may lie, before the factor."""

    @abc.abstractmethod
    def allowed_gap(self, match: Match, step: int, best_logit: float) -> float:
        """How much the difference between two logits of one row may be off."""

    @abc.abstractmethod
    def allowed_log_prob_errors(self, match: Match) -> np.ndarray:
        """One for each compared log-prob, before the factors."""

    @abc.abstractmethod
    def allowed_sum_error(self, match: Match, total: float) -> float:
        """How much a `cum_log_prob` near `total` may be off."""

    @abc.abstractmethod
    def _row_shares(self, errors: RowErrors) -> np.ndarray:
        """Each row's error as a share of its limit."""

    @abc.abstractmethod
    def _row_finding(self, errors: RowErrors, row: int) -> tuple[str, float, float]:
        """The message, `expected` and `actual` for the first row that fails with a finite KL."""

    @abc.abstractmethod
    def _excuse(self, measured: Measurement, match: Match) -> tuple[bool, str]:
        """Whether the output's divergence is tolerated, and why."""

    def _may_exceed(self, errors: Summary, limit: str) -> bool:
        """A look at the whole run's largest error can spare a look at each output."""
        return limit not in self.limits or not errors.is_within(self.limits[limit])

    def divergences(self, measured: Measurement) -> Iterator[Failure]:
        for match in measured.matches:
            aligned = match.aligned
            if aligned.diverges and (excuse := self._excuse(measured, match))[0]:
                yield _divergence(match, excuse[1])
            elif aligned.stops_early and not aligned.drops_end and self._may_stop(measured, match):
                yield _divergence(match, "it stops here, as if by an end token that it left out")

    def doubts(self, measured: Measurement) -> Iterator[str]:
        yield from best_beam_doubts(measured, self)
        yield from sparse_entry_doubts(measured)

    def step_errors(self, match: Match, steps: Sequence[int]) -> Iterator[StepError]:
        for errors in match.row_errors:
            shares = self._row_shares(errors)
            for step in steps:
                if 0 <= (row := step - errors.first_step) < len(shares):
                    text = f"KL {errors.kl[row]:.3g}"
                    if len(errors.mismatches):
                        text += f", {errors.mismatches[row]} values outside the tolerance"
                    yield StepError(step, text, shares[row])
        shares = self._log_prob_shares(match)
        for step in steps:
            if 0 <= step < len(shares):
                actual, expected = match.log_probs[step], match.golden_log_probs[step]
                text = f"log-prob {actual:.5g}, the golden's {expected:.5g}"
                yield StepError(step, text, shares[step])
            if step in match.margins:
                # Not every margin is judged. One that fails is shown as a failure.
                text = f"margin {match.margins[step].gap:.3g}"
                yield StepError(step, text, min(1, self._margin_share(match, step)))

    def _may_stop(self, measured: Measurement, match: Match) -> bool:
        aligned = match.aligned
        has_margin = aligned.shared in match.margins
        if aligned.drops_end and not measured.is_greedy:
            return has_margin  # The checks of sampling and search then judge the end token.
        return aligned.drops_end and has_margin and self._judge_margin(match, aligned.shared)[0]

    def _own_failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from sampling_failures(measured, self)
        yield from search_failures(measured, self)
        checks_log_probs = self._may_exceed(measured.log_prob_errors, "max_log_prob")
        checks_rows = self._may_exceed(measured.kl, "max_kl")
        for match in measured.matches:
            if measured.scope.golden.scored:
                yield from self._scored_tokens(measured.scope, match)
            if match.aligned.diverges and not (excuse := self._excuse(measured, match))[0]:
                yield _divergence(match, excuse[1])
            if checks_log_probs:
                yield from self._log_probs(match)
            yield from self._sum(measured.scope, match)
            yield from self._omissions(match)
            for errors in match.row_errors if checks_rows else ():
                yield from self._rows(match, errors)

    def _scored_tokens(self, scope: Scope, match: Match) -> Iterator[Failure]:
        """A scored golden copies the run's tokens, so each is judged by its margin."""
        aligned = match.aligned
        for step, (best, gap) in match.margins.items():
            is_near_tie, allowed = self._judge_margin(match, step)
            if step < aligned.shared and not is_near_tie:
                message = f"the model prefers another token, and {allowed}"
                yield failure_at("token", match.key, message, step, best, aligned.tokens[step], gap)
        held = scope.golden[aligned.golden_key]
        has_scores = not scope.is_search or "log_probs" in held.fields
        can_judge_choices = has_whole_rows(held) and has_scores
        has_values = len(match.golden_log_probs) or len(match.logits.kl) or match.top
        has_values = has_values or match.golden_cum_log_prob is not None
        if aligned.shared and not has_values and not can_judge_choices:
            message = "against this scored golden only log_probs can judge the tokens"
            yield failure_at("missing", match.key, message, None, "log_probs")

    def _margin_share(self, match: Match, step: int) -> float:
        margin = match.margins[step].gap / match.factor(step)
        return float(_shares(np.float64(margin), self.allowed_margin(match, step)))

    def _judge_margin(self, match: Match, step: int) -> tuple[bool, str]:
        allowed = self.allowed_margin(match, step) * match.factors[step]
        return self._margin_share(match, step) <= 1, f"{allowed:.3g} is allowed"

    def _log_prob_shares(self, match: Match) -> np.ndarray:
        return _shares(match.log_prob_errors, self.allowed_log_prob_errors(match))

    def _log_probs(self, match: Match) -> Iterator[Failure]:
        bad = _over(self._log_prob_shares(match))
        for step in bad[:1]:
            values = float(match.golden_log_probs[step]), float(match.log_probs[step])
            allowed = self.allowed_log_prob_errors(match)[step] * match.factors[step]
            message = _value_message("log-prob", *values, allowed) + and_later(len(bad))
            yield failure_at("log_probs", match.key, message, step, *values)

    def _omissions(self, match: Match) -> Iterator[Failure]:
        bad = [each for each in match.omissions if each.gap > self.allowed_gap(match, each.step, 0)]
        for step, token, gap in bad[:1]:
            message = (
                f"it leaves out token {token}, which the golden puts {gap:.3g} above one that "
            )
            message += f"it lists{and_later(len(bad))}"
            yield failure_at("top_log_probs", match.key, message, step, token)

    def _sum(self, scope: Scope, match: Match) -> Iterator[Failure]:
        expected, actual, owner = match.golden_cum_log_prob, match.cum_log_prob, "the golden's"
        if actual is None or actual == expected:
            return
        if expected is None:
            expected, owner = float(match.log_probs.sum()), "the sum of its own log_probs"
            # A lower sum may count an end token that the output leaves out.
            may_count_end = actual < expected and not scope.is_finished(match.aligned.tokens)
            if not len(match.log_probs) or not math.isfinite(expected + actual) or may_count_end:
                return
        allowed = self.allowed_sum_error(match, expected)
        if not (math.isfinite(error := abs(actual - expected)) and error <= allowed):
            message = _value_message("cum_log_prob", expected, actual, allowed, owner)
            yield failure_at("log_probs", match.key, message, None, expected, actual)

    def _rows(self, match: Match, errors: RowErrors) -> Iterator[Failure]:
        bad = _over(self._row_shares(errors))
        for row in bad[:1]:
            expected = actual = None
            if errors.kl[row] == np.inf and errors.masked:
                message = f"tokens masked (-inf) on one side only: {errors.masked}"
            elif not math.isfinite(errors.kl[row]):
                message = f"the run's or the golden's {INVALID_ROW}"
            else:
                message, expected, actual = self._row_finding(errors, row)
            message, step = message + and_later(len(bad)), errors.first_step + row
            yield failure_at(errors.field, match.key, message, step, expected, actual)


class Exact(Tolerant):
    """The tokens must be equal, beam by beam, and each value within its `atol` and `rtol`."""

    POLICIES: ClassVar = {"exact": LOGITS_TOLERANCE._asdict() | _COVERAGE}

    @property
    def _tolerance(self) -> Tolerance:
        return Tolerance(self.limits["atol"], self.limits["rtol"])

    def method(self, scope: Scope) -> Method:
        _require_scored_samples(scope)
        return Method(tolerance=self._tolerance)

    def looser_policies(self, scope: Scope) -> list[str]:
        return list(_TELLING)

    def allowed_margin(self, match: Match, step: int) -> float:
        return 0.0

    def allowed_gap(self, match: Match, step: int, best_logit: float) -> float:
        return 2 * float(_allowance(self._tolerance, best_logit))

    def allowed_log_prob_errors(self, match: Match) -> np.ndarray:
        expected = match.golden_log_probs
        return np.asarray(_allowance(EXACT_LOG_PROBS, expected) / match.factors[: len(expected)])

    def allowed_sum_error(self, match: Match, total: float) -> float:
        return float(_allowance(_EXACT_SUM, total))

    def _row_shares(self, errors: RowErrors) -> np.ndarray:
        return np.where((errors.mismatches > 0) | ~np.isfinite(errors.kl), np.inf, 0)

    def _row_finding(self, errors: RowErrors, row: int) -> tuple[str, float, float]:
        assert errors.first_mismatch is not None
        token, expected, actual = errors.first_mismatch
        is_top = errors.field == "top_log_probs"
        allowed = float(_allowance(EXACT_LOG_PROBS if is_top else self._tolerance, expected))
        name = f"the log-prob of token {token}" if is_top else f"logit {token}"
        return _value_message(name, expected, actual, allowed), expected, actual

    def _excuse(self, measured: Measurement, match: Match) -> tuple[bool, str]:
        return False, _RESCORE if measured.scope.is_sampled else "exact allows no other token"


class Preset(Tolerant):
    """A token may differ at a near tie, and the errors must be within fixed limits."""

    POLICIES: ClassVar = {
        name: dict(zip(LIMITS, row, strict=True)) | _COVERAGE for name, row in _PRESETS.items()
    }

    def method(self, scope: Scope) -> Method:
        _require_scored_samples(scope)
        margin = self.limits["margin"] if math.isfinite(self.limits["margin"]) else 0.0
        return Method(nearest_beam=scope.is_search, rounding=margin / _MARGIN_OVER_ROUNDING)

    def looser_policies(self, scope: Scope) -> list[str]:
        looser = list(_PRESETS)[list(_PRESETS).index(self.name) + 1 :]
        return [name for name in looser if name in _TELLING or name in scope.precisions]

    def strength(self, measured: Measurement) -> Strength | None:
        if (missed := missed_under_limits(measured, self.limits)) is None:
            return None
        precision = PRECISIONS[self.name]
        doubts = list(blindness_doubts(measured, precision, missed, False))
        return Strength(precision, [CANARIES[name] for name in missed], doubts)

    def allowed_margin(self, match: Match, step: int) -> float:
        return self.limits["margin"]

    def allowed_gap(self, match: Match, step: int, best_logit: float) -> float:
        return self.allowed_margin(match, step) * match.factor(step)

    def allowed_log_prob_errors(self, match: Match) -> np.ndarray:
        return np.full(len(match.golden_log_probs), self.limits["max_log_prob"])

    def allowed_sum_error(self, match: Match, total: float) -> float:
        factor = float(match.factors.mean()) if len(match.factors) else FACTOR_WITHOUT_LOGITS
        mean, largest = self.limits["mean_log_prob"], self.limits["max_log_prob"]
        return (len(match.aligned.tokens) * mean + largest) * factor

    def _row_shares(self, errors: RowErrors) -> np.ndarray:
        return _shares(errors.kl, self.limits["max_kl"])

    def _row_finding(self, errors: RowErrors, row: int) -> tuple[str, float, float]:
        limit, kl = self.limits["max_kl"], float(errors.kl[row])
        return f"KL divergence {kl:.3g}, where {limit:.3g} is allowed", limit, kl

    def _excuse(self, measured: Measurement, match: Match) -> tuple[bool, str]:
        scope, aligned = measured.scope, match.aligned
        if scope.is_sampled:
            return False, _RESCORE
        if scope.is_search:
            outputs = scope.run[match.key], scope.golden[aligned.golden_key]
            is_bare = any({"log_probs", "top_log_probs"}.isdisjoint(o.fields) for o in outputs)
            # A golden with canaries makes such a run inconclusive instead.
            if is_bare and not scope.precisions:
                return False, "it leaves every golden beam, with no log_probs to judge it by"
            # With no shared prefix and no row of values, a swap would go unnoticed.
            is_unjudged = not (aligned.shared or len(match.logits.kl) or match.top)
            if is_unjudged and is_distinctive(aligned.tokens) and scope.golden_has(aligned.tokens):
                return False, "it is the golden's output for another request"
            return True, f"it leaves the golden's beam {aligned.golden_key[1]}, the nearest"
        if aligned.shared not in match.margins:
            return False, "the golden has no logits to show a near tie"
        return self._judge_margin(match, aligned.shared)

    def _may_stop(self, measured: Measurement, match: Match) -> bool:
        step = match.aligned.shared
        if measured.scope.golden.scored:
            return super()._may_stop(measured, match)
        if measured.scope.is_search:
            return measured.leaves_out_ends and len(match.log_probs) > 0
        is_near_tie = step in match.margins and self._judge_margin(match, step)[0]
        return is_near_tie and not measured.shows_ends

    def _allowed_own_error(self, match: Match, step: int) -> float:
        """How far a log-prob may be from the one that the run's own logits give."""
        return 2 * self.limits["max_log_prob"] * match.factor(step)

    def _after_divergence(self, match: Match) -> Iterator[Failure]:
        if (implied := match.implied_log_prob) is not None:
            step, given = len(match.log_probs) - 1, float(match.log_probs[-1])
            if abs(given - implied) > (allowed := self._allowed_own_error(match, step)):
                message = _value_message("log-prob", implied, given, allowed, "its own logits'")
                yield failure_at("log_probs", match.key, message, step, implied, given)

    def _own_failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from super()._own_failures(measured)
        # Wrong log-probs would explain any difference between two searches, and fail by themselves.
        if not self._may_exceed(measured.log_prob_errors, "max_log_prob"):
            yield from search_differences(measured, self)
            yield from greedy_failures(measured, self)
        for match in measured.matches:
            yield from self._after_divergence(match)
        yield from self._mean("log_probs", "log_prob", "log-prob error", measured.log_prob_errors)
        if not measured.kl.is_within(self.limits["mean_kl"]):
            totals: dict[Kind, float] = defaultdict(float)
            for errors in (errors for match in measured.matches for errors in match.row_errors):
                totals[errors.field] += errors.kl.sum()
            kind = max(totals, key=lambda field: (totals[field], field == "logits"))
            yield from self._mean(kind, "kl", "KL divergence", measured.kl)
        slope, limit = measured.slope, self.limits["scale"]
        if slope is not None and abs(slope - 1) > limit:
            message = f"the logits are {slope:.5g} times the golden's; 1 ± {limit:.3g} is allowed"
            yield Failure("scale", expected=limit, actual=abs(slope - 1), message=message)

    def _mean(self, kind: Kind, limit: str, noun: str, errors: Summary) -> Iterator[Failure]:
        """The mean of n errors must be at most `mean_limit + max_limit / n`."""
        # An error that is not finite has already failed at its own step.
        if (mean := errors.mean) is not None and math.isfinite(mean):
            allowed = self.limits[f"mean_{limit}"] + self.limits[f"max_{limit}"] / errors.size
            if mean > allowed:
                message = f"the mean {noun} is {mean:.3g}, where {allowed:.3g} is allowed"
                yield Failure(kind, expected=allowed, actual=mean, message=message)


def _require_scored_samples(scope: Scope) -> None:
    golden = scope.golden
    if scope.is_sampled and (
        not golden.scored
        or any(o.tokens and not has_whole_rows(o) for o in golden.outputs.values())
    ):
        raise ValueError(
            f"a run sampled at temperature {scope.run.temperature:g} follows no golden: verify it "
            "against score(model, run) (`tenspan record --score`), which holds the model's logits "
            'for its own tokens, or use the policy "differs"'
        )


def _divergence(match: Match, message: str) -> Failure:
    aligned, step = match.aligned, match.aligned.shared
    margin = match.margins[step].gap if step in match.margins else None
    tokens = aligned.golden_tokens[step], token_at(aligned.tokens, step)
    return failure_at("token", match.key, message, step, *tokens, margin)


def _allowance(tolerance: Tolerance, expected: np.ndarray | float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(tolerance.atol + tolerance.finite_rtol * np.abs(expected))


def _shares(errors: np.ndarray | np.float64, allowed: np.ndarray | float) -> np.ndarray:
    """Each error over its limit. An error that is not finite gives inf or NaN, under any limit."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(errors == 0, 0, errors / allowed)


def _over(shares: np.ndarray) -> list[int]:
    return list(np.flatnonzero(~(shares <= 1)).tolist())


def _value_message(
    name: str, expected: float, actual: float, allowed: float, owner: str = "the golden's"
) -> str:
    return f"{name} is {actual:.5g} and {owner} {expected:.5g}; ±{allowed:.3g} is allowed"
