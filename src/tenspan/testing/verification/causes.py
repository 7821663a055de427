"""Naming the pattern behind a run's failures."""

import dataclasses
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from tenspan.testing.masks import MILDEST_MASK
from tenspan.testing.runs import FIELDS, Entries, Key, RequestId, describe
from tenspan.testing.verification.batches import Job, compare_rows
from tenspan.testing.verification.biases import bias_cause
from tenspan.testing.verification.calibrated import Calibrated, preset_rule
from tenspan.testing.verification.detection import Anomaly, anomalies
from tenspan.testing.verification.distortions import distortion
from tenspan.testing.verification.entries import MAX_LOG_PROB, errors_of
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measure import measure
from tenspan.testing.verification.measurement import (
    LEADING_TOKENS,
    Match,
    Measurement,
    is_distinctive,
)
from tenspan.testing.verification.noise import Noise
from tenspan.testing.verification.patterns import DECODE, EVERY_STEP, PADDING, step_pattern
from tenspan.testing.verification.rules import Rule
from tenspan.testing.verification.scope import Pair, Scope
from tenspan.testing.verification.signatures import SIGNATURES, TEMPERATURE_CAUSE, UNNORMALISED
from tenspan.testing.verification.steps import new_steps
from tenspan.testing.verification.tolerant import Tolerant

PASSES_UNDER = "it passes under"

_EXPLAINED_KINDS = ("token", "scale", *FIELDS)
_SAMPLE_ROWS, _SAMPLE_OUTPUTS = 8, 4  # A diagnosis looks no further, which bounds its cost.
_FITTED_ROWS, _FITTED_OUTPUTS = 32, 8
_MAX_SWAPPED = 32
_MAX_SHARE = 10  # Far more of a signature than this is some other fault.
_LEFT_OVER = 0.25  # A fit explains an error if it leaves less than this share of it.
_CONTRAST = 4  # A group of steps is at fault if its errors are this many times another's.

_PENALTY = "tokens are not chosen by the logits: a penalty or a bias left on, or a bad draft taken"
_OTHER_PASS = (
    "tokens miss the best of their own values only by as much as rounding: the values are from "
    "another pass than the tokens, or a mild penalty or bias is left on"
)
_FORCED_END = "an end token is forced at the last step, as by forced_eos_token_id: turn that off"
_CERTAIN_START = (
    "the forced first token has a log-prob of 0: give the model's own values, from before any "
    "logits processor"
)
_BANNED_END = (
    "each token that was missed is an end token: the engine may ban those, as a least length or "
    "llama.cpp's ignore_eos does, so turn that off"
)
_FULL_CONTEXT = "the engine's context may be full at {:,} tokens: give it a longer one"
_ROUND_CONTEXT = 256  # An engine's context is nearly always a multiple of this.
_GROWN_PROMPTS = (
    "each prompt ends with its own output: the engine appends to the list that it is given, so "
    "give it list(prompt)"
)
_NO_LOG_PROBS = "the engine gives NaN, null or a stand-in where a log-prob belongs"
_SHIFTED = "rows are one step off: each holds what belongs to the token before or after it"


def with_causes(failures: list[Failure], measured: Measurement, rule: Rule) -> list[Failure]:
    if failures and _has_grown_prompts(measured.scope):
        return [dataclasses.replace(failure, cause=_GROWN_PROMPTS) for failure in failures]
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
                next(iter(own.values()))
                if is_all_swaps
                else _pattern(measured, others, blamed, rule)
            )
        if common in (None, EVERY_STEP) and not chooses_badly:
            found = filter(None, (common, _rounding(measured, rule)))
            common = "; ".join(found) or _padding_by_tokens(measured, failed)
    penalised = {(failure.request, failure.beam) for failure in chooses_badly}
    choice = _OTHER_PASS if not blamed and _are_near_ties(measured, rule) else _PENALTY

    bans_ends = _misses_only_ends(measured.scope, [*blamed, *chooses_badly])

    def cause_of(failure: Failure) -> str | None:
        key = (failure.request, failure.beam)
        if key in own and failure.kind in (*_EXPLAINED_KINDS, "sampler", "length"):
            return own[key]
        if _is_forced_end(measured.scope, failure):
            return _FORCED_END
        if bans_ends and failure.kind in ("sampler", "token"):
            return _BANNED_END
        if failure.kind == "length" and (size := _round_context(measured.scope, failure)):
            return _FULL_CONTEXT.format(size)
        if key in penalised and failure.kind in ("sampler", "token") and common is None:
            return choice
        if failure.kind in _EXPLAINED_KINDS or (key in penalised and failure.kind == "sampler"):
            return common
        return failure.cause

    return [dataclasses.replace(failure, cause=cause_of(failure)) for failure in failures]


