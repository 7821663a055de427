"""Naming the pattern behind a run's failures."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.runs.output import FIELDS
from tenspan.testing.runs.values import Key, RequestId, describe
from tenspan.testing.softmax import log_probs_of
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.figures import row_figures
from tenspan.testing.verification.judging import Verdict
from tenspan.testing.verification.match import LEADING_TOKENS, Match, is_telling
from tenspan.testing.verification.matching import logits_of, usable_logits
from tenspan.testing.verification.series import Sum, joined
from tenspan.testing.verification.statistics import Totals

_EXPLAINED_KINDS = ("token", "scale", *FIELDS)
_SAMPLE_ROWS, _SAMPLE_OUTPUTS = 8, 4  # a diagnosis looks no further, so its cost is bounded
_LEFT_OVER = 0.25  # a fit explains an error if it leaves less than this share
_CONTRAST = 4  # one group of steps is at fault if its errors are this many times the other's

PENALTY = "tokens are not chosen by the logits: a penalty or a bias left on, or a bad draft taken"
DECODE = "decode steps only, while the prompt's pass is right: check positions and the KV cache"
PADDING = "short prompts only, while the longest is right: check padding and the attention mask"


def with_causes(
    failures: list[Failure], verdict: Verdict, looser_preset: Callable[[], str | None]
) -> list[Failure]:
    blamed = [failure for failure in failures if failure.kind in _EXPLAINED_KINDS]
    # Of the sampler's failures, only that of a greedy token has both a step and a right answer.
    chooses_badly = [
        f for f in failures if f.kind == "sampler" and None not in (f.step, f.expected)
    ]
    failed_keys = {(failure.request, failure.beam) for failure in blamed}
    failed = [match for match in verdict.matches if match.key in failed_keys]
    own = _swaps(verdict, failed)
    common = None
    if blamed and verdict.policy.name != "differs":
        others = [match for match in failed if match.key not in own]
        is_all_swaps = own and not others
        with np.errstate(invalid="ignore"):  # both sides may have a log-prob of -inf
            common = next(iter(own.values())) if is_all_swaps else _pattern(verdict, others, blamed)
        if common is None and not chooses_badly:
            common = _rounding(looser_preset()) or _padding_by_tokens(verdict, failed)
    penalised = {(failure.request, failure.beam) for failure in chooses_badly}

    def cause_of(failure: Failure) -> str | None:
        key = (failure.request, failure.beam)
        if key in own and failure.kind in (*_EXPLAINED_KINDS, "sampler", "length"):
            return own[key]
        if key in penalised and failure.kind in ("sampler", "token") and common is None:
            return PENALTY
        if failure.kind in _EXPLAINED_KINDS or (key in penalised and failure.kind == "sampler"):
            return common
        return failure.cause

    return [dataclasses.replace(failure, cause=cause_of(failure)) for failure in failures]


def _pattern(verdict: Verdict, failed: list[Match], blamed: list[Failure]) -> str | None:
    # A NaN or a one-sided mask is its own explanation.
    totals = verdict.totals
    if not (totals.kl.is_within() and totals.log_prob_errors.is_within()):
        return None
    if any((match.log_probs == np.inf).any() for match in failed):
        return None
    sample = (failed or verdict.matches)[:_SAMPLE_OUTPUTS]
    if _is_shifted(verdict, sample):
        return "rows are one step off: each holds what belongs to the token before or after it"
    if temperature := _temperature(verdict, blamed, sample):
        return f"a temperature of {temperature:.3g} is applied to values that should be without one"
    if _short_prompts_only(verdict, failed):
        return PADDING
    return DECODE if _decode_only(failed or verdict.matches, blamed) else None


def _rounding(preset: str | None) -> str | None:
    if preset is None:
        return None
    return (
        f"it passes under {preset}: rounding, if the engine is that coarse, or else a small fault"
    )


def _swaps(verdict: Verdict, failed: list[Match]) -> dict[Key, str]:
    """The outputs whose tokens, or the best tokens of whose logits, are another request's."""
    golden = verdict.scope.golden
    owners = {tuple(golden[key].tokens[:LEADING_TOKENS]): key[0] for key in golden if failed}
    sources: dict[Key, tuple[RequestId, bool]] = {}
    for match in failed:
        for tokens in (match.tokens, match.leading_tops):
            start = tuple(tokens[:LEADING_TOKENS])
            owner = owners.get(start, match.key[0])
            if (
                start
                and owner != match.key[0]
                and start != tuple(match.golden_tokens[: len(start)])
            ):
                sources[match.key] = owner, is_telling(start)
    swaps = {}
    for (request, beam), (owner, is_sure) in sources.items():
        is_mutual = (owner, beam) in sources and sources[owner, beam][0] == request
        if is_sure or is_mutual:
            cause = f"swapped requests: {describe(request)} has the output of {describe(owner)}"
            swaps[request, beam] = cause
    return swaps


