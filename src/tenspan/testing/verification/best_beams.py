"""Judging a search by its best beams over all requests, since near ties excuse any one of them."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measurement import Beam, Measurement, Search, Slack
from tenspan.testing.verification.search import may_outrank, possible_penalties
from tenspan.testing.verification.slots import missed_slots

_MOST_LOST_TO_GREEDY = 4  # A correct search may lose the best beam at a near tie, but seldom.
_UNLIKELY = 0.02  # This is the chance of six losses without a win.
# The chance that a step's near tie changes the best beam, for each spacing of the beams that the
# step's allowed gap spans. Real searches in 16 bits have under half of this.
_CHANGE_RATE = 0.1
_LONGEST_BAN = 5  # Of the runs of tokens that a search may not repeat.
_REMEDY = "give the run all the beams of each request"
_SETTINGS = "check those settings of the search, or run it in fp32"


def greedy_failures(measured: Measurement, slack: Slack) -> Iterator[Failure]:
    if (count := _lost_to_greedy(measured, slack)) >= _MOST_LOST_TO_GREEDY:
        message = (
            f"no output ever leaves the best token, though the golden's best beam does in {count} "
            "requests"
        )
        yield Failure("sampler", cause="the engine decodes greedily", message=message)


def best_beam_doubts(measured: Measurement, slack: Slack) -> Iterator[str]:
    """One beam of each request shows that there was a search only if it is not the greedy one."""
    remedy = _REMEDY if measured.scope.lacks_beams else _SETTINGS
    if measured.scope.golden.scored:
        is_unshown = _looks_greedy(measured, slack)
    else:
        is_unshown = _lost_to_greedy(measured, slack) > 0
    if is_unshown:
        yield f"greedy decoding would give these outputs too: {_REMEDY}, or check more requests"
    elif count := _lopsided_losses(measured, slack):
        yield (
            f"the best beam scores worse than the golden's in {count} requests, and seldom better, "
            f"as under another beam_width, length_penalty or repetition penalty: {remedy}"
        )
    elif count := _unexplained_changes(measured, slack):
        yield (
            f"the best beam is not the golden's in {count} of {len(_distinct(measured))} requests, "
            "which is more than near ties explain, as under another beam_width, length_penalty, "
            f"repetition penalty or early stopping: {remedy}"
        )
    for doubt in itertools.islice(_missing_traits(measured), 1):
        yield f"{doubt}: {_SETTINGS}"
    yield from _same_last_token(measured)


def missed_searches(measured: Measurement) -> Iterator[str]:
    """The final beams show too few candidates for these, unless they are a recorded search's."""
    if any(not s.golden_beams or _is_changed(s) or _loses_ends(s) for s in measured.searches):
        yield (
            "a search that picks other candidates, as under a penalty, a temperature, a ban or "
            "another length_penalty"
        )
    yield from missed_slots(measured)


def _loses_ends(search: Search) -> bool:
    """Correct searches differ in which ended beams they keep, so such a loss does not fail."""
    kept = [beam.tokens for beam in search.beams]
    theirs = search.golden_beams[: len(kept)]
    has_ends = any(beam.is_ended for beam in [*search.beams, *theirs])
    # Without its end token, a beam's own sum does not show its rank either.
    is_ranked = all(beam.has_own_total for beam in search.beams)
    is_alike = (
        all(b.tokens in kept for b in theirs) if is_ranked else [b.tokens for b in theirs] == kept
    )
    return has_ends and not is_alike


def _is_changed(search: Search) -> bool:
    return any(search.beams[0].tokens != best.tokens for best in search.golden_beams[:1])


def _missing_traits(measured: Measurement) -> Iterator[str]:
    """What several best beams of the golden do, and no beam of the run does."""
    searches = [search for search in _distinct(measured) if search.golden_beams]
    for text, degree in _TRAITS.items():
        most = max((degree(s, beam) for s in searches for beam in s.beams), default=0)
        others = [s for s in searches if degree(s, s.golden_beams[0]) <= most]
        # Rounding changes so many best beams, and is as likely to add a trait as to remove it.
        changes = (sum(map(_is_changed, others)) + 1) / (len(others) + 2)
        if (count := len(searches) - len(others)) > 2 and (changes / 2) ** count <= _UNLIKELY:
            yield f"in {count} requests the golden's best beam {text}"


def _longest_repeat(before: list[int], tokens: list[int]) -> int:
    """The most tokens in a row that end among `tokens`, and have appeared earlier."""
    whole = before + tokens
    for size in range(_LONGEST_BAN, 0, -1):
        runs = list(zip(*(whole[n:] for n in range(size)), strict=False))
        old = max(len(runs) - len(tokens), 0)
        if len(set(runs)) - len(set(runs[:old])) < len(runs) - old:
            return size
    return 0


