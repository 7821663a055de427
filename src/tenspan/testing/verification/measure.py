"""Measuring each output of a run against the golden's. Nothing here knows a limit."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.ops.comparison.logits import tally_logits
from tenspan.tensor import Tensor
from tenspan.testing.runs import (
    TopRows,
    context_logits_of,
    context_top_rows_of,
    shared_prefix,
)
from tenspan.testing.verification.batches import (
    FACTOR_WITHOUT_LOGITS,
    NO_ROWS,
    Job,
    LineFit,
    Rows,
    compare_rows,
)
from tenspan.testing.verification.beams import measure_searches
from tenspan.testing.verification.compact_rows import stand_in_row
from tenspan.testing.verification.draws import measure_draws, measure_own_draws
from tenspan.testing.verification.measurement import (
    LEADING_TOKENS,
    Implied,
    LogitsField,
    Margin,
    Match,
    Measurement,
    Method,
    NoiseRatios,
    RowErrors,
    Summary,
    joined,
    joined_log_prob_errors,
)
from tenspan.testing.verification.noise import Noise, measure_noise
from tenspan.testing.verification.scope import (
    NO_VALUES,
    Alignment,
    Pair,
    Scope,
    has_whole_rows,
    log_probs_in,
)
from tenspan.testing.verification.sums import (
    after_forced,
    golden_log_probs_of,
    implied_log_probs,
    nearest_sum,
)
from tenspan.testing.verification.top_errors import OWN_ROW, implied_by_golden, measure_top

_GROUP_SIZE = 32  # The errors of this many outputs are summed at once.


class _Sides(NamedTuple):
    """One field of logits of one output, in the run and in the golden."""

    field: LogitsField
    aligned: Alignment
    actual: Tensor | None
    expected: Tensor | TopRows | None


class _Field(NamedTuple):
    sides: _Sides
    errors: RowErrors
    golden_rows: Rows  # Those of the compared steps.
    actual_tops: Sequence[np.ndarray]  # The best token of each of the run's rows, in parts.


def measure(scope: Scope, method: Method) -> Measurement:
    pairs = scope.judged_pairs
    if scope.is_search and method.nearest_beam:
        pairs = [nearest for pair in pairs if (nearest := _with_nearest_beam(scope, pair))]
    alignments = [_align(scope, pair) for pair in pairs]
    sides = [
        _Sides(
            "logits", aligned, scope.logits(pair.output), scope.golden_logits(pair.golden_output)
        )
        for pair, aligned in zip(pairs, alignments, strict=True)
    ]
    generated, generated_fit = _measure_fields(sides, method)
    contexts, context_fit = _measure_fields(list(_context_sides(scope, alignments)), method)
    context_errors = defaultdict(list)
    for context in contexts:
        context_errors[context.sides.aligned.key].append(context.errors)
    matches = [
        _match(scope, method, pair, logits, context_errors.get(pair.key, ()))
        for pair, logits in zip(pairs, generated, strict=True)
    ]
    noise = method.precision and measure_noise(
        scope, alignments, method.precision, method.sums_in_half, dict(method.noise_factors)
    )
    if noise is not None:
        matches = _with_noise(matches, noise)

    groups = [matches[start : start + _GROUP_SIZE] for start in range(0, len(matches), _GROUP_SIZE)]
    margins = [gap / m.factor(step) for m in matches for step, (_, gap) in m.margins.items()]
    is_greedy = scope.is_greedy and method.compares_values
    has_margins = is_greedy and any(each.expected is not None for each in sides)
    log_probs = (joined(match.log_probs for match in group) for group in groups)
    extremes = np.array([(0, 0), *((x.min(initial=0), x.max(initial=0)) for x in log_probs)])
    least, greatest = float(extremes.min()), float(extremes.max())
    # Checking the golden takes a pass over its logits, so it waits for a token that looks wrong.
    is_suspect = any(
        m.lesser_choice or least < -math.log(m.vocab_size or math.inf) for m in matches
    )
    needs_golden_check = is_greedy and is_suspect and not scope.golden.scored
    has_draws = scope.is_sampled and method.compares_values
    # Against a recorded golden, a beam that is paired by rank is either equal or already wrong.
    has_searches = method.nearest_beam or (scope.golden.scored and method.compares_values)
    return Measurement(
        scope,
        method,
        matches,
        margins=Summary.of([np.array([0.0, *margins])] if has_margins else []),
        log_prob_errors=Summary.of(map(joined_log_prob_errors, groups)),
        kl=Summary.of(joined(e.kl for m in group for e in m.row_errors) for group in groups),
        generated_fit=generated_fit,
        context_fit=context_fit,
        log_prob_range=(least, greatest),
        golden_is_greedy=not needs_golden_check or _golden_is_greedy(scope),
        draws=measure_draws(scope, matches, method) if has_draws else None,
        own_draws=measure_own_draws(scope, matches, method) if has_draws else {},
        searches=measure_searches(scope, matches) if scope.is_search and has_searches else [],
        noise=noise,
    )


def _with_noise(matches: list[Match], noise: Noise) -> list[Match]:
    ratios = defaultdict(list)
    for field in noise.fields:
        steps, found = field.steps, field.step_ratios(field.run)
        for part in steps.by_output:
            own = NoiseRatios(
                field.field, int(steps.steps[part][0]), found[part], field.spike_limits[part]
            )
            ratios[steps.owners[part][0]].append(own)
    return [
        match._replace(
            noise=noise.scales[n], rivals=noise.rivals[n], flip=noise.flip, noise_ratios=ratios[n]
        )
        for n, match in enumerate(matches)
    ]


def _align(scope: Scope, pair: Pair) -> Alignment:
    # The lists are copied because a report keeps them, and the runs may grow afterwards.
    tokens = golden_tokens = list(pair.output.tokens)
    shared, diverges, drops_end = len(tokens), False, False
    if tokens != pair.golden_output.tokens:
        golden_tokens = list(pair.golden_output.tokens)
        shared = shared_prefix(tokens, golden_tokens)
        diverges = shared < min(len(tokens), len(golden_tokens))
        is_one_short = shared == len(tokens) == len(golden_tokens) - 1
        drops_end = is_one_short and golden_tokens[-1] in scope.end_ids
    prompt = list(scope.golden.prompts[pair.key[0]])
    aligned = Alignment(
        pair.key, pair.golden_key, prompt, tokens, golden_tokens, shared, diverges, drops_end
    )
    if (own := scope.lookalikes.get(pair.key)) and own.end_rank and own.golden_key is None:
        return aligned._replace(drops_end=False, end_rank=own.end_rank)
    return aligned


def _with_nearest_beam(scope: Scope, pair: Pair) -> Pair | None:
    """The golden beam with the longest shared prefix; of several, the one of the same rank.

    A repeat of a golden beam has none, unless the golden shows which other end token it could have.
    """
    golden, own = scope.golden, scope.lookalikes.get(pair.key)
    if own and own.golden_key:
        return Pair(*pair[:2], own.golden_key, golden[own.golden_key])
    if not own and pair.output.tokens == pair.golden_output.tokens:
        return pair

    def nearness(other: Pair) -> tuple[int, bool, bool]:
        aligned = _align(scope, other)
        return aligned.shared, aligned.is_whole, other.golden_key == pair.key

    keys = [(pair.key[0], beam) for beam in range(golden.beam_width)]
    found = max((Pair(*pair[:2], key, golden[key]) for key in keys if key in golden), key=nearness)
    aligned = _align(scope, found)
    shows_ends = aligned.stops_early and has_whole_rows(found.golden_output)
    return found if not aligned.end_rank or aligned.diverges or shows_ends else None


def _context_sides(scope: Scope, alignments: list[Alignment]) -> Iterator[_Sides]:
    """A request's context logits count once, with its first beam, unless its beams disagree."""
    is_held = any("context_logits" in output.fields for output in scope.run.outputs.values())
    for request, beams in itertools.groupby(alignments if is_held else (), lambda a: a.key[0]):
        first, held = next(beams), context_logits_of(scope.golden, request)
        expected: Tensor | TopRows | None = scope.cut(context_top_rows_of(scope.golden, request))
        if held:
            expected = scope.rows(held[0][1], len(first.prompt))
        for _, logits in context_logits_of(scope.run, request):
            if (actual := scope.rows(logits, len(first.prompt))) is not None:
                yield _Sides("context_logits", first, actual, expected)


