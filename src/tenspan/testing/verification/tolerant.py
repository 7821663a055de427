"""The checks of every rule under which a run must agree with the golden."""

import abc
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tenspan.testing.verification.best_beams import best_beam_doubts
from tenspan.testing.verification.failure import INVALID_ROW, Failure, and_later, failure_at
from tenspan.testing.verification.measurement import (
    Match,
    Measurement,
    RowErrors,
    Summary,
)
from tenspan.testing.verification.rules import Rule, StepError, divergence_of
from tenspan.testing.verification.sampling import coincidence_doubts, sampling_failures, seed_doubts
from tenspan.testing.verification.scope import Scope, has_whole_rows
from tenspan.testing.verification.search import search_doubts, search_failures
from tenspan.testing.verification.strength import sparse_entry_doubts
from tenspan.testing.verification.sums import nearest_sum, uncounted_steps

OWN_SUM = "the sum of its own log_probs"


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

    def failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from (found := list(super().failures(measured)))
        if not found:  # Values that are wrong say nothing of what the sampler should have drawn.
            yield from self._choice_failures(measured)

    def _choice_failures(self, measured: Measurement) -> Iterator[Failure]:
        return sampling_failures(measured, measured.own_draws, self)

    def divergences(self, measured: Measurement) -> Iterator[Failure]:
        for match in measured.matches:
            aligned = match.aligned
            if aligned.diverges and (excuse := self._excuse(measured, match))[0]:
                yield divergence_of(match, excuse[1])
            elif aligned.stops_early and not aligned.drops_end and self._may_stop(measured, match):
                yield divergence_of(match, "it stops here, as if by an end token that it left out")

    def doubts(self, measured: Measurement) -> Iterator[str]:
        yield from best_beam_doubts(measured, self)
        yield from search_doubts(measured, self)
        yield from seed_doubts(measured)
        yield from coincidence_doubts(measured)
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
        if not aligned.drops_end or aligned.shared not in match.margins:
            return False
        may_draw = (
            measured.scope.is_sampled and aligned.golden_tokens[-1] not in measured.stops.kept_ends
        )
        # The checks of sampling and search judge the end token themselves.
        return may_draw or measured.scope.is_search or self._judge_margin(match, aligned.shared)[0]

    def _own_failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from sampling_failures(measured, measured.draws, self)
        yield from search_failures(measured, self)
        checks_log_probs = self._may_exceed(measured.log_prob_errors, "max_log_prob")
        checks_rows = self._may_exceed(measured.kl, "max_kl")
        for match in measured.matches:
            if measured.scope.golden.scored:
                yield from self._scored_tokens(measured.scope, match)
            if match.aligned.diverges and not (excuse := self._excuse(measured, match))[0]:
                yield divergence_of(match, excuse[1])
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
        has_values = len(match.golden_log_probs) or match.has_rows
        has_values = has_values or match.golden_cum_log_prob is not None
        if aligned.shared and not has_values and not can_judge_choices:
            message = "against this scored golden only log_probs can judge the tokens"
            yield failure_at("missing", match.key, message, None, "log_probs")

    def _margin_share(self, match: Match, step: int) -> float:
        margin = match.margins[step].gap / match.factor(step)
        return float(shares_of(np.float64(margin), self.allowed_margin(match, step)))

    def _judge_margin(self, match: Match, step: int) -> tuple[bool, str]:
        allowed = self.allowed_margin(match, step) * match.factors[step]
        return self._margin_share(match, step) <= 1, f"a margin of {allowed:.3g} is allowed"

    def _log_prob_shares(self, match: Match) -> np.ndarray:
        return shares_of(match.log_prob_errors, self.allowed_log_prob_errors(match))

    def _log_probs(self, match: Match) -> Iterator[Failure]:
        bad = _over(self._log_prob_shares(match))
        for step in bad[:1]:
            values = float(match.golden_log_probs[step]), float(match.log_probs[step])
            allowed = self.allowed_log_prob_errors(match)[step] * match.factors[step]
            message = value_message("log-prob", *values, allowed) + and_later(len(bad))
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
            expected, owner = own_sum(scope, match), OWN_SUM
            if expected is None:
                return
        allowed = self.allowed_sum_error(match, expected)
        if not (math.isfinite(error := abs(actual - expected)) and error <= allowed):
            message = value_message("cum_log_prob", expected, actual, allowed, owner)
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


def own_sum(scope: Scope, match: Match) -> float | None:
    """The sum of an output's log-probs, if it has a `cum_log_prob` that must equal that."""
    total, given = float(match.own_log_probs.sum()), match.cum_log_prob
    if given is None or not len(match.own_log_probs) or not math.isfinite(total + given):
        return None
    forced = match.own_log_probs[: uncounted_steps(scope)]
    # A lower sum may count an end token that the output leaves out.
    if given < total - forced.sum() and not scope.is_finished(match.aligned.tokens):
        return None
    return nearest_sum(total, given, forced)


def shares_of(errors: np.ndarray | np.float64, allowed: np.ndarray | float) -> np.ndarray:
    """Each error over its limit. An error that is not finite gives inf or NaN, under any limit."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(errors == 0, 0, errors / allowed)


def _over(shares: np.ndarray) -> list[int]:
    return list(np.flatnonzero(~(shares <= 1)).tolist())


def value_message(
    name: str, expected: float, actual: float, allowed: float, owner: str = "the golden's"
) -> str:
    return f"{name} is {actual:.5g} and {owner} {expected:.5g}; ±{allowed:.3g} is allowed"
