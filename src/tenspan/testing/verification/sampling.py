"""Judging whether a sampled run's tokens could have been drawn as its settings say.

Each test here fails a correct sampler at most a few times in 100,000 runs, whatever their size.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from tenspan.testing.runs import Key, RequestId, describe, shared_prefix
from tenspan.testing.verification.coincidences import (
    Coincidence,
    avoided_ngrams,
    banned_token,
    early_ends,
    fallbacks,
    greedy_output,
    held_numbers,
    late_ends,
    shared_starts,
    tilts,
    wild_draws,
)
from tenspan.testing.verification.failure import Failure, Kind, failure_at
from tenspan.testing.verification.measurement import Match, Measurement, Slack
from tenspan.testing.verification.seeds import sigmas_of_mean_square
from tenspan.testing.verification.tallies import NO_RANK, USUAL_CUTS, Count, Draws, Moments

MAX_SIGMAS = 4
MAX_SURPRISE = 12.0  # An event of probability exp(−12), about 6 in a million, fails.
_LAST_SHARE = 0.5  # Rounding may put another token in the last place, or move the cut.
_FEW_STEPS = 16  # In shorter outputs, one seed for all requests can look like any other fault.

_COLD = "a lower temperature, top_k or top_p than the run states, or a min_p"
_HOT = "a higher temperature than the run states, or tokens not drawn from these logits"
_WIDE = "a higher temperature, top_k or top_p than the run states, or another order of them"
_MIXED = "the requests of a batch are sampled with each other's settings"
_SEED = "the samples share a random seed or state"
_ONE_SEED = "all the requests were given one seed"
_RESEEDED = "the random generator is seeded anew at every step"
_SAME_NUMBERS = "each step seems to use the same random numbers as the one before"
_GREEDY = "tokens are chosen greedily, or at a lower temperature than the run states"
_GREEDY_OR_RESEEDED = f"the request is decoded greedily, or {_RESEEDED}"
_GREEDY_FIRST = "the first token is chosen greedily: check how the prompt's pass samples"
_PENALTY = "a repetition, presence or frequency penalty is left on in the sampler"
_CUT = "top_k or top_p keeps one token too few"
_ARE_LAST = "are the last token that top_k and top_p keep"


def sampling_failures(
    measured: Measurement, draws: dict[Key, Draws] | None, slack: Slack
) -> Iterator[Failure]:
    if not draws:
        return
    yield from _impossible_draws(measured, draws, slack)
    yield from _repeated_samples(measured, draws)
    if measured.shares_seed:  # Then the draws are independent only within a request.
        alone = itertools.chain(_fixed_seeds_of_requests(draws), _requests(draws))
        yield from (failure for failure in alone if failure.request is not None)
        return
    is_short = max(len(own.tails) for own in draws.values()) < _FEW_STEPS
    found = list(_pooled(measured, draws))
    # With one seed for all, any two neighbouring numbers that are close would count many times.
    for failure in found if found or is_short else _beyond_chance(held_numbers(draws)):
        if is_short and failure.request is None and failure.cause:
            yield dataclasses.replace(failure, cause=f"{failure.cause}, or {_ONE_SEED}")
        else:
            yield failure


def seed_doubts(measured: Measurement) -> Iterator[str]:
    views = filter(None, (measured.draws, measured.own_draws)) if measured.shares_seed else ()
    for failure in [each for draws in views for each in _pooled(measured, draws)][:1]:
        yield (
            f"{failure.message}, but the requests seem to share their random numbers, which may "
            "explain that: give each request its own seed. If each has one, the sampler is wrong"
        )


def _pooled(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    yield from _ends(draws)
    # Each of these faults would also trip the tests after it, and one failure says enough.
    yield from (
        list(_penalties(draws))
        or _hot_or_cold(measured, draws)
        or list(_rare_draws(draws))
        or _beyond_chance(greedy_output(draws))
        or list(_fixed_seeds(draws))
        or _beyond_chance(tilts(draws))
        or list(_requests(draws))
        or list(_strays(measured, draws))
        or _settings_left_on(draws)
        or _beyond_chance(banned_token(measured, draws))
        or _shared_starts(measured, draws)
        or _beyond_chance(_wild(draws))
    )


def _hot_or_cold(measured: Measurement, draws: dict[Key, Draws]) -> list[Failure]:
    """Another temperature gives these coincidences too, but shows more in the sum."""
    found = max(fallbacks(draws), avoided_ngrams(draws), key=lambda each: each.surprise)
    of_sum = list(_whole_run(measured, draws))
    if of_sum and found.surprise <= _temperature_evidence(draws):
        return of_sum
    return _beyond_chance(found) or of_sum


def _temperature_evidence(draws: dict[Key, Draws]) -> float:
    return Moments.summed(own.stated for own in draws.values()).sigmas ** 2 / 2


def _shared_starts(measured: Measurement, draws: dict[Key, Draws]) -> list[Failure]:
    """Samples that repeat each other for longer have their own failure."""
    found = _beyond_chance(shared_starts(measured, draws))
    return [] if found and list(_repeated_samples(measured, draws)) else found


def _least_tail(draws: dict[Key, Draws]) -> float:
    return math.exp(-MAX_SURPRISE) / max(sum(len(d.tails) for d in draws.values()), 1)


def _wild(draws: dict[Key, Draws]) -> Coincidence:
    return wild_draws(draws, _least_tail(draws))


def _impossible_draws(
    measured: Measurement, draws: dict[Key, Draws], slack: Slack
) -> Iterator[Failure]:
    run, least_tail = measured.scope.run, _least_tail(draws)
    for match in measured.matches:
        own, found = draws[match.key], []
        for step, gap, best_logit in own.excluded:
            # The run's own rounding may have let in a token that lies just outside the cut.
            if not math.isfinite(gap) or gap > slack.allowed_gap(match, step, best_logit):
                found.append((step, f"top_k={run.top_k} and top_p={run.top_p:g} give it no chance"))
        for step in np.flatnonzero(own.tails < least_tail)[:1].tolist():
            found.append((step, f"a token so unlikely has a chance of {own.tails[step]:.1g}"))
        for step, message in found:
            kind: Kind = "sampler"
            if step == len(match.aligned.tokens):
                kind, message = "length", f"it stops as if by an end token, but {message}"
            token = match.aligned.golden_tokens[step]
            yield failure_at(kind, match.key, message, step, None, token)


def _ends(draws: dict[Key, Draws]) -> Iterator[Failure]:
    """As many outputs must end as the probabilities of the end tokens predict."""
    count = sum(own.ends for own in draws.values())
    expected = sum(own.stated.expected_ends for own in draws.values())
    warm = sum(own.warm.expected_ends for own in draws.values())
    if count_surprise(count, sorted([expected, count, warm])[1]) > MAX_SURPRISE:
        message = f"{count} outputs stop at an end token, where the model predicts {expected:.3g}"
        yield Failure("length", expected=expected, actual=count, message=message)
    else:
        yield from _beyond_chance(late_ends(draws)) or _beyond_chance(early_ends(draws))


def _beyond_chance(found: Coincidence) -> list[Failure]:
    if not found.surprise > MAX_SURPRISE:
        return []
    request, beam = found.key or (None, None)
    return [Failure(found.kind, request, beam, cause=found.cause, message=found.message)]


def coincidence_doubts(measured: Measurement) -> Iterator[str]:
    views = list(filter(None, (measured.draws, measured.own_draws)))
    tests: list[Callable[[dict[Key, Draws]], Coincidence]]
    tests = [late_ends, early_ends, functools.partial(shared_starts, measured), greedy_output]
    if not measured.shares_seed:
        tests += [fallbacks, tilts, avoided_ngrams, _missed_last, _wild]
        bans = (banned_token(measured, draws, are_independent=True) for draws in views)
        for ban in [each for each in bans if each.surprise > MAX_SURPRISE / 2][:1]:
            yield f"{ban.message} if each request has its own seed: check whether {ban.cause}"
    for test in tests:
        found = max(map(test, views), key=lambda each: each.surprise, default=None)
        if found and MAX_SURPRISE / 2 < found.surprise <= MAX_SURPRISE:
            yield f"{found.message}: sample more outputs, or check whether {found.cause}"


def _repeated_samples(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    """Independent samples of one prompt share an unlikely start only rarely."""
    by_prompt: dict[tuple[int, ...], list[Match]] = defaultdict(list)
    for match in measured.matches:
        by_prompt[tuple(match.aligned.prompt)].append(match)
    repeats = []
    for samples in by_prompt.values():
        samples.sort(key=lambda match: match.aligned.tokens)
        for first, second in itertools.pairwise(samples):
            shared = shared_prefix(first.aligned.tokens, second.aligned.tokens)
            surprise = -float(draws[second.key].log_probs[:shared].sum()) - math.log(len(samples))
            repeats.append((max(surprise, 0), first.key, second.key, shared))
    count, total = len(repeats), sum(repeat[0] for repeat in repeats)
    # For a correct sampler each surprise is at most exponential, which bounds their sum.
    all_fail = total > count and total - count - count * math.log(total / count) > MAX_SURPRISE
    for surprise, other, key, shared in repeats:
        if surprise > (1 if all_fail else MAX_SURPRISE + math.log(count)):
            message = f"its first {shared} tokens repeat {describe(*other)}, beyond all chance"
            yield Failure("sampler", *key, cause=_SEED, message=message)


def _penalties(draws: dict[Key, Draws]) -> Iterator[Failure]:
    """An engine may report the model's own values, and draw from penalised ones."""
    evidence = np.sum([own.penalty_evidence for own in draws.values()], 0)
    # These faults change the number of repeats too, but show more in their own tests.
    others = _temperature_evidence(draws), avoided_ngrams(draws).surprise
    if evidence.max() > max(MAX_SURPRISE + math.log(len(evidence)), *others):
        message = "earlier tokens are drawn again far less often than the model predicts"
        yield Failure("sampler", cause=_PENALTY, message=message)