def _is_shifted(verdict: Verdict, sample: list[Match]) -> bool:
    votes = [any(_shifts(verdict, match)) for match in sample]
    return 2 * sum(votes) >= max(len(votes), 1)


def _shifts(verdict: Verdict, match: Match) -> Iterator[bool]:
    """For each thing that the output holds, whether it fits the golden far better a step off."""
    scope = verdict.scope
    output, expected = scope.run[match.key], scope.golden[match.golden_key]

    def fits(actual: Tensor | np.ndarray, wanted: Tensor | np.ndarray, count: int) -> bool:
        def error(first: slice, second: slice) -> float:
            if isinstance(actual, Tensor) and isinstance(wanted, Tensor):
                return float(np.sqrt(row_figures(actual[first], wanted[second])["kl"]).mean())
            return float(np.abs(np.subtract(actual[first], wanted[second])).mean())

        count = min(count, _SAMPLE_ROWS)
        if count < 3 or actual.shape[1:] != wanted.shape[1:]:
            return False
        early, late, whole = slice(0, count - 1), slice(1, count), slice(0, count)
        return min(error(early, late), error(late, early)) < _LEFT_OVER * error(whole, whole)

    yield fits(match.log_probs, match.golden_log_probs, len(match.log_probs))
    length = len(match.prompt)
    contexts = [usable_logits(scope, side.context_logits, length) for side in (output, expected)]
    generated = [logits_of(scope, side) for side in (output, expected)]
    for (actual, wanted), count in ((generated, match.compared), (contexts, length)):
        yield actual is not None and wanted is not None and fits(actual, wanted, count)
    ours, theirs = match.tokens[: LEADING_TOKENS + 1], match.golden_tokens[: LEADING_TOKENS + 1]
    if match.shared <= 1 and len(set(ours)) > 2:
        count = min(len(ours), len(theirs)) - 1
        yield count > 2 and (
            ours[1:][:count] == theirs[:count] or ours[:count] == theirs[1:][:count]
        )


def _temperature(verdict: Verdict, blamed: list[Failure], sample: list[Match]) -> float | None:
    kinds = {failure.kind for failure in blamed}
    if kinds & {"scale", "logits", "context_logits"}:
        return _temperature_of_logits(verdict.totals)
    return _temperature_of_log_probs(verdict, sample) if "log_probs" in kinds else None


def _temperature_of_logits(totals: Totals) -> float | None:
    """One over the slope that nearly every row has, if there is such a slope."""
    # Engines scale the rows that they sample from, and may leave the prompt's alone.
    fit = totals.generated if totals.generated.rows else totals.context
    slopes = fit.slopes[np.isfinite(fit.slopes)].astype(np.float64)
    if len(slopes) < 2 or (slope := float(np.median(slopes))) <= 0:
        return None
    is_common = np.percentile(abs(slopes - slope), 75) < _LEFT_OVER * abs(slope - 1)
    # Noise that is unrelated to the golden also lowers the slope, but moves the best token.
    keeps_order = fit.same_tops / fit.rows > 1 - _LEFT_OVER
    return 1 / slope if is_common and keeps_order else None


