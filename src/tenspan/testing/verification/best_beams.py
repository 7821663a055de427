"""Judging a search that returns only its best beams, which say little of what it dropped."""

import math
from collections.abc import Iterator

import numpy as np

from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measurement import Beam, Measurement, Search, Slack
from tenspan.testing.verification.search import may_outrank, possible_penalties, sum_slack

_MOST_LOST_TO_GREEDY = 4  # A correct search may lose the best beam at a near tie, but seldom.
_UNLIKELY = 0.02  # This is the chance of six losses without a win.
# The chance that a step's near tie changes the best beam, for each spacing of the beams that the
# step's allowed gap spans. Real searches in 16 bits have under half of this.
_CHANGE_RATE = 0.1
_REMEDY = "give the run all the beams of each request"


def greedy_failures(measured: Measurement, slack: Slack) -> Iterator[Failure]:
    if (count := _lost_to_greedy(measured, slack)) >= _MOST_LOST_TO_GREEDY:
        message = (
            f"no output ever leaves the best token, though the golden's best beam does in {count} "
            "requests"
        )
        yield Failure("sampler", cause="the engine decodes greedily", message=message)


def best_beam_doubts(measured: Measurement, slack: Slack) -> Iterator[str]:
    """One beam of each request shows that there was a search only if it is not the greedy one."""
    if measured.scope.golden.scored:
        is_unshown = _looks_greedy(measured, slack)
    else:
        is_unshown = _lost_to_greedy(measured, slack) > 0
    if is_unshown:
        yield f"greedy decoding would give these outputs too: {_REMEDY}, or check more requests"
    elif measured.scope.beams == 1 and (count := _lopsided_losses(measured, slack)):
        yield (
            f"the best beam scores worse than the golden's in {count} requests, and seldom better, "
            f"as under another beam_width or length_penalty: {_REMEDY}"
        )
    elif measured.scope.lacks_beams and (count := _unexplained_changes(measured, slack)):
        yield (
            f"the best beam is not the golden's in {count} of {len(_distinct(measured))} requests, "
            "which is more than near ties explain, as under another beam_width, length_penalty, "
            f"repetition penalty or early stopping: {_REMEDY}"
        )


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
                allowed = sum_slack(match, ours, slack)
                losses += ~may_outrank(ours, theirs, match, penalties, allowed)[0]
                wins += ~may_outrank(theirs, ours, match, penalties, allowed)[0]
    # Lengths count as in the golden's search. If no penalty is stated, any one may explain it.
    pairs = set(zip(losses.tolist(), wins.tolist(), strict=True))
    is_lopsided = all(_is_unlikely(lost, lost + won, 0.5) for lost, won in pairs)
    return int(losses.min()) if is_lopsided else 0


def _unexplained_changes(measured: Measurement, slack: Slack) -> int:
    """How many best beams are not the golden's, if rounding would change far fewer."""
    searches = [search for search in _distinct(measured) if search.golden_beams]
    spacings = [each for search in searches for each in _spacing(search.golden_beams)]
    if not spacings or not (spacing := float(np.median(spacings))):
        return 0
    gaps = sum(
        slack.allowed_gap(search.matches[0], step, 0)
        for search in searches
        for step in range(len(search.golden_beams[0].tokens))
    )
    count = sum(search.beams[0].tokens != search.golden_beams[0].tokens for search in searches)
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