def _measure_fields(sides: list[_Sides], method: Method) -> tuple[list[_Field], LineFit]:
    jobs = [_jobs(each, method) for each in sides]
    compared, fit = compare_rows([job[0] for job in jobs], method.tolerance)
    run_only, golden_only = (compare_rows([job[n] for job in jobs])[0] for n in (1, 2))
    fields = []
    for each, both, run, golden in zip(sides, compared, run_only, golden_only, strict=True):
        errors = _row_errors(each, both, run, golden, method)
        golden_rows = golden if both is NO_ROWS else both
        fields.append(_Field(each, errors, golden_rows, (both.actual_top, run.actual_top)))
    return fields, fit


def _jobs(sides: _Sides, method: Method) -> tuple[Job | None, Job | None, Job | None]:
    """The rows to compare, then those of the run and of the golden that have no counterpart."""
    field, aligned, actual, expected = sides
    count = aligned.compared if field == "logits" else len(aligned.prompt)
    starts_prompt = field == "context_logits" or len(aligned.prompt) == 1
    if expected is not None and len(expected) > count:
        expected = expected[:count]
    run_only = None if actual is None else Job(actual, actual)
    if expected is None:
        return None, run_only, None
    if actual is None or _widths(actual, expected) or not method.compares_values:
        return None, run_only, Job(expected, expected, starts_prompt)
    if len(actual) == count:
        return Job(actual, expected, starts_prompt), None, None
    return Job(actual[:count], expected, starts_prompt), Job(actual[count:], actual[count:]), None