def _temperature_of_log_probs(verdict: Verdict, sample: list[Match]) -> float | None:
    """The temperature at which the golden's logits give the run's log-probs, if any does."""
    scope, parts = verdict.scope, []
    for match in sample:
        logits = logits_of(scope, scope.golden[match.golden_key])
        tokens = match.tokens[: min(len(match.log_probs), _SAMPLE_ROWS)]
        if logits is not None and tokens and 0 <= min(tokens) <= max(tokens) < logits.shape[1]:
            parts.append((tokens, logits[: len(tokens)], match.log_probs[: len(tokens)]))
    if sum(len(tokens) for tokens, _, _ in parts) < 3:
        return None

    def residuals(temperature: float) -> np.ndarray:
        return joined(log_probs_of(t, logits, temperature) - given for t, logits, given in parts)

    temperature, unexplained = 1.0, residuals(1.0)
    errors = unexplained
    for _ in range(5):  # Gauss-Newton steps on the logarithm of the temperature
        slopes = (residuals(temperature * np.exp(1e-3)) - errors) / 1e-3
        if not slopes @ slopes > 0:
            return None
        temperature *= float(np.exp(np.clip(-(slopes @ errors) / (slopes @ slopes), -1, 1)))
        errors = residuals(temperature)
    return temperature if abs(errors).sum() < _LEFT_OVER * abs(unexplained).sum() else None


def _levels(matches: list[Match]) -> tuple[Sum, Sum]:
    """The errors of the prompt's pass and of the decode steps, all in units of a log-prob."""
    prefill, decode = Sum(), Sum()
    for match in matches:
        generated = np.sqrt(2 * match.logits.kl) if len(match.logits.kl) else match.log_prob_errors
        for errors in match.context:
            prefill.add(np.sqrt(2 * errors.kl))
        prefill.add(generated[:1])
        decode.add(generated[1:])
    return prefill, decode


def _level(matches: list[Match]) -> Sum:
    prefill, decode = _levels(matches)
    return prefill + decode


def _stands_out(errors: Sum, others: Sum) -> bool:
    ours, theirs = errors.mean, others.mean
    return ours is not None and theirs is not None and ours > _CONTRAST * theirs


def _decode_only(failed: list[Match], blamed: list[Failure]) -> bool:
    prefill, decode = _levels(failed)
    is_prefill_blamed = any(f.step is not None and f.step <= 0 for f in blamed)
    return not is_prefill_blamed and _stands_out(decode, prefill)


def _split_by_padding(verdict: Verdict, failed: list[Match]) -> tuple[list[Match], list[Match]]:
    """The outputs of the longest prompts and of the others, or none if any of the first failed."""
    most = max((len(match.prompt) for match in verdict.matches), default=0)
    if not failed or any(len(match.prompt) == most for match in failed):
        return [], []
    longest = [match for match in verdict.matches if len(match.prompt) == most]
    return longest, [match for match in verdict.matches if len(match.prompt) < most]


def _short_prompts_only(verdict: Verdict, failed: list[Match]) -> bool:
    longest, padded = _split_by_padding(verdict, failed)
    prefill, decode = _levels(longest)
    noisy = [match for match in padded if _stands_out(_level([match]), prefill + decode)]
    if not noisy or 2 * len(noisy) < len(padded):
        return False
    # Wrong positions also hurt short prompts most, but they spare the prompt's pass, and do not
    # spare the longest prompt's decoding.
    return _stands_out(_levels(noisy)[0], prefill) or (
        _several_requests(noisy) and not _stands_out(decode, prefill)
    )


def _padding_by_tokens(verdict: Verdict, failed: list[Match]) -> str | None:
    """For a run that holds no values."""
    _, padded = _split_by_padding(verdict, failed)
    is_most = 0 < len(padded) <= 2 * len(failed) and _several_requests(failed)
    return PADDING if is_most and not _level(verdict.matches).count else None


def _several_requests(matches: list[Match]) -> bool:
    return len({match.key[0] for match in matches}) > 1
