"""Judging a beam search: what it kept, how it ranked that, and what it lost."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tenspan.testing.runs import Key, RequestId, describe, shared_prefix
from tenspan.testing.verification.failure import Failure, failure_at
from tenspan.testing.verification.measurement import Beam, Match, Measurement, Search, Slack

# If no run states its length penalty, one of these must explain the ranks of all the requests.
_PENALTY_STEP = 0.01
_PENALTIES = np.arange(-200, 401) * _PENALTY_STEP
# Engines differ in the length that they penalise. They may count the end token, and they may add
# a start token, the 5 of Wu et al. (2016) or the prompt.
_COUNTS_END = np.repeat([True, False], 4)
# An engine ranks by its own sums, so only the rounding of those can excuse their order.
_SUM_RTOL, _SUM_ATOL = 2.0**-7, 1e-3
_UNCOMPARED = (
    "no beam starts like one of the golden's, so nothing of it was compared; "
    "verify against score(model, run), which cannot diverge"
)


def search_failures(measured: Measurement, slack: Slack) -> Iterator[Failure]:
    """What the run's own beams show to be wrong.

    A recorded golden that breaks a rule shows that the search has other rules, such as a ban on
    repeats. The run is then not held to it.
    """
    searches = measured.searches
    if not any(any(_choices(search, search.golden_beams, slack)) for search in searches):
        for search in searches:
            yield from _choices(search, search.beams, slack)
    if _golden_is_ranked(measured, slack):
        yield from _ranks([(s, s.beams) for s in searches], possible_penalties(measured), slack)


def search_differences(measured: Measurement, slack: Slack) -> Iterator[Failure]:
    """What cannot differ between the run's search and a recorded one."""
    is_ranked = _golden_is_ranked(measured, slack)
    # A near tie can drop all the beams that start with one token, but only in a few requests.
    uncompared = _uncompared(measured)
    for request in uncompared if 2 * len(uncompared) > len(measured.searches) else ():
        yield Failure("coverage", request, message=_UNCOMPARED)
    for search in measured.searches:
        matches = search.matches
        if is_ranked and len(matches) == measured.scope.beams:
            yield from _lost_beams(search, possible_penalties(measured), slack)


def _uncompared(measured: Measurement) -> list[RequestId]:
    return [
        search.matches[0].key[0]
        for search in measured.searches
        if all(m.aligned.diverges and not (m.aligned.shared or m.margins) for m in search.matches)
    ]


def search_doubts(measured: Measurement, slack: Slack) -> Iterator[str]:
    """The first beam of each kind that neither run gives a way to judge."""
    scope = measured.scope
    if not measured.method.nearest_beam:
        return
    for request in _uncompared(measured)[:1]:
        yield f"in {describe(request)}, {_UNCOMPARED}"
    judged = {match.key for match in measured.matches}
    for key in [pair.key for pair in scope.judged_pairs if pair.key not in judged][:1]:
        yield (
            f"{describe(*key)} equals a better beam, which is right only if they left out "
            "different end tokens: keep those in the run, or verify against score(model, run)"
        )
    unscored = [
        match.key
        for match in measured.matches
        if match.aligned.diverges
        and not len(match.own_log_probs)
        and "top_log_probs" in scope.run[match.key].fields
    ]
    for key in unscored[:1]:
        yield (
            f"{describe(*key)} diverges, and its top_log_probs leave out some of its own tokens: "
            "give the run log_probs too"
        )
    reordered = [key for search in measured.searches for key in _unranked_swaps(search)]
    if reordered and not _are_roughly_ranked(measured, slack):
        yield (
            f"{describe(*reordered[0])} has another rank than in the golden, and the sums do not "
            "show that it may: keep each beam's end token and log_probs, and state end_id"
        )


def _unranked_swaps(search: Search) -> Iterator[Key]:
    """The beams that the golden has in another order, if no total can judge that."""
    both = zip(search.matches, search.beams, strict=True) if search.golden_beams else ()
    whole = [(match, beam) for match, beam in both if match.aligned.is_whole]
    for (match, first), (other, second) in itertools.combinations(whole, 2):
        is_swapped = match.aligned.golden_key[1] > other.aligned.golden_key[1]
        if is_swapped and None in (first.total, second.total):
            yield match.key


def _are_roughly_ranked(measured: Measurement, slack: Slack) -> bool:
    """Whether one rule ranks the beams of both runs by the sums that they have."""
    requests = [
        (search, [b._replace(total=b.rough_total, has_own_total=True, endings=()) for b in beams])
        for search in measured.searches
        for beams in (search.golden_beams, search.beams)
    ]
    has_sums = all(beam.total is not None for _, beams in requests for beam in beams)
    return has_sums and not any(_ranks(requests, possible_penalties(measured), slack))


def possible_penalties(measured: Measurement) -> np.ndarray:
    stated = measured.scope.length_penalty
    return _PENALTIES if stated is None else np.array([stated])


def _golden_is_ranked(measured: Measurement, slack: Slack) -> bool:
    requests = [(search, search.golden_beams) for search in measured.searches]
    return not any(_ranks(requests, possible_penalties(measured), slack))


def _choices(search: Search, beams: list[Beam], slack: Slack) -> Iterator[Failure]:
    for number, beam in enumerate(beams):
        match = search.matches[min(number, len(search.matches) - 1)]
        for step, gap, rival, best_logit in beam.shortfalls:
            allowed = _gap_slack(match, beams, step, best_logit, slack)
            if gap <= allowed:
                continue
            if step == len(match.aligned.tokens):
                message = "it stops as if by an end token, which the search would not have chosen"
                yield failure_at("length", match.key, message, step)
            else:
                message = (
                    f"the search would have dropped it: it scores {gap:.3g} below the last "
                    f"candidate that fits the run's beam_width, and {allowed:.3g} is allowed"
                )
                yield failure_at("sampler", match.key, message, step, rival, beam.tokens[step])
            break


