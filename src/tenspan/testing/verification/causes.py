"""Naming the pattern behind a run's failures."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.runs import FIELDS, Key, RequestId, describe
from tenspan.testing.softmax import log_probs_of
from tenspan.testing.verification.batches import Job, compare_rows
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measure import measure
from tenspan.testing.verification.measurement import (
    LEADING_TOKENS,
    Match,
    Measurement,
    is_distinctive,
    joined,
)
from tenspan.testing.verification.rules import Rule

_EXPLAINED_KINDS = ("token", "scale", *FIELDS)
_SAMPLE_ROWS, _SAMPLE_OUTPUTS = 8, 4  # A diagnosis looks no further, which bounds its cost.
_LEFT_OVER = 0.25  # A fit explains an error if it leaves less than this share of it.
_CONTRAST = 4  # A group of steps is at fault if its errors are this many times another's.

_PENALTY = "tokens are not chosen by the logits: a penalty or a bias left on, or a bad draft taken"
_DECODE = "decode steps only, while the prompt's pass is right: check positions and the KV cache"
_PADDING = "short prompts only, while the longest is right: check padding and the attention mask"


def with_causes(failures: list[Failure], measured: Measurement, rule: Rule) -> list[Failure]:
    blamed = [failure for failure in failures if failure.kind in _EXPLAINED_KINDS]
    # Of the sampler's failures, only that of a greedy token has both a step and a right answer.
    chooses_badly = [
        f for f in failures if f.kind == "sampler" and None not in (f.step, f.expected)
    ]
    failed_keys = {(failure.request, failure.beam) for failure in blamed}
    failed = [match for match in measured.matches if match.key in failed_keys]
    own = _swaps(measured, failed)
    common = None
    if blamed:
        others = [match for match in failed if match.key not in own]
        is_all_swaps = own and not others
        with np.errstate(invalid="ignore"):  # Both sides may have a log-prob of -inf.
            common = (
                next(iter(own.values())) if is_all_swaps else _pattern(measured, others, blamed)
            )
        if common is None and not chooses_badly:
            common = _rounding(measured, rule) or _padding_by_tokens(measured, failed)
    penalised = {(failure.request, failure.beam) for failure in chooses_badly}

    def cause_of(failure: Failure) -> str | None:
        key = (failure.request, failure.beam)
        if key in own and failure.kind in (*_EXPLAINED_KINDS, "sampler", "length"):
            return own[key]
        if key in penalised and failure.kind in ("sampler", "token") and common is None:
            return _PENALTY
        if failure.kind in _EXPLAINED_KINDS or (key in penalised and failure.kind == "sampler"):
            return common
        return failure.cause

    return [dataclasses.replace(failure, cause=cause_of(failure)) for failure in failures]


def _pattern(measured: Measurement, failed: list[Match], blamed: list[Failure]) -> str | None:
    # A NaN or a one-sided mask is its own explanation.
    if not (measured.kl.is_within() and measured.log_prob_errors.is_within()):
        return None
    if any((match.log_probs == np.inf).any() for match in failed):
        return None
    sample = (failed or measured.matches)[:_SAMPLE_OUTPUTS]
    if 2 * sum(any(_shifts(measured, match)) for match in sample) >= max(len(sample), 1):
        return "rows are one step off: each holds what belongs to the token before or after it"
    kinds, temperature = {failure.kind for failure in blamed}, None
    if kinds & {"scale", "logits", "context_logits"}:
        temperature = _temperature_of_logits(measured)
    elif "log_probs" in kinds:
        temperature = _temperature_of_log_probs(measured, sample)
    if temperature:
        return f"a temperature of {temperature:.3g} is applied to values that should be without one"
    if _short_prompts_only(measured, failed):
        return _PADDING
    return _DECODE if _decode_only(failed or measured.matches, blamed) else None


def _rounding(measured: Measurement, rule: Rule) -> str | None:
    for looser in rule.looser_rules():
        method = looser.method(measured.scope)
        if method.nearest_beam != measured.method.nearest_beam:
            measured = measure(measured.scope, method)
        if not any(looser.failures(measured)):
            return (
                f"it passes under {looser.name}: rounding, if the engine is that coarse, "
                "or else a small fault"
            )
    return None


def _swaps(measured: Measurement, failed: list[Match]) -> dict[Key, str]:
    """The outputs whose tokens, or the best tokens of whose logits, are another request's."""
    golden = measured.scope.golden
    owners = {tuple(golden[key].tokens[:LEADING_TOKENS]): key[0] for key in golden if failed}
    sources: dict[Key, tuple[RequestId, bool]] = {}
    for match in failed:
        for tokens in (match.aligned.tokens, match.leading_tops):
            start = tuple(tokens[:LEADING_TOKENS])
            owner = owners.get(start, match.key[0])
            is_own = owner == match.key[0] or start == (*match.aligned.golden_tokens[: len(start)],)
            if not is_own:
                sources[match.key] = owner, is_distinctive(start)
    swaps = {}
    for (request, beam), (owner, is_sure) in sources.items():
        is_mutual = (owner, beam) in sources and sources[owner, beam][0] == request
        if is_sure or is_mutual:
            cause = f"swapped requests: {describe(request)} has the output of {describe(owner)}"
            swaps[request, beam] = cause
    return swaps


