"""Whether a check of a search has seen a beam move to another slot of the KV cache.

A cache that is not reordered with its beams gives right values until a beam moves. The beam often
diverges before that, and nothing is compared after a divergence.
"""

import itertools
from collections.abc import Iterator

from tenspan.testing.runs import shared_prefix
from tenspan.testing.verification.measurement import Match, Measurement, Search

_FAULT = "a KV cache that does not follow its beams"


def slot_doubts(measured: Measurement) -> Iterator[str]:
    if _hides_moves(measured) and _diverges(measured):
        yield (
            f"the beams diverge before any was seen to change its slot, as they do with {_FAULT}: "
            "verify against score(model, run), or check more requests"
        )


def missed_slots(measured: Measurement) -> Iterator[str]:
    if _hides_moves(measured):
        yield _FAULT
    elif measured.searches and _diverges(measured):
        # A gather in place gets some moves right, and the beams that it spoils may diverge first.
        yield "a KV cache that follows only some moves of its beams (score the run to rule it out)"


def _diverges(measured: Measurement) -> bool:
    return any(match.aligned.diverges for match in measured.matches)


def _hides_moves(measured: Measurement) -> bool:
    searches = measured.searches
    return bool(searches) and not any(_has_split(each) or _has_risen(each) for each in searches)


def _has_split(search: Search) -> bool:
    """Two beams with one parent cannot both keep its slot."""
    return any(
        0 < shared_prefix(a.aligned.tokens, b.aligned.tokens) < min(_judged(a), _judged(b)) - 1
        for a, b in itertools.combinations(search.matches, 2)
    )


def _has_risen(search: Search) -> bool:
    """A beam that once lay behind another, and ends as the best, has moved in between."""
    match, beam = search.matches[0], search.beams[0]
    behind = [each.step for each in beam.detours if each.rival != beam.tokens[each.step]]
    return not match.aligned.diverges and min(behind, default=_judged(match)) < _judged(match) - 2


def _judged(match: Match) -> int:
    """The number of steps whose values were compared."""
    return match.aligned.compared if match.has_rows else len(match.golden_log_probs)