def _widths(actual: Tensor, expected: Tensor | TopRows) -> tuple[int, int] | None:
    """The golden's number of columns and the run's, if they are known to differ."""
    widths = expected.shape[1], actual.shape[1]
    return None if widths[0] in (0, widths[1]) else widths


def _row_errors(sides: _Sides, both: Rows, run: Rows, golden: Rows, method: Method) -> RowErrors:
    field, aligned, actual, expected = sides
    first_step = 0 if field == "logits" else -len(aligned.prompt)
    invalid, widths, masked, first_mismatch = [], None, 0, None
    for owner, rows, start in (("golden", golden, 0), ("run", run, len(both.kl))):
        if not rows.is_clean and (owner == "run" or method.compares_values):
            invalid.append((owner, first_step + start + int(np.isnan(rows.kl).argmax())))
    if actual is not None and expected is not None:
        widths = _widths(actual, expected)

        def row_of(step: int) -> Handle:
            if isinstance(expected, TopRows):
                return operand(stand_in_row(actual, expected, step))
            return expected[step]

        for row in [] if both.is_clean else np.flatnonzero(both.kl == np.inf)[:1].tolist():
            is_masked = [on_host(side) == -np.inf for side in (actual[row], row_of(row))]
            masked = int(np.count_nonzero(is_masked[0] != is_masked[1]))
        if method.tolerance and not both.is_clean and both.mismatches.any():
            row = int(both.mismatches.nonzero()[0][0])
            tally, _ = tally_logits(actual[row], row_of(row), method.tolerance, None)
            token = next(iter(tally.first_mismatches), 0)
            first_mismatch = token, float(on_host(row_of(row))[token]), actual[row, token].item()
    details = masked, first_mismatch, tuple(invalid), widths
    return RowErrors(field, first_step, both.kl, both.mismatches, *details)


