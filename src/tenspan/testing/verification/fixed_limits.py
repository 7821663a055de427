"""The rules whose limits are the same for every model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tenspan.ops.comparison.tolerances import LOGITS_TOLERANCE, Tolerance
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.runs import describe
from tenspan.testing.verification.batches import FACTOR_WITHOUT_LOGITS
from tenspan.testing.verification.best_beams import greedy_failures
from tenspan.testing.verification.failure import Failure, Kind, failure_at
from tenspan.testing.verification.measurement import (
    Match,
    Measurement,
    Method,
    RowErrors,
    Summary,
    is_distinctive,
)
from tenspan.testing.verification.noise import greatest_lift
from tenspan.testing.verification.scope import Scope, has_whole_rows, log_probs_in
from tenspan.testing.verification.search import search_differences
from tenspan.testing.verification.strength import (
    NO_VALUES_REMEDY,
    Strength,
    blindness_doubts,
    missed_faults,
    missed_under_limits,
)
from tenspan.testing.verification.tolerant import Tolerant, shares_of, value_message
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
_SCORING_FIELDS = frozenset({"log_probs", "top_log_probs", "logits"})
_TELLING = ("fp32", "fp16", "bf16")  # The other rows are so wide that gross faults pass them.
_MARGIN_OVER_ROUNDING = 8
_USUAL_LIFT = 5e-4  # A softmax that sums in one float32 lifts the average log-prob by less.
_COVERAGE = {"min_coverage": 0.25}
_EXACT_SUM = Tolerance(0.2, 5e-2)
_NO_TIE_SHOWN = "the golden has no logits to show a near tie: store top_log_probs in it"
_RESCORE = "the golden scored another run's tokens: score this one"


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

    def doubts(self, measured: Measurement) -> Iterator[str]:
        yield from super().doubts(measured)
        # The canaries of such a golden say the same under the other policies.
        if measured.is_bare_sample and measured.scope.precisions:
            yield f"sampled tokens alone say little of the model that gave them: {NO_VALUES_REMEDY}"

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
        return value_message(name, expected, actual, allowed), expected, actual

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
        lift, rounding = greatest_lift(PRECISIONS[self.name], 1), margin / _MARGIN_OVER_ROUNDING
        return Method(nearest_beam=scope.is_search, lift=lift, rounding=rounding)

    def looser_policies(self, scope: Scope) -> list[str]:
        looser = list(_PRESETS)[list(_PRESETS).index(self.name) + 1 :]
        return [name for name in looser if name in _TELLING or name in scope.precisions]

    def doubts(self, measured: Measurement) -> Iterator[str]:
        yield from super().doubts(measured)
        unseen = [m.key for m in measured.matches if measured.scope.has_unseen_stop(m.aligned)]
        for key in unseen[:1]:
            yield (
                f"{describe(*key)} stops elsewhere than the golden's, and no end token shows "
                "whether it may: keep each output's end token, and state end_id"
            )
        inside = filter(measured.stops.stops_inside_beam, measured.stops.outputs)
        for key in [a.key for a in inside if not (unseen or measured.stops.lists_end(a))][:1]:
            yield (
                f"{describe(*key)} stops inside one of the golden's beams, which lists no end "
                "token there: keep the run's end tokens, or store more top_log_probs"
            )
        diverged = (m for m in measured.matches if measured.is_greedy and m.aligned.diverges)
        for key in [m.key for m in diverged if m.aligned.shared not in m.margins][:1]:
            yield f"{describe(*key)} diverges, and {_NO_TIE_SHOWN}"

    def strength(self, measured: Measurement) -> Strength | None:
        if (missed := missed_under_limits(measured, self.limits)) is None:
            return None
        precision = PRECISIONS[self.name]
        doubts = list(blindness_doubts(measured, precision, missed, False))
        return Strength(precision, missed_faults(measured, missed), doubts)

    def allowed_margin(self, match: Match, step: int) -> float:
        return self.limits["margin"]

    def allowed_gap(self, match: Match, step: int, best_logit: float) -> float:
        return self.allowed_margin(match, step) * match.factor(step)

    def allowed_log_prob_errors(self, match: Match) -> np.ndarray:
        return np.full(len(match.golden_log_probs), self.limits["max_log_prob"])

    def allowed_sum_error(self, match: Match, total: float) -> float:
        factor = float(match.factors.mean()) if len(match.factors) else FACTOR_WITHOUT_LOGITS
        mean, largest = self.limits["mean_log_prob"], self.limits["max_log_prob"]
        return (len(match.aligned.tokens) * mean + largest) * factor + self._softmax_lift(match)

    def _softmax_lift(self, match: Match) -> float:
        """Of an output's sum. Its own log-probs show it, and are judged one by one."""
        if not match.most_lift:
            return 0.0
        unshown = len(match.aligned.tokens) - len(match.golden_log_probs)
        return float(match.lifts.sum()) + unshown * min(match.most_lift, _USUAL_LIFT)

    def _row_shares(self, errors: RowErrors) -> np.ndarray:
        return shares_of(errors.kl, self.limits["max_kl"])

    def _row_finding(self, errors: RowErrors, row: int) -> tuple[str, float, float]:
        limit, kl = self.limits["max_kl"], float(errors.kl[row])
        return f"KL divergence {kl:.3g}, where {limit:.3g} is allowed", limit, kl

    def _excuse(self, measured: Measurement, match: Match) -> tuple[bool, str]:
        scope, aligned = measured.scope, match.aligned
        if scope.is_sampled:
            return False, _RESCORE
        if scope.is_search:
            outputs = scope.run[match.key], scope.golden[aligned.golden_key]
            is_bare = any(_SCORING_FIELDS.isdisjoint(output.fields) for output in outputs)
            # A golden with canaries makes such a run inconclusive instead.
            if is_bare and not scope.precisions:
                return False, "it leaves every golden beam, with no log_probs to judge it by"
            # With no shared prefix and no row of values, a swap would go unnoticed.
            is_unjudged = not (aligned.shared or match.has_rows)
            if is_unjudged and is_distinctive(aligned.tokens) and scope.golden_has(aligned.tokens):
                return False, "it is the golden's output for another request"
            return True, f"it leaves the golden's beam {aligned.golden_key[1]}, the nearest"
        if aligned.shared not in match.margins:
            return self._may_be_tied(scope, match), _NO_TIE_SHOWN
        return self._judge_margin(match, aligned.shared)

    def _may_be_tied(self, scope: Scope, match: Match) -> bool:
        """At a near tie, each side's best token has about the same share, and at most half."""
        step = match.aligned.shared
        sides = match.log_probs, log_probs_in(scope.golden[match.aligned.golden_key])
        if min(map(len, sides)) <= step:
            return False
        ours, theirs = (float(side[step]) for side in sides)
        allowed = self.limits["max_log_prob"] * match.factor(step)
        return abs(ours - theirs) <= allowed and bool(np.logaddexp(ours, theirs) <= allowed)

    def _may_stop(self, measured: Measurement, match: Match) -> bool:
        step = match.aligned.shared
        if measured.scope.golden.scored:
            return super()._may_stop(measured, match)
        scope, aligned = measured.scope, match.aligned
        is_unseen = scope.has_unseen_stop(aligned)  # Such a stop makes the run inconclusive.
        if scope.is_search:
            if not (aligned.stops_early and scope.end_ids):
                return is_unseen
            shortfall = measured.stops.end_shortfall(aligned)
            is_candidate = not shortfall or shortfall <= self.allowed_gap(match, step, 0)
            return is_candidate and (
                is_unseen or measured.stops.accounts_for_stop(aligned, match.own_log_probs)
            )
        if step in match.margins:
            return self._judge_margin(match, step)[0] and (
                is_unseen or not measured.stops.shows_ends
            )
        # A token that ties with an end token has at most half the chance.
        longer = scope.golden[aligned.golden_key] if aligned.stops_early else scope.run[match.key]
        log_probs = log_probs_in(longer)[step:]
        most = self.limits["max_log_prob"] * FACTOR_WITHOUT_LOGITS - math.log(2)
        return is_unseen and len(log_probs) > 0 and bool(log_probs[0] <= most)

    def _allowed_own_error(self, match: Match, step: int) -> float:
        """How far a log-prob may be from the one that the run's own row gives."""
        return 2 * self.limits["max_log_prob"] * match.factor(step)

    def _after_divergence(self, match: Match) -> Iterator[Failure]:
        for step, implied, source in match.implied:
            given = float(match.log_probs[step])
            if abs(given - implied) > (allowed := self._allowed_own_error(match, step)):
                message = value_message("log-prob", implied, given, allowed, source)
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


def _allowance(tolerance: Tolerance, expected: np.ndarray | float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(tolerance.atol + tolerance.finite_rtol * np.abs(expected))