def _pattern(
    measured: Measurement, failed: list[Match], blamed: list[Failure], rule: Rule
) -> str | None:
    firsts = [match.log_probs[0] for match in measured.matches if len(match.log_probs)]
    if measured.scope.forced_tokens and firsts and not any(firsts):
        return _CERTAIN_START
    if _has_stand_ins(measured):
        return _NO_LOG_PROBS
    # A NaN or a one-sided mask is its own explanation.
    if not (measured.kl.is_within() and measured.log_prob_errors.is_within()):
        return None
    if any((match.log_probs == np.inf).any() for match in failed):
        return None
    sample = (failed or measured.matches)[:_SAMPLE_OUTPUTS]
    if 2 * sum(any(_shifts(measured, match)) for match in sample) >= max(len(sample), 1):
        return _SHIFTED
    kinds = {failure.kind for failure in blamed}
    if kinds == {"token"} and _prefers_new_tokens(measured, blamed):
        return _PENALTY
    if cause := _distortion(measured, failed or measured.matches, kinds):
        return cause
    if any(m.odd_entry.kind == "token" for m in failed if m.odd_entry is not None):
        return None
    # Entries that add up to exactly 1 may also come from an engine that is sure and wrong.
    odd = [m for m in failed if m.odd_entry is not None and m.odd_entry.value != 1]
    positive = [m for m in failed if (m.log_probs > MAX_LOG_PROB).any()]
    if odd or positive:
        is_usual = all((m.log_probs > MAX_LOG_PROB).mean() > 0.5 for m in positive)
        return UNNORMALISED if is_usual and len(odd + positive) == len(failed) else None
    if (noise := measured.noise) is not None and isinstance(rule, Calibrated) and noise.fields:
        return _calibrated_pattern(measured, noise, rule.tolerance)
    if _short_prompts_only(measured, failed):
        return PADDING
    return DECODE if _decode_only(failed or measured.matches, blamed) else None


def _has_grown_prompts(scope: Scope) -> bool:
    """A loop may append the last token too, or stop before that."""

    def has_grown(pair: Pair) -> bool:
        tokens = pair.output.tokens
        prompts = [each.prompts.get(pair.key[0], []) for each in (scope.golden, scope.run)]
        return any(p[-len(added) :] == added for p in prompts for added in (tokens, tokens[:-1]))

    telling = [pair for pair in scope.pairs if is_distinctive(pair.output.tokens)]
    return bool(telling) and all(map(has_grown, telling))


def _is_forced_end(scope: Scope, failure: Failure) -> bool:
    is_last = failure.step is not None and failure.step + 1 == scope.stopping.max_new_tokens
    return is_last and failure.kind in ("token", "sampler") and failure.actual in scope.end_ids


def _misses_only_ends(scope: Scope, failures: list[Failure]) -> bool:
    ends = {*scope.golden.end_ids, *scope.run.end_ids}
    are_ends = (f.kind in ("token", "sampler") and f.expected in ends for f in failures)
    return bool(failures) and all(are_ends)


def _round_context(scope: Scope, failure: Failure) -> int | None:
    """The usual size of context, if any, that an output which stops early just fills."""
    if failure.request not in scope.golden.prompts or failure.actual is None:
        return None
    total = len(scope.golden.prompts[failure.request]) + failure.actual
    is_early = failure.expected is None or failure.actual < failure.expected
    # The last token needs no place, so some engines give one more.
    return total - total % _ROUND_CONTEXT if is_early and total % _ROUND_CONTEXT <= 1 else None


def _are_near_ties(measured: Measurement, rule: Rule) -> bool:
    """Whether another pass of a correct engine could have chosen each lesser token."""
    lesser = ((m, *m.lesser_choice) for m in measured.matches if m.lesser_choice)
    return isinstance(rule, Tolerant) and all(
        gap <= rule.allowed_gap(match, step, 0) for match, step, (_, gap) in lesser
    )