def _match(
    scope: Scope, method: Method, pair: Pair, logits: _Field, context: Sequence[RowErrors]
) -> Match:
    _, aligned, actual, expected = logits.sides
    is_greedy = scope.is_greedy and method.compares_values
    factors, margins = logits.golden_rows.factors, {}
    # A scored golden copies the run's tokens, so each of them needs a margin.
    first = aligned.shared
    if is_greedy and scope.golden.scored:
        first = min(first, len(scope.forced_tokens))
    if expected is None:
        factors = np.full(aligned.compared, FACTOR_WITHOUT_LOGITS)
    elif first < aligned.compared:
        tops = logits.golden_rows.expected_top[first:].tolist()
        margins = dict(_margins(expected, tops, aligned.tokens, first))
        if aligned.diverges:
            margins.setdefault(aligned.shared, Margin(aligned.tokens[aligned.shared], 0.0))
    stop = _unseen_stop(scope, pair, aligned)
    if stop or (expected is not None and (stop := _early_stop(scope, aligned, expected))):
        factors, margins[aligned.shared] = np.append(factors, stop[0]), stop[1]

    lesser_choice, leading_tops = None, []
    tops = logits.actual_tops[0].tolist() + logits.actual_tops[1].tolist()
    if actual is not None and tops != aligned.tokens:
        leading_tops = tops[:LEADING_TOKENS]
        lesser_choice = _lesser_choice(scope, actual, tops, aligned.tokens) if is_greedy else None

    top = measure_top(scope, method, pair, aligned, factors)
    if is_greedy and actual is None:
        lesser_choice = top.lesser_choice
    leading_tops = leading_tops or list(top.leading_tops)

    log_probs, golden_log_probs = log_probs_in(pair.output), log_probs_in(pair.golden_output)
    if not len(log_probs):
        log_probs = top.log_probs
    implied = list(top.implied)
    if method.compares_values and (len(log_probs) or len(golden_log_probs)):
        # If one side has only logits and the other only log-probs, they can still be compared.
        if expected is None and not len(log_probs):
            log_probs = implied_log_probs(actual, aligned.tokens)
        elif actual is None and not len(golden_log_probs):
            golden_log_probs = implied_log_probs(expected, aligned.golden_tokens)
        elif aligned.diverges and actual is not None and len(log_probs):
            # The host computes this, so one row stands for all those after the divergence.
            last = implied_log_probs(actual[-1:], aligned.tokens[-1:])
            implied += [Implied(len(log_probs) - 1, float(each), OWN_ROW) for each in last]
        implied += implied_by_golden(scope, aligned, expected, log_probs)
    own_log_probs = log_probs
    is_summed = scope.is_search or pair.output.cum_log_prob is not None
    if is_summed and not len(log_probs):
        own_log_probs = implied_log_probs(actual, aligned.tokens)
        if actual is None:
            own_log_probs = after_forced(scope, pair.output, pair.golden_output)
    compared = aligned.shared if method.compares_values and len(log_probs) else 0
    widths = [side.shape[1] for side in (actual, expected) if side is not None and side.shape[1]]
    vocab_size = widths[0] if widths else scope.vocab_size
    return Match(
        aligned,
        factors,
        margins,
        log_probs,
        golden_log_probs[:compared] if compared else NO_VALUES,
        pair.output.cum_log_prob,
        _golden_sum(scope, pair, aligned, golden_log_probs, len(own_log_probs) > 0)
        if method.compares_values
        else None,
        logits.errors,
        context,
        vocab_size,
        lesser_choice,
        leading_tops,
        implied,
        top.errors,
        top.odd_entry,
        top.omissions,
        actual is not None or top.has_rivals,
        method.lift * (vocab_size or 0),
        own_log_probs,
    )


