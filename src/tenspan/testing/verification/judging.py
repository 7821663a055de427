"""Applying a policy's limits to what was measured."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from tenspan.testing.runs.output import token_at
from tenspan.testing.verification.failure import UNUSABLE_ROW, Failure, failure_at
from tenspan.testing.verification.match import Match, RowErrors, is_telling
from tenspan.testing.verification.matching import Measurement
from tenspan.testing.verification.policy import EXACT_SUM, Policy, allowance
from tenspan.testing.verification.series import Summary


class Verdict:
    """A measurement under one policy. Going through `failures()` fills in `divergences`."""

    def __init__(self, measured: Measurement, policy: Policy) -> None:
        self.scope, self.matches, self.policy = measured.scope, measured.matches, policy
        self.totals, self._inexcusable = measured.totals, measured.failures
        self.divergences: list[Failure] = []  # those that are tolerated
        self.compared_tokens = sum(match.compared + match.drops_end for match in self.matches)
        self.golden_tokens = self.scope.golden_tokens
        self.coverage = min(self.compared_tokens / max(self.golden_tokens, 1), 1.0)
        golden = self.scope.golden
        self._full_length = (
            golden.max_new_tokens
            or self.scope.run.max_new_tokens
            or max((len(golden[key].tokens) for key in golden), default=0)
        )

    def failures(self) -> Iterator[Failure]:
        yield from self._inexcusable
        # One look at the whole run spares a look at each output, when nothing is over its limit.
        has_bad_log_probs = self._may_exceed(self.totals.log_prob_errors, "max_log_prob")
        has_bad_rows = self._may_exceed(self.totals.kl, "max_kl")
        judges_equal_tokens = self.scope.golden.scored or self.policy.name == "differs"
        for match in self.matches:
            if judges_equal_tokens or match.tokens != match.golden_tokens:
                yield from self._tokens(match)
                yield from self._length(match)
            if has_bad_log_probs:
                yield from self._log_probs(match)
            yield from self._sum(match)
            for errors in match.row_errors if has_bad_rows else ():
                yield from self._rows(match, errors)
        if self.policy._is_preset:
            yield from self._means()
            yield from self._scale()
        yield from self._coverage()

    def _may_exceed(self, errors: Summary, limit: str) -> bool:
        return not self.policy._is_preset or not errors.is_within(self.policy._limit(limit))

    def _tokens(self, match: Match) -> Iterator[Failure]:
        if self.policy.name == "differs":
            if match.diverges:
                self.divergences.append(_divergence(match, "it differs, as it should"))
            else:
                message = "it equals the golden, but a sampled output should differ"
                yield failure_at("token", match.key, message)
            return
        if self.scope.golden.scored:
            yield from self._scored_tokens(match)
        if match.diverges:
            tolerated, message = self._excuse(match)
            if tolerated:
                self.divergences.append(_divergence(match, message))
            else:
                yield _divergence(match, message)

    def _scored_tokens(self, match: Match) -> Iterator[Failure]:
        """They equal the golden's whatever they are, so only its values can vouch for them."""
        for step, (best, margin) in match.margins.items():
            is_near_tie, allowed = self._judge_margin(match, step)
            if step < match.shared and not is_near_tie:
                message = f"the model prefers another token, and {allowed}"
                yield failure_at(
                    "token", match.key, message, step, best, match.tokens[step], margin
                )
        has_logits = self.scope.golden[match.golden_key].logits is not None
        if match.shared and not match.has_values and (self.scope.is_search or not has_logits):
            message = "against this scored golden only log_probs can judge the tokens"
            yield failure_at("missing", match.key, message, None, "log_probs")

    def _judge_margin(self, match: Match, step: int) -> tuple[bool, str]:
        limit, factor = self.policy._limit("margin"), float(match.factors[step])
        margin = match.margins[step][1] / factor
        return margin <= limit and math.isfinite(margin), f"{limit * factor:.3g} is allowed"

    def _excuse(self, match: Match) -> tuple[bool, str]:
        """Whether a divergence is tolerated, and why."""
        scope = self.scope
        if scope.run.temperature > 0:
            return False, "the golden scored another run's tokens: score this one"
        if not self.policy._is_preset:
            return False, "exact allows no other token"
        if scope.is_search:
            outputs = scope.run[match.key], scope.golden[match.golden_key]
            if any(output.log_probs is None for output in outputs):
                return False, "it leaves every golden beam, with no log_probs to judge it by"
            # With no shared prefix there is nothing to judge, so a swap would go unnoticed.
            if not match.shared and self._is_telling_output(match.tokens):
                return False, "it is the golden's output for another request"
            return True, f"it leaves the golden's beam {match.golden_key[1]}, the nearest"
        if match.shared not in match.margins:
            return False, "the golden has no logits to show a near tie"
        return self._judge_margin(match, match.shared)

    def _is_telling_output(self, tokens: list[int]) -> bool:
        return is_telling(tokens) and tokens in self._by_hash.get(hash(tuple(tokens)), ())

    @functools.cached_property
    def _by_hash(self) -> dict[int, list[list[int]]]:
        """The golden's outputs. Tuples as keys would copy every token."""
        found: dict[int, list[list[int]]] = {}
        for output in self.scope.golden._outputs.values():
            found.setdefault(hash(tuple(output.tokens)), []).append(output.tokens)
        return found

    def _length(self, match: Match) -> Iterator[Failure]:
        golden, length, expected = self.scope.golden, len(match.tokens), len(match.golden_tokens)
        if not match.diverges and length != expected and not match.drops_end:
            message = f"it has {length} new tokens and the golden {expected}"
            yield failure_at("length", match.key, message, match.shared, expected, length)
        elif match.diverges or (golden.scored and not match.drops_end):
            full = self._full_length
            is_ended = 0 < length < full and match.tokens[-1] == golden.end_id
            # make_drafts cuts a golden short, and the run should then stop at the same step.
            is_cut = not golden.scored and match.golden_tokens[-1] != golden.end_id
            if length != full and not is_ended and not (is_cut and length == expected):
                wanted = expected if is_cut else full
                message = f"it has {length} new tokens: neither {wanted}, nor fewer ended by end_id"
                yield failure_at("length", match.key, message, min(length, wanted), wanted, length)

    def _log_probs(self, match: Match) -> Iterator[Failure]:
        actual, expected = match.log_probs, match.golden_log_probs
        allowed = self.policy._allowed_log_prob_errors(expected, match.factors)
        if self.policy._is_preset:
            bad = _over(match.log_prob_errors, self.policy._limit("max_log_prob"))
        else:
            bad = np.flatnonzero(~_within(actual, expected, allowed))
        for step in bad[:1].tolist():
            values = float(expected[step]), float(actual[step])
            message = _value_message("log-prob", *values, allowed[step]) + _and_later(len(bad))
            yield failure_at("log_probs", match.key, message, step, *values)

    def _sum(self, match: Match) -> Iterator[Failure]:
        if match.sums is None:
            return
        expected, actual = map(np.float64, match.sums)
        if self.policy._is_preset:
            mean, most = map(self.policy._limit, ("mean_log_prob", "max_log_prob"))
            allowed = (len(match.tokens) * mean + most) * match.mean_factor
        else:
            allowed = float(allowance(EXACT_SUM, expected))
        if not _within(actual, expected, allowed):
            message = _value_message("cum_log_prob", *match.sums, allowed)
            yield failure_at("log_probs", match.key, message, None, *match.sums)

    def _rows(self, match: Match, errors: RowErrors) -> Iterator[Failure]:
        limit = self.policy._limit("max_kl")
        row, count = errors.first_outside, errors.outside
        if self.policy._is_preset and (count := len(bad := _over(errors.kl, limit))):
            row = bad.item(0)
        if not count:
            return
        values: tuple[float | None, float | None] = None, None
        if errors.first_masked is not None and errors.first_masked[0] == row:
            message = f"tokens masked (-inf) on one side only: {errors.first_masked[1]}"
        elif math.isnan(errors.kl[row]):
            message = f"the run's or the golden's {UNUSABLE_ROW}"
        elif self.policy._is_preset or errors.first_mismatch is None:
            values = limit, float(errors.kl[row])
            message = f"KL divergence {errors.kl[row]:.3g}, where {limit:.3g} is allowed"
        else:
            token, expected, actual = errors.first_mismatch
            allowed = float(allowance(self.policy._logits_tolerance, expected))
            values = expected, actual
            message = _value_message(f"logit {token}", expected, actual, allowed)
        step = errors.first_step + row
        yield failure_at(errors.name, match.key, message + _and_later(count), step, *values)

    def _means(self) -> Iterator[Failure]:
        totals = self.totals
        # An error that is not finite has already failed where it lies.
        if excess := self._excess_mean(totals.log_prob_errors, "mean_log_prob", "max_log_prob"):
            yield _run_failure("log_probs", "the mean log-prob error", *excess)
        if excess := self._excess_mean(totals.kl, "mean_kl", "max_kl"):
            generated = sum(match.logits.kl.sum() for match in self.matches)
            kind = "logits" if 2 * generated >= totals.kl.total else "context_logits"
            yield _run_failure(kind, "the mean KL divergence", *excess)

    def _excess_mean(self, errors: Summary, mean: str, most: str) -> tuple[float, float] | None:
        if (found := errors.mean) is None or not math.isfinite(found):
            return None
        allowed = self.policy._limit(mean) + self.policy._limit(most) / errors.count
        return (allowed, found) if found > allowed else None

    def _scale(self) -> Iterator[Failure]:
        slope, limit = self.totals.slope, self.policy._limit("scale")
        if slope is not None and abs(slope - 1) > limit:
            message = f"the logits are {slope:.5g} times the golden's; 1 ± {limit:.3g} is allowed"
            yield Failure("scale", expected=limit, actual=abs(slope - 1), message=message)

    def _coverage(self) -> Iterator[Failure]:
        least = self.policy._limit("min_coverage")
        is_low = self.coverage < least or (self.policy.name != "differs" and not self.coverage)
        # With no output to compare, what is missing says it all, unless every one is flaky.
        if (is_low and self.matches) or (not self.matches and any(self.scope.paired())):
            message = f"only {self.compared_tokens} of {self.golden_tokens} tokens were compared"
            if any(match.diverges for match in self.matches):
                message += "; verify against score(model, run), which cannot diverge"
            yield Failure("coverage", expected=least, actual=self.coverage, message=message)