def _fixed_seeds(draws: dict[Key, Draws]) -> Iterator[Failure]:
    """A sampler that is seeded anew at each step draws from the same place again and again."""
    evidence = np.sum([own.seed_evidence for own in draws.values()], 0)
    if evidence.max() > MAX_SURPRISE + math.log(len(evidence)):
        yield Failure("sampler", cause=_RESEEDED, message=_SAME_NUMBERS)
    else:
        yield from _fixed_seeds_of_requests(draws)


def _fixed_seeds_of_requests(draws: dict[Key, Draws]) -> Iterator[Failure]:
    for key, own in draws.items():
        if own.seed_evidence.max() > MAX_SURPRISE + math.log(len(draws) * len(own.seed_evidence)):
            # Greedy decoding is what a generator gives that always picks the first place.
            cause = (
                _RESEEDED if own.lesser.actual > own.lesser.expected / 4 else _GREEDY_OR_RESEEDED
            )
            yield Failure("sampler", *key, cause=cause, message=_SAME_NUMBERS)


def _whole_run(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    stated = Moments.summed(own.stated for own in draws.values())
    warm = Moments.summed(own.warm for own in draws.values())
    is_cold = stated._replace(total=stated.total - stated.cut_bias).sigmas > MAX_SIGMAS
    if not is_cold and not _is_too_hot(warm):
        return
    message = (
        f"the draws' summed log-prob, {stated.total:.1f}, is {abs(stated.sigmas):.1f}σ "
        f"{'above' if is_cold else 'below'} the {stated.mean:.1f} expected at {_settings(measured)}"
    )
    cause = _COLD if is_cold else _HOT
    yield Failure("sampler", None, None, None, stated.mean, stated.total, None, cause, message)


def _settings(measured: Measurement) -> str:
    run = measured.scope.run
    return f"temperature {run.temperature:g}, top_k={run.top_k}, top_p={run.top_p:g}"


def _strays(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    """Chance or rounding explains any one of these draws, but not their number."""
    count, most = Count.summed(own.strays for own in draws.values())
    if stray_surprise(count, draws) > MAX_SURPRISE:
        message = (
            f"{count:.0f} draws lie far below the best tokens, where at most {most:.1f} are "
            f"expected at {_settings(measured)}"
        )
        yield Failure("sampler", expected=most, actual=count, cause=_WIDE, message=message)


def stray_surprise(count: float, draws: dict[Key, Draws]) -> float:
    """Chernoff's bound for the steps that could give a stray, each of which gives one at most."""
    most = Count.summed(own.strays for own in draws.values()).expected
    sights = (sight for own in draws.values() for sight in own.sights.values())
    steps = sum(sight.stray_rank != NO_RANK for sight in sights)
    if count <= most:
        return 0.0
    return count_surprise(count, most) + count_surprise(max(steps - count, 0), steps - most)


def _is_too_hot(warm: Moments) -> bool:
    if warm.sigmas >= -MAX_SIGMAS:
        return False
    # A few unlikely draws give the sum a long lower tail. Cornish and Fisher's term allows for it.
    skewness = warm.third_moment / warm.variance / math.sqrt(warm.variance)
    return warm.sigmas < -MAX_SIGMAS + skewness * (MAX_SIGMAS**2 - 1) / 6


def _rare_draws(draws: dict[Key, Draws]) -> Iterator[Failure]:
    """Where the best token is usually drawn anyway, the sum hides that the others never are."""
    lesser, last = ([getattr(own, name) for own in draws.values()] for name in ("lesser", "last"))
    yield from _too_few(lesser, 1.0, "are not the best token", _GREEDY) or _too_few(
        last, _LAST_SHARE, _ARE_LAST, _CUT
    )


def _missed_last(draws: dict[Key, Draws]) -> Coincidence:
    count, expected = Count.summed(own.last for own in draws.values())
    surprise = count_surprise(count, max(_LAST_SHARE * expected, count))
    return Coincidence(surprise, "sampler", f"only {count:.0f} draws {_ARE_LAST}", _CUT)


def _settings_left_on(draws: dict[Key, Draws]) -> list[Failure]:
    first = [own.first_lesser for own in draws.values()]
    found = _too_few(first, 1.0, "of a first token are not the best one", _GREEDY_FIRST)
    for number, cut in enumerate(USUAL_CUTS):
        beyond = [own.unlikely[number] for own in draws.values()]
        found = found or _too_few(beyond, 1.0, f"lie beyond {cut}", _COLD)
    unlisted = [own.unlisted for own in draws.values()]
    return found or _too_few(unlisted, 1.0, "are not among the best of top_log_probs", _COLD)


def _too_few(counts: list[Count], share: float, what: str, cause: str) -> list[Failure]:
    count, expected = Count.summed(counts)
    if count >= share * expected or count_surprise(count, share * expected) <= MAX_SURPRISE:
        return []
    message = f"{count:.0f} draws {what}, where the model predicts {expected:.0f}"
    return [Failure("sampler", expected=expected, actual=count, cause=cause, message=message)]


def _requests(draws: dict[Key, Draws]) -> Iterator[Failure]:
    """Requests that are too cold and too hot cancel in the whole run's sum, but not in squares."""
    by_request: dict[RequestId, list[Draws]] = defaultdict(list)
    for (request, _), own in draws.items():
        by_request[request].append(own)
    found = {request: _coldness(own) for request, own in by_request.items()}
    sums = {request: pair for request, pair in found.items() if pair[1] > 0}
    for request, (coldness, variance) in sums.items():
        sigmas = coldness / math.sqrt(variance)
        if sigmas**2 / 2 > MAX_SURPRISE + math.log(len(sums)):
            message = f"its draws are {abs(sigmas):.1f}σ too {'' if sigmas > 0 else 'un'}likely"
            yield Failure("sampler", request, cause=_COLD if sigmas > 0 else _HOT, message=message)
    if len(sums) > 1:
        coldness, variance = np.transpose(list(sums.values()))
        ratio = float(coldness @ coldness / variance.sum())
        freedom = 1 / float(np.square(variance / variance.sum()).sum())
        if sigmas_of_mean_square(ratio, freedom) > MAX_SIGMAS:
            message = (
                "some requests draw too likely tokens and others too unlikely ones: "
                f"they vary {ratio:.1f} times as much as chance explains"
            )
            yield Failure("sampler", expected=1.0, actual=ratio, cause=_MIXED, message=message)


def _coldness(draws: list[Draws]) -> tuple[float, float]:
    """The coldness that rounding does not explain, and its variance."""
    stated = Moments.summed(own.stated for own in draws)
    warm = Moments.summed(own.warm for own in draws)
    if stated.coldness > 0:
        return stated.coldness, stated.coldness_variance
    return min(warm.coldness, 0), warm.coldness_variance


def count_surprise(count: float, expected: float) -> float:
    """Chernoff's bound for a count of rare events, as the negative logarithm of its chance."""
    expected = max(expected, 1e-300)
    return (count * math.log(count / expected) if count else 0) - count + expected