def _has_stand_ins(measured: Measurement) -> bool:
    odd = [m.odd_entry.value for m in measured.matches if m.odd_entry is not None]
    if any(not value > MILDEST_MASK for value in odd):
        return True
    return -np.inf < measured.log_prob_range[0] <= MILDEST_MASK


def _prefers_new_tokens(measured: Measurement, blamed: list[Failure]) -> bool:
    """Whether right values come with wrong choices, each of which avoids an earlier token."""
    matches = {match.key: match for match in measured.matches}
    for failure in blamed:
        match = matches[failure.request, failure.beam]  # type: ignore[index]
        seen = match.aligned.prompt + match.aligned.tokens[: failure.step]
        # Rows of values show whether the token was their best. Log-probs alone leave it open.
        is_open = not match.shows_choices and (match.has_rows or len(match.log_probs))
        may_be_lesser = match.lesser_choice is not None or is_open
        if failure.expected not in seen or not may_be_lesser:
            return False
    return measured.is_greedy


def _distortion(measured: Measurement, failed: list[Match], kinds: Set[str]) -> str | None:
    if kinds & {"scale", "logits", "context_logits"} and (t := _temperature_of_logits(measured)):
        return TEMPERATURE_CAUSE.format(t)
    alignments = [match.aligned for match in failed[:_FITTED_OUTPUTS]]
    steps = new_steps(measured.scope, alignments, _FITTED_ROWS)
    if steps is None or not steps.entries:
        return None
    noise = None
    if measured.noise is not None:
        places = zip(steps.owners, steps.steps, strict=True)
        noise = np.array([failed[owner].noise[step] for owner, step in places])
    field = next((field for field in steps.entries if field in kinds), next(iter(steps.entries)))
    return distortion(steps, field, noise)


def _calibrated_pattern(measured: Measurement, noise: Noise, tolerance: float) -> str | None:
    if cause := bias_cause(noise.fields[0], tolerance):
        return cause
    judged = ((each, list(anomalies(each, each.run, tolerance))) for each in noise.fields)
    field, found = next((pair for pair in judged if pair[1]), (None, []))
    if field is None or field.steps is not noise.new:
        return None
    alignments = [match.aligned for match in measured.matches]
    return _signature_cause(found) or step_pattern(field, alignments, tolerance)


def _signature_cause(found: list[Anomaly]) -> str | None:
    """Signatures may share a cause, and one of them that fits speaks for the others."""

    def causes(some: list[Anomaly]) -> set[str]:
        return {SIGNATURES[anomaly.subject].cause(1) for anomaly in some}

    fitting = [anomaly for anomaly in found if abs(anomaly.value) < _MAX_SHARE]
    if any(anomaly.test != "signature" for anomaly in found) or causes(fitting) != causes(found):
        return None
    clearest = max(fitting, key=lambda anomaly: abs(anomaly.value) / anomaly.limit)
    return SIGNATURES[clearest.subject].cause(clearest.value)