def _shifts(measured: Measurement, match: Match) -> Iterator[bool]:
    """For each thing that the output holds, whether it fits the golden far better a step off."""
    scope, aligned = measured.scope, match.aligned
    output, expected = scope.run[match.key], scope.golden[aligned.golden_key]

    def fits(actual: Tensor | np.ndarray, wanted: Tensor | np.ndarray, count: int) -> bool:
        def error(first: slice, second: slice) -> float:
            if isinstance(actual, Tensor) and isinstance(wanted, Tensor):
                (rows,), _ = compare_rows([Job(actual[first], wanted[second])])
                return float((np.sqrt(rows.kl) * rows.factors).mean())
            return float(np.abs(np.subtract(actual[first], wanted[second])).mean())

        count = min(count, _SAMPLE_ROWS)
        if count < 3 or actual.shape[1:] != wanted.shape[1:]:
            return False
        early, late, whole = slice(0, count - 1), slice(1, count), slice(0, count)
        return min(error(early, late), error(late, early)) < _LEFT_OVER * error(whole, whole)

    yield fits(match.log_probs, match.golden_log_probs, len(match.golden_log_probs))
    length = len(aligned.prompt)
    contexts = [scope.rows(side.context_logits, length) for side in (output, expected)]
    generated = [scope.logits(side) for side in (output, expected)]
    for (actual, wanted), count in ((generated, aligned.compared), (contexts, length)):
        yield actual is not None and wanted is not None and fits(actual, wanted, count)
    count = min(len(aligned.tokens), len(aligned.golden_tokens), LEADING_TOKENS + 1)
    ours, theirs = aligned.tokens[:count], aligned.golden_tokens[:count]
    if aligned.shared <= 1 and count > 3 and len(set(ours)) > 2:
        yield ours[1:] == theirs[:-1] or ours[:-1] == theirs[1:]


def _temperature_of_logits(measured: Measurement) -> float | None:
    """One over the slope that nearly every row has, if there is such a slope."""
    # Engines scale the rows that they sample from, and may leave the prompt's alone.
    fit = measured.generated_fit if len(measured.generated_fit.slopes) else measured.context_fit
    slopes = fit.slopes[np.isfinite(fit.slopes)]
    if len(slopes) < 2 or (slope := float(np.median(slopes))) <= 0:
        return None
    is_common = np.percentile(abs(slopes - slope), 75) < _LEFT_OVER * abs(slope - 1)
    # Noise that is unrelated to the golden also lowers the slope, but moves the best token.
    keeps_order = fit.same_tops / len(fit.slopes) > 1 - _LEFT_OVER
    return 1 / slope if is_common and keeps_order else None


