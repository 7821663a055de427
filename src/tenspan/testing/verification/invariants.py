"""What must hold under every rule, whatever its limits."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from tenspan.testing.masks import MILDEST_MASK
from tenspan.testing.runs import (
    FIELDS,
    VALUES,
    Key,
    Run,
    fills_context,
    held_top_rows,
    lacking,
    prompt_fault,
    response_faults,
    shape_faults,
    shared_prefix,
    top_entries,
    values_in,
)
from tenspan.testing.verification.entries import MAX_LOG_PROB
from tenspan.testing.verification.failure import INVALID_ROW, Failure, Kind, failure_at
from tenspan.testing.verification.measurement import Match, Measurement
from tenspan.testing.verification.scope import Scope

_UNIFORM_SLACK = 0.1
_FORCED = "the model's settings force the start of every output"


def invariant_failures(measured: Measurement) -> Iterator[Failure]:
    for check in (_empty_entries, _presence, _prompts, _fields, _responses, _equal_beams):
        yield from check(measured.scope)
    if measured.method.compares_values:
        yield from _uncompared_fields(measured.scope)
    for match in measured.matches:
        yield from _impossible_values(measured, match)
        yield from _impossible_log_probs(measured, match)
        yield from _impossible_entries(match)


def _presence(scope: Scope) -> Iterator[Failure]:
    golden, run = scope.golden, scope.run
    if not golden.prompts:
        yield Failure("missing", message="the golden has no prompts, so nothing can be checked")
    for key, golden_key in scope.expected_keys():
        if key not in run:
            is_unreturned = key[1] > 0 and (key[0], 0) in run
            hint = "; if it returns only the best beams, pass sequences" if is_unreturned else ""
            yield failure_at("missing", key, f"the run has no such output{hint}")
        elif golden_key not in golden:
            yield failure_at("missing", key, "the golden has no such output")
    by_text = {str(request): request for request in golden.prompts}
    for request, beam in run:
        if request not in golden.prompts:
            alike = by_text.get(str(request))  # JSON turns the keys of a mapping into strings.
            hint = "" if alike is None else f", but has {alike!r}, an id of another type"
            yield failure_at("unexpected", (request, beam), f"the golden has no such request{hint}")
        elif beam >= scope.beams:
            message = f"only {scope.beams} of each request should be here (sequences sets that)"
            yield failure_at("unexpected", (request, beam), message)


def _prompts(scope: Scope) -> Iterator[Failure]:
    for request, prompt in scope.golden.prompts.items():
        given = scope.run.prompts.get(request)
        if given is None and (request, 0) in scope.run:
            yield Failure("prompt", request, message="the run has an output but no prompt")
        elif given is not None and (fault := prompt_fault(prompt, given, "the prompt")):
            yield Failure("prompt", request, None, *fault[1:], message=fault.message)


def _fields(scope: Scope) -> Iterator[Failure]:
    if not scope.pairs:
        return
    named = scope.fields
    in_golden = _holdings(scope.golden, (pair.golden_key for pair in scope.pairs))
    in_run = _holdings(scope.run, (pair.key for pair in scope.pairs))
    for name in VALUES:
        for key in in_golden.get(name, ()):
            message = f"in the golden, it lacks the {name} of other outputs"
            yield failure_at("missing", key, message, None, name)
        if name not in in_run:
            if named is not None and name in named:
                yield Failure("missing", expected=name, message=f"the run holds no {name}")
        elif named is not None and name not in named and name in FIELDS:
            message = f"the run holds {name}, which fields does not name"
            yield Failure("unexpected", actual=name, message=message)
        else:
            for key in in_run[name]:
                message = f"it lacks the {name} of other outputs"
                yield failure_at("missing", key, message, None, name)


def _empty_entries(scope: Scope) -> Iterator[Failure]:
    """A server may have no entry for a step, but one that has none for any was not asked."""
    for key, output, _, _ in scope.pairs:
        if (held := top_entries(output)) is not None and len(held) and not held.arrays()[0].any():
            message = "its top_log_probs are empty at every step"
            yield failure_at("missing", key, message, None, "top_log_probs")


def _uncompared_fields(scope: Scope) -> Iterator[Failure]:
    if not scope.pairs or not (scope.fields or scope.run.may_have_lost_values):
        return
    in_golden = _holdings(scope.golden, (pair.golden_key for pair in scope.pairs))
    comparable, outputs = set(in_golden), [pair.golden_output for pair in scope.pairs]
    for field in ("logits", "context_logits"):
        if any(held_top_rows(output, field) is not None for output in outputs):
            comparable.add(field)
    if "logits" in comparable:
        comparable.add("top_log_probs")
    for name in sorted((scope.fields or set()) - comparable):
        message = f"fields names {name}, but the golden holds none to compare with"
        yield Failure("missing", expected=name, message=message)
    if scope.fields is None and in_golden:
        message = (
            "the run's folder holds only tokens, and may have lost its value files: restore them, "
            "or pass fields=[] (--fields '') if it never had any"
        )
        yield Failure("missing", message=message)


def _holdings(run: Run, keys: Iterable[Key]) -> dict[str, list[Key]]:
    """For each value that any of these outputs holds, the outputs that wrongly lack it."""

    unique, outputs = list(dict.fromkeys(keys)), run.outputs
    variants = {values_in(outputs[key]) for key in unique}
    return {
        name: [] if all(name in held for held in variants) else lacking(run, unique, name)[1]
        for name in set().union(*variants)
    }


def _responses(scope: Scope) -> Iterator[Failure]:
    for key, output, _, golden_output in scope.pairs:
        prompt = scope.golden.prompts[key[0]]
        for kind, fault in response_faults(output).items():
            if kind != "stream" or not scope.is_search:
                yield failure_at(cast("Kind", kind), key, *fault)
        for fault in shape_faults(output, len(scope.run.prompts.get(key[0], prompt))):
            yield failure_at("shape", key, *fault)
        broken = [f for kind, f in response_faults(golden_output).items() if kind == "shape"]
        for fault in broken + shape_faults(golden_output, len(prompt)):
            yield failure_at("shape", key, f"in the golden, {fault.message}", *fault[1:])


def _equal_beams(scope: Scope) -> Iterator[Failure]:
    judged = scope.judged_pairs if scope.is_search else []
    for _, beams in itertools.groupby(judged, lambda pair: pair.key[0]):
        first_with: dict[tuple[int, ...], int] = {}
        for key, output, _, _ in beams:
            first = first_with.setdefault(tuple(output.tokens), key[1])
            has_room = not fills_context(scope.golden, scope.golden.prompts[key[0]], [])
            if first != key[1] and has_room and key not in scope.lookalikes:
                message = f"it equals beam {first}, and a search never gives a sequence twice"
                yield failure_at("sampler", key, message)


def _impossible_values(measured: Measurement, match: Match) -> Iterator[Failure]:
    """These are wrong even where they have nothing to be compared with."""
    key, tokens = match.key, match.aligned.tokens
    for errors in match.row_errors:
        if errors.widths:
            message = (
                f"{errors.field} has {errors.widths[1]} columns and the golden's "
                f"{errors.widths[0]}; if they are only padded differently, pass vocab_size"
            )
            yield failure_at("shape", key, message, None, *errors.widths)
        for owner, step in errors.invalid_rows:
            yield failure_at(errors.field, key, f"the {owner}'s {INVALID_ROW}", step)

    forced = measured.scope.forced_tokens
    if (step := shared_prefix(forced, tokens)) < min(len(forced), len(tokens)):
        yield failure_at("token", key, _FORCED, step, forced[step], tokens[step])
    elif step < len(forced) and not measured.scope.is_finished(tokens):
        yield failure_at("length", key, _FORCED, step, len(forced), step)

    if match.lesser_choice and measured.golden_is_greedy:
        step, (best, gap) = match.lesser_choice
        message = f"a greedy token lies {gap:.3g} below the best of the run's own values"
        yield failure_at("sampler", key, message, step, best, tokens[step])

    size = match.vocab_size or math.inf
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        # A greedy token that has a margin, or should have one, already fails by that.
        divergence = range(match.aligned.shared, match.aligned.compared)
        judged = {*match.margins, *divergence} if measured.is_greedy else set()
        unknown = (n for n, token in enumerate(tokens) if not 0 <= token < size and n not in judged)
        for step in itertools.islice(unknown, 1):
            message = "the token is outside the vocabulary"
            yield failure_at("token", key, message, step, None, tokens[step])


def _impossible_log_probs(measured: Measurement, match: Match) -> Iterator[Failure]:
    key, log_probs, total = match.key, match.log_probs, match.cum_log_prob
    floor = MILDEST_MASK
    if measured.is_greedy and measured.golden_is_greedy and match.vocab_size:
        floor = -math.log(match.vocab_size) - _UNIFORM_SLACK  # No best token is less likely.
    least, greatest = measured.log_prob_range
    if not floor < least <= greatest <= MAX_LOG_PROB:
        # A compared log-prob is judged by its error, and a compared token by its margin.
        is_low = log_probs <= MILDEST_MASK
        is_low[: len(match.golden_log_probs)] &= match.golden_log_probs > MILDEST_MASK
        if not match.lesser_choice:
            is_low[match.aligned.compared :] |= log_probs[match.aligned.compared :] < floor
        for step in np.flatnonzero(is_low | ~(log_probs <= MAX_LOG_PROB))[:1].tolist():
            value = float(log_probs[step])
            message = f"the run's log-prob is {_named(value)}"
            yield failure_at("log_probs", key, message, step, None, value)
    if total is None:
        return
    is_possible = -math.inf < total <= MAX_LOG_PROB * len(match.aligned.tokens)
    # A compared sum is judged by its error, unless the golden's is impossible too.
    if not is_possible and (match.golden_cum_log_prob is None or match.golden_cum_log_prob > 0):
        message = f"the run's cum_log_prob is {total:.5g}, which no output can have"
        yield failure_at("log_probs", key, message, None, None, total)


def _impossible_entries(match: Match) -> Iterator[Failure]:
    if match.odd_entry is not None:
        step, value, kind = match.odd_entry
        message = f"a log-prob is {_named(value)}"
        if kind == "token":
            message = f"it lists the token {value:.0f}, which is outside the vocabulary"
        elif kind == "total":
            message = f"its probabilities add up to {value:.3g}, which leaves none for other tokens"
        yield failure_at("top_log_probs", match.key, message, step, None, value)


def _named(value: float) -> str:
    """What an impossible log-prob is."""
    if math.isnan(value):
        return "NaN"
    if value > 0:
        return f"positive ({value:.5g}), so it may be a logit or a probability"
    if value == -math.inf:
        return "-inf, though the token has a chance"
    if value <= MILDEST_MASK:
        return f"{value:.5g}, a stand-in that servers give for NaN or for a probability of zero"
    return f"{value:.5g}, which no row's best token can have"