def _rounding(measured: Measurement, rule: Rule) -> str | None:
    """A fault can be as large as any rounding, so a looser policy that passes excuses nothing."""
    scope = measured.scope
    unused: dict[str, Any] = {"tolerance": None} | ({} if scope.is_sampled else {"rounding": 0})
    for looser in (preset_rule(name, scope) for name in rule.looser_policies(scope)):
        method = looser.method(scope)
        if method._replace(**unused) != measured.method._replace(**unused):
            measured = measure(scope, method)
        if not any(looser.failures(measured)):
            strength = looser.strength(measured)
            if any(looser.doubts(measured)) or (strength and strength.doubts):
                return None
            return (
                f"{PASSES_UNDER} {looser.name}, so the engine is either that coarse or has a "
                "fault of that size"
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
    sources |= _first_row_sources(measured.scope, failed[:_MAX_SWAPPED])
    swaps = {}
    for (request, beam), (owner, is_sure) in sources.items():
        is_mutual = (owner, beam) in sources and sources[owner, beam][0] == request
        if is_sure or is_mutual:
            cause = f"swapped requests: {describe(request)} has the output of {describe(owner)}"
            swaps[request, beam] = cause
    return swaps


def _first_row_sources(scope: Scope, failed: list[Match]) -> dict[Key, tuple[RequestId, bool]]:
    """The outputs whose first step fits another's golden far better than its own.

    A scored golden copies a swapped output's tokens, so only that step can show whose it is.
    """
    alignments = [match.aligned for match in failed if match.aligned.compared]
    steps = new_steps(scope, alignments, 1) if len(alignments) > 1 else None
    if steps is None or not steps.entries or len(steps.rows) != len(alignments):
        return {}
    entries, sources = next(iter(steps.entries.values())), {}
    for row, aligned in enumerate(alignments):
        own = Entries(*(np.repeat(a[row : row + 1, :5], len(alignments), 0) for a in entries))
        errors = errors_of(own, steps.rows)
        sizes = np.where((errors.columns >= 0).all(1) & (errors.counts > 2), errors.sizes, np.inf)
        other = alignments[int(sizes.argmin())]
        if other.prompt != aligned.prompt and sizes.min() < _LEFT_OVER * errors.sizes[row]:
            sources[aligned.key] = other.key[0], True
    return sources


def _shifts(measured: Measurement, match: Match) -> Iterator[bool]:
    """For each thing that the output holds, whether it fits the golden far better a step off."""
    scope, aligned = measured.scope, match.aligned
    output, expected = scope.run[match.key], scope.golden[aligned.golden_key]

    def fits(actual: Any, wanted: Any, count: int) -> bool:
        def error(first: slice, second: slice) -> float:
            if isinstance(actual, np.ndarray):
                return float(np.abs(actual[first] - wanted[second]).mean())
            (rows,), _ = compare_rows([Job(actual[first], wanted[second])])
            return float((np.sqrt(rows.kl) * rows.factors).mean())

        count = min(count, _SAMPLE_ROWS)
        if count < 3 or actual.shape[1:] != wanted.shape[1:]:
            return False
        early, late, whole = slice(0, count - 1), slice(1, count), slice(0, count)
        return min(error(early, late), error(late, early)) < _LEFT_OVER * error(whole, whole)

    yield fits(match.log_probs, match.golden_log_probs, len(match.golden_log_probs))
    length = len(aligned.prompt)
    contexts = [scope.rows(side.context_logits, length) for side in (output, expected)]
    generated = [scope.logits(output), scope.golden_logits(expected)]
    for (actual, wanted), count in ((generated, aligned.compared), (contexts, length)):
        yield actual is not None and wanted is not None and fits(actual, wanted, count)
    if match.top is not None and (rows := scope.golden_top_rows(expected)) is not None:
        yield _tops_are_shifted(match.leading_tops, rows.best_tokens[: aligned.compared].tolist())
    count = min(len(aligned.tokens), len(aligned.golden_tokens), LEADING_TOKENS + 1)
    ours, theirs = aligned.tokens[:count], aligned.golden_tokens[:count]
    if aligned.shared <= 1 and count > 3 and len(set(ours)) > 2:
        yield ours[1:] == theirs[:-1] or ours[:-1] == theirs[1:]


def _tops_are_shifted(actual: Sequence[int], expected: Sequence[int]) -> bool:
    """Given the best token of each step on both sides."""

    def agreeing(first: Sequence[int], second: Sequence[int]) -> int:
        return sum(a == b for a, b in zip(first, second, strict=False))

    shifted = max(agreeing(actual[1:], expected), agreeing(actual, expected[1:]))
    return shifted >= max(3, 0.75 * (len(actual) - 1), agreeing(actual, expected) + 2)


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


def _levels(matches: list[Match]) -> tuple[np.ndarray, np.ndarray]:
    """The count and the sum of the errors of the prompt's pass, and of the decode steps.

    The errors are in units of a log-prob.
    """
    prefill, decode = np.zeros((2, 2))
    for match in matches:
        kl = match.logits.kl if len(match.logits.kl) or match.top is None else match.top.kl
        generated = np.sqrt(2 * kl) if len(kl) else match.log_prob_errors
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
    return PADDING if is_most and not _level(measured.matches)[0] else None


def _several_requests(matches: list[Match]) -> bool:
    return len({match.key[0] for match in matches}) > 1