def _same_last_token(measured: Measurement) -> Iterator[str]:
    """Without the golden's rows, nothing else shows a last token that is forced or not written."""

    def last_tokens(beams: list[Beam]) -> set[int]:
        most = measured.scope.stopping.max_new_tokens
        return {beam.tokens[-1] for beam in beams if beam.tokens and len(beam.tokens) == most}

    ends = [(last_tokens(s.beams), last_tokens(s.golden_beams)) for s in _distinct(measured)]
    if len(tokens := {token for ours, _ in ends for token in ours}) == 1:
        count = sum(bool(ours and theirs) and ours.isdisjoint(theirs) for ours, theirs in ends)
        if count > 2:
            yield (
                f"every beam of full length ends with token {min(tokens)}, which in {count} "
                "requests none of the golden's does: check whether the last token is forced, as by "
                "forced_eos_token_id, or never written"
            )


_BAN = "than any beam of the run, as under a ban on repeats"
_TRAITS: dict[str, Callable[[Search, Beam], int]] = {
    f"repeats more of itself {_BAN}": lambda _, beam: _longest_repeat([], beam.tokens),
    f"repeats more of its prompt {_BAN}": lambda search, beam: _longest_repeat(
        search.matches[0].aligned.prompt, beam.tokens
    ),
    "ends sooner than any beam of the run, as under a minimum length": lambda _, beam: (
        beam.is_ended - len(beam.tokens)
    ),
}


def _distinct(measured: Measurement) -> list[Search]:
    """Copies of one request meet the same near ties, so they count once."""
    by_prompt = {tuple(each.matches[0].aligned.prompt): each for each in measured.searches}
    return list(by_prompt.values())


def _lopsided_losses(measured: Measurement, slack: Slack) -> int:
    """A near tie leads a search to a better beam about as often as to a worse one."""
    penalties = possible_penalties(measured)
    losses, wins = np.zeros((2, len(penalties)), int)
    for search in _distinct(measured):
        for ours, theirs in zip(search.beams[:1], search.golden_beams, strict=False):
            if ours.total is not None and theirs.total is not None:
                match = search.matches[0]
                allowed = slack.allowed_sum_error(match, ours.total)
                losses += ~may_outrank(ours, theirs, match, penalties, allowed)[0]
                wins += ~may_outrank(theirs, ours, match, penalties, allowed)[0]
    # Lengths count as in the golden's search. If no penalty is stated, any one may explain it.
    pairs = set(zip(losses.tolist(), wins.tolist(), strict=True))
    is_lopsided = all(_is_unlikely(lost, lost + won, 0.5) for lost, won in pairs)
    return int(losses.min()) if is_lopsided else 0


def _unexplained_changes(measured: Measurement, slack: Slack) -> int:
    """How many best beams are not the golden's, if rounding would change far fewer."""
    searches = [search for search in _distinct(measured) if search.golden_beams]
    if not measured.scope.lacks_beams:
        # Correct searches differ in how they treat a beam that ends, and all the beams show that.
        most = measured.scope.stopping.max_new_tokens
        searches = [
            s for s in searches if all(len(b.tokens) == most for b in s.beams + s.golden_beams)
        ]
    spacings = [each for search in searches for each in _spacing(search.golden_beams)]
    if not spacings or not (spacing := float(np.median(spacings))):
        return 0
    gaps = sum(
        slack.allowed_gap(search.matches[0], step, 0)
        for search in searches
        for step in range(len(search.golden_beams[0].tokens))
    )
    count = sum(map(_is_changed, searches))
    chance = _CHANGE_RATE * gaps / spacing / len(searches)
    return count if _is_unlikely(count, len(searches), chance) else 0


def _spacing(beams: list[Beam]) -> Iterator[float]:
    """The usual difference between two neighbours' scores, at the last length that all have."""
    scores = [beam.scores for beam in beams if beam.scores is not None]
    if len(scores) > 1:
        last = min(map(len, scores)) - 1
        yield float(np.ptp([each[last] for each in scores])) / (len(scores) - 1)


def _is_unlikely(count: int, trials: int, chance: float) -> bool:
    """Whether a binomial variable seldom reaches `count`."""
    if not 0 < chance < 1:
        return count > 0 and chance <= 0
    n = np.arange(trials)
    ratios = np.log((trials - n) / (n + 1) * chance / (1 - chance))  # Of each term to the last.
    terms = np.cumsum([trials * math.log1p(-chance), *ratios])
    return bool(np.exp(terms[count:]).sum() <= _UNLIKELY)


def _looks_greedy(measured: Measurement, slack: Slack) -> bool:
    searches = measured.searches if measured.scope.beams == 1 else []
    return bool(searches) and not any(_has_detour(s, s.beams[0], slack) for s in searches)


def _lost_to_greedy(measured: Measurement, slack: Slack) -> int:
    """If the run looks greedy, in how many requests the golden's best beam is another."""
    return sum(
        _has_detour(search, best, slack) and best.tokens != search.beams[0].tokens
        for search in (_distinct(measured) if _looks_greedy(measured, slack) else ())
        for best in search.golden_beams[:1]
    )


def _has_detour(search: Search, beam: Beam, slack: Slack) -> bool:
    """Rounding seldom takes a greedy engine half as far from the best token as it is allowed."""
    match = search.matches[0]
    return any(2 * d.gap > slack.allowed_gap(match, d.step, d.best_logit) for d in beam.detours)