def _ranks(
    requests: list[tuple[Search, list[Beam]]], penalties: np.ndarray, slack: Slack
) -> Iterator[Failure]:
    """The ways of ranking that explain the requests so far must also explain the next."""
    possible = np.ones((len(_COUNTS_END), len(penalties)), bool)
    for search, beams in requests:
        narrowed = possible.copy()
        for match, first, second, failure in _orderings(search, beams, slack):
            allowed = sum_slack(match, first, slack)
            if first.has_own_total and second.has_own_total:
                allowed = min(allowed, _SUM_ATOL + _SUM_RTOL * abs(first.total or 0))
            narrowed &= may_outrank(first, second, match, penalties, allowed)
            if not narrowed.any():
                message = (
                    f"{failure.message}, and scores {second.total:.4g} in {len(second.tokens)} "
                    f"tokens against that beam's {first.total:.4g} in {len(first.tokens)}"
                )
                if len(first.tokens) != len(second.tokens):
                    message += (
                        f", at length_penalty={penalties[0]:g}"
                        if len(penalties) == 1
                        else ", at any length_penalty that explains the other ranks"
                    )
                yield dataclasses.replace(failure, message=message)
                break
        else:
            possible = narrowed


def _orderings(
    search: Search, beams: list[Beam], slack: Slack
) -> Iterator[tuple[Match, Beam, Beam, Failure]]:
    """Two beams of which the search put the first higher, and the failure if it should not have."""
    own = list(zip(search.matches, beams, strict=False))
    ranked = [(match, beam) for match, beam in own if beam.total is not None]
    for (match, first), (other, second) in itertools.combinations(ranked, 2):
        message = f"it ranks below beam {match.key[1]}"
        yield match, first, second, failure_at("sampler", other.key, message)
    for (match, beam), (last_match, last) in itertools.product(own, ranked[-1:]):
        for ending, lead, best_logit in beam.endings:
            step = len(ending.tokens) - 1
            if lead > _gap_slack(match, beams, step, best_logit, slack):
                message = f"the sequence that ends here lost to beam {last_match.key[1]}"
                yield last_match, last, ending, failure_at("sampler", match.key, message, step)


def may_outrank(
    first: Beam, second: Beam, match: Match, penalties: np.ndarray, allowed: float
) -> np.ndarray:
    """For each way of counting length and each penalty, whether `first` may be the better."""
    assert first.total is not None
    assert second.total is not None
    added = np.tile([0, 1, 5, len(match.aligned.prompt)], 2)
    lengths = [len(b.tokens) + added - (b.is_ended & ~_COUNTS_END) for b in (first, second)]
    log_ratio = np.log(np.maximum(lengths[0], 1) / np.maximum(lengths[1], 1))[:, None]
    needed = np.log(max(-first.total - allowed, 1e-30) / max(-second.total, 1e-30))
    between_steps = abs(log_ratio) * _PENALTY_STEP / 2 * (len(penalties) > 1)
    return np.asarray(penalties * log_ratio + between_steps >= needed)


def _lost_beams(search: Search, penalties: np.ndarray, slack: Slack) -> Iterator[Failure]:
    """A beam that only one of two searches found must have been one that the other could drop."""
    matches, golden_beams = search.matches, search.golden_beams
    for rank, beam in enumerate(golden_beams):
        if not _may_lack(search.beams, beam, matches[-1], penalties, slack):
            message = (
                f"the search lost the golden's beam {rank}, which at every step scores better "
                "than a beam that it kept"
            )
            yield failure_at("sampler", matches[min(rank, len(matches) - 1)].key, message)
            break
    for match, beam in zip(matches, search.beams, strict=True):
        if golden_beams and not _may_lack(golden_beams, beam, match, penalties, slack):
            message = "its log-probs are too high: the golden's search would have kept such a beam"
            yield failure_at("log_probs", match.key, message)


def _may_lack(
    kept: list[Beam], beam: Beam, match: Match, penalties: np.ndarray, slack: Slack
) -> bool:
    """Whether a correct search that ends with `kept` may have dropped `beam`, or has it."""
    scores = [each.scores for each in kept if each.scores is not None]
    if beam.scores is None or beam.total is None or len(scores) < len(kept):
        return True
    if kept[-1].total is None or any(each.tokens == beam.tokens for each in kept):
        return True
    allowed = sum_slack(match, beam, slack)
    if may_outrank(kept[-1], beam, match, penalties, allowed).any():
        return True
    worst = np.full(len(beam.scores), np.inf)  # Of the kept beams that are running at each length.
    for each, own in zip(kept, scores, strict=True):
        count = min(len(own) - each.is_ended, len(worst))
        worst[:count] = np.minimum(worst[:count], own[:count])
    first = max(shared_prefix(each.tokens, beam.tokens) for each in kept) + 1
    return bool((beam.scores[first:] <= worst[first:] + allowed).any())


def _gap_slack(
    match: Match, beams: list[Beam], step: int, best_logit: float, slack: Slack
) -> float:
    """How much the difference between two candidates of one step may be off."""
    allowed = slack.allowed_gap(match, step, best_logit)
    # The golden's scores for the steps before differ from those that the engine went by.
    is_own = all(beam.has_own_scores for beam in beams)
    return allowed if is_own else allowed + sum_slack(match, beams[-1], slack)


def sum_slack(match: Match, beam: Beam, slack: Slack) -> float:
    """How much the difference between two beams' scores may be off."""
    return 2 * slack.allowed_sum_error(match, beam.total or 0.0)