def _divergence(match: Match, message: str) -> Failure:
    step = match.shared
    margin = match.margins[step][1] if step in match.margins else None
    tokens = token_at(match.golden_tokens, step), token_at(match.tokens, step)
    return failure_at("token", match.key, message, step, *tokens, margin)


def _over(figures: np.ndarray, limit: float) -> np.ndarray:
    """Where a figure exceeds its limit. One that is not finite exceeds any."""
    return np.flatnonzero(~(np.isfinite(figures) & (figures <= limit)))


def _within(
    actual: np.ndarray | np.float64, expected: np.ndarray | np.float64, allowed: np.ndarray | float
) -> np.ndarray:
    """An infinity matches only itself, and a NaN nothing."""
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual - expected)
    return np.asarray((actual == expected) | (np.isfinite(errors) & (errors <= allowed)))


def _value_message(name: str, expected: float, actual: float, allowed: float) -> str:
    return f"{name} is {actual:.5g} and the golden's {expected:.5g}; ±{allowed:.3g} is allowed"


def _and_later(bad_steps: int) -> str:
    later = bad_steps - 1
    return f" (and {later} later step{'s' * (later > 1)})" if later else ""


def _run_failure(kind: str, figure: str, allowed: float, found: float) -> Failure:
    message = f"{figure} is {found:.3g}, where {allowed:.3g} is allowed"
    return Failure(kind, expected=allowed, actual=found, message=message)