def _margins(
    logits: Tensor | TopRows, tops: list[int], tokens: list[int], first_step: int
) -> Iterator[tuple[int, Margin]]:
    """Each step, from `first_step` on, whose token is not that of `tops`."""
    for step, top in enumerate(tops, first_step):
        if tokens[step] != top:
            yield step, Margin(top, _gap(logits, step, top, tokens[step]))


def _early_stop(
    scope: Scope, aligned: Alignment, expected: Tensor | TopRows
) -> tuple[float, Margin] | None:
    """If the output stops where the golden has not, the factor and the best end token's margin."""
    step = aligned.shared
    if not aligned.stops_early or not scope.end_ids:
        return None
    if aligned.drops_end and not scope.golden.scored:
        return None
    factor, best = _factor_and_top(expected, aligned)
    return factor, Margin(best, min(_gap(expected, step, best, end) for end in scope.end_ids))


def _unseen_stop(scope: Scope, pair: Pair, aligned: Alignment) -> tuple[float, Margin] | None:
    """Where one side stops for no stated reason, the factor and the other's lead at that step."""
    if aligned.diverges or not scope.has_unseen_stop(aligned):
        return None
    rows = scope.golden_top_rows(pair.golden_output if aligned.stops_early else pair.output)
    if rows is None or rows.tokens.shape[1] < 2:
        return None
    factor, best = _factor_and_top(rows, aligned)
    second, first = np.sort(rows.log_probs[aligned.shared])[-2:]
    return factor, Margin(best, float(first - second))


def _factor_and_top(rows: Tensor | TopRows, aligned: Alignment) -> tuple[float, int]:
    """Of the row after the shared tokens."""
    row = rows[aligned.shared : aligned.shared + 1]
    (found,), _ = compare_rows([Job(row, row, len(aligned.prompt) == 1 and not aligned.shared)])
    return found.factors[0], int(found.expected_top[0])


def _gap(logits: Tensor | TopRows, step: int, best: int, token: int) -> float:
    if isinstance(logits, TopRows):
        return logits.gap(step, token)
    if not 0 <= token < logits.shape[1]:
        return math.inf
    return float(logits[step, best].item()) - float(logits[step, token].item())


def _lesser_choice(
    scope: Scope, logits: Tensor | TopRows, tops: list[int], tokens: list[int]
) -> tuple[int, Margin] | None:
    first = len(scope.forced_tokens)
    margins = _margins(logits, tops[first:], tokens, first)
    return next((found for found in margins if found[1].gap > 0), None)


def _golden_is_greedy(scope: Scope) -> bool:
    outputs = [output for output in scope.golden.outputs.values() if output.tokens]
    jobs = [Job(rows, rows) for rows in map(scope.golden_logits, outputs) if rows is not None]
    return len(jobs) == len(outputs) and not any(
        _lesser_choice(scope, job.actual, rows.actual_top.tolist(), output.tokens)
        for output, job, rows in zip(outputs, jobs, compare_rows(jobs)[0], strict=True)
    )


def _golden_sum(
    scope: Scope, pair: Pair, aligned: Alignment, golden_log_probs: np.ndarray, has_own: bool
) -> float | None:
    """The golden's `cum_log_prob`, if the run has one for the same tokens.

    Unless the run `has_own` log-probs to check its sum by, the golden's log-probs give one too.
    """
    actual, expected = pair.output.cum_log_prob, pair.golden_output.cum_log_prob
    if actual is None or not aligned.is_whole:
        return None
    if expected is None and not has_own and scope.is_finished(aligned.golden_tokens):
        golden_log_probs = golden_log_probs_of(scope, pair.golden_output)
        expected = float(golden_log_probs.sum()) if len(golden_log_probs) else None
    if expected is None:
        return None
    forced, end = (
        golden_log_probs[: len(scope.forced_tokens)],
        golden_log_probs[len(aligned.tokens) :],
    )
    return nearest_sum(expected, actual, forced, end)