def _temperature_of_log_probs(measured: Measurement, sample: list[Match]) -> float | None:
    """The temperature at which the golden's logits give the run's log-probs, if any does."""
    scope, parts = measured.scope, []
    for match in sample:
        logits = scope.logits(scope.golden[match.aligned.golden_key])
        tokens = match.aligned.tokens[: min(len(match.golden_log_probs), _SAMPLE_ROWS)]
        if logits is not None and tokens and 0 <= min(tokens) <= max(tokens) < logits.shape[1]:
            parts.append((tokens, logits[: len(tokens)], match.log_probs[: len(tokens)]))
    if sum(len(tokens) for tokens, _, _ in parts) < 3:
        return None

    def residuals(temperature: float) -> np.ndarray:
        return joined(log_probs_of(t, logits, temperature) - given for t, logits, given in parts)

    temperature, unexplained = 1.0, residuals(1.0)
    errors = unexplained
    for _ in range(5):  # These are Gauss-Newton steps on the temperature's logarithm.
        slopes = (residuals(temperature * np.exp(1e-3)) - errors) / 1e-3
        if not slopes @ slopes > 0:
            return None
        temperature *= float(np.exp(np.clip(-(slopes @ errors) / (slopes @ slopes), -1, 1)))
        errors = residuals(temperature)
    return temperature if abs(errors).sum() < _LEFT_OVER * abs(unexplained).sum() else None


def _levels(matches: list[Match]) -> tuple[np.ndarray, np.ndarray]:
    """The count and the sum of the errors of the prompt's pass, and of the decode steps.

    The errors are in units of a log-prob.
    """
    prefill, decode = np.zeros((2, 2))
    for match in matches:
        generated = np.sqrt(2 * match.logits.kl) if len(match.logits.kl) else match.log_prob_errors
        for errors in (*(np.sqrt(2 * errors.kl) for errors in match.context), generated[:1]):
            prefill += len(errors), errors.sum()
        decode += len(generated[1:]), generated[1:].sum()
    return prefill, decode


def _level(matches: list[Match]) -> np.ndarray:
    return np.asarray(np.add(*_levels(matches)))


def _stands_out(level: np.ndarray, other: np.ndarray) -> bool:
    (count, total), (other_count, other_total) = level, other
    return bool(count and other_count and total / count > _CONTRAST * other_total / other_count)


def _decode_only(failed: list[Match], blamed: list[Failure]) -> bool:
    prefill, decode = _levels(failed)
    is_prefill_blamed = any(f.step is not None and f.step <= 0 for f in blamed)
    return not is_prefill_blamed and _stands_out(decode, prefill)


def _split_by_padding(
    measured: Measurement, failed: list[Match]
) -> tuple[list[Match], list[Match]]:
    """The outputs of the longest prompts and of the others, or none if any of the first failed."""
    most = max((len(match.aligned.prompt) for match in measured.matches), default=0)
    if not failed or any(len(match.aligned.prompt) == most for match in failed):
        return [], []
    longest = [match for match in measured.matches if len(match.aligned.prompt) == most]
    return longest, [match for match in measured.matches if len(match.aligned.prompt) < most]


def _short_prompts_only(measured: Measurement, failed: list[Match]) -> bool:
    longest, padded = _split_by_padding(measured, failed)
    prefill, decode = _levels(longest)
    noisy = [match for match in padded if _stands_out(_level([match]), prefill + decode)]
    if not noisy or 2 * len(noisy) < len(padded):
        return False
    # Wrong positions also hurt short prompts most, but they spare the prompt's pass, and do not
    # spare the longest prompt's decoding.
    return _stands_out(_levels(noisy)[0], prefill) or (
        _several_requests(noisy) and not _stands_out(decode, prefill)
    )


def _padding_by_tokens(measured: Measurement, failed: list[Match]) -> str | None:
    """For a run that holds no values."""
    _, padded = _split_by_padding(measured, failed)
    is_most = 0 < len(padded) <= 2 * len(failed) and _several_requests(failed)
    return _PADDING if is_most and not _level(measured.matches)[0] else None


def _several_requests(matches: list[Match]) -> bool:
    return len({match.key[0] for match in matches}) > 1
