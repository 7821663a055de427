"""What each token of a sampled output was drawn from, according to the run's own values.

The golden knows a row only to within the engine's rounding, which may hide a faulty sampler. The
run's own values already hold that rounding, but often show only the best tokens.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tenspan.testing.runs import NEW_ROWS, Entries, top_entries
from tenspan.testing.softmax import log_sum_exp
from tenspan.testing.verification.cuts import Cut
from tenspan.testing.verification.distributions import (
    NOISE_ALLOWANCE,
    Distribution,
    Strays,
    golden_rows,
    valid_rows,
)
from tenspan.testing.verification.measurement import Match
from tenspan.testing.verification.noise import allowed_error
from tenspan.testing.verification.scope import Scope
from tenspan.testing.verification.tails import NO_TAIL, Tail, tail_of
from tenspan.testing.verification.tallies import Count, Excluded

OWN_NOISE = 1 / 16  # A sampler may round the run's values again, to bfloat16 at the worst.

_FEWEST = 3  # Of the entries that are the best whatever was drawn. The last only bounds the others.


class _Row(NamedTuple):
    """Its logits are those after the temperature."""

    ids: np.ndarray
    scaled: np.ndarray
    drawn: float  # The drawn token's logit, or the most that it can be.
    floor: float = -math.inf  # Every token above this logit is listed, whichever was drawn.
    tail: Tail = NO_TAIL


def own_distributions(scope: Scope, match: Match) -> Iterator[Distribution]:
    """It gives nothing for an output that holds neither logits nor `top_log_probs`."""
    for step, row in _rows(scope, match):
        yield _distribution(scope, match, step, row)


def _rows(scope: Scope, match: Match) -> Iterator[tuple[int, _Row]]:
    output, tokens = scope.run[match.key], match.aligned.tokens[: match.aligned.shared]
    if (logits := scope.logits(output)) is not None:
        for step, row in valid_rows(scope, logits, tokens):
            scaled = row / np.float64(scope.run.temperature)
            yield step, _Row(np.arange(len(row)), scaled, scaled[tokens[step]])
    elif (held := top_entries(output)) is not None and len(held) == len(output.tokens) > 0:
        entries = held.best(NEW_ROWS.entries)
        counts = np.isfinite(entries.log_probs).sum(1)
        # A server may add the drawn token to its best, and that must not decide which are judged.
        sure = int(np.median(counts)) - 1
        for step, golden in golden_rows(scope, match) if sure >= _FEWEST else ():
            if step < len(tokens) and counts[step] >= sure and entries.log_probs[step, 0] < 1:
                listed = Entries(*(array[step, : counts[step]] for array in entries))
                yield step, _listed_row(scope, match, step, listed, sure, golden)


def _listed_row(
    scope: Scope, match: Match, step: int, listed: Entries, sure: int, golden: np.ndarray
) -> _Row:
    (ids, log_probs), token, run = listed, match.aligned.tokens[step], scope.run
    floor, own = log_probs[sure - 1], [*log_probs[ids == token], *match.log_probs[step:][:1]]
    if ids[-1] == token:  # It may have any rank.
        ids, log_probs = ids[:-1], log_probs[:-1]
    drawn = own[0] if token in ids else min([log_probs[-1], *own[:1]])
    order = np.argsort(ids)
    return _Row(
        ids[order],
        log_probs[order] / run.temperature,
        drawn / run.temperature,
        floor / run.temperature,
        tail_of(log_probs, golden, run.temperature, run.top_k),
    )


def _distribution(scope: Scope, match: Match, step: int, row: _Row) -> Distribution:
    run, scaled = scope.run, row.scaled
    # bfloat16's step grows with logits beyond 64, which have a factor of 2.
    noise = OWN_NOISE * max(match.factor(step) / 2, 1) / run.temperature
    error, blur = float(allowed_error(noise, 0)), NOISE_ALLOWANCE * noise
    cut = Cut(scaled, run.top_k, run.top_p, row.tail.greatest)
    is_beyond = cut.gaps(np.append(scaled, row.drawn)) > error
    is_sure = scaled > max(row.floor, cut.sure_above(error))
    # An engine that leaves out an end token leaves out its row, too.
    is_sure &= ~np.isin(row.ids, scope.end_ids)
    strays = Strays()
    if is_beyond[:-1].any():
        strays = Strays(fatal_rank=int((~is_beyond[:-1]).sum()))
    if is_sure.any() and blur < 1:
        if row.tail.high < row.tail.greatest:
            cut = Cut(scaled, run.top_k, run.top_p, row.tail.high)
        # On average, an error in a logit makes an unlikely token likelier.
        chance = min(cut.chance_outside(scaled[is_sure]) * math.exp(blur**2 / 2), 1)
        drawn = Count(match.aligned.tokens[step] not in row.ids[is_sure], chance)
        strays = Strays(drawn, int(is_sure.sum()), strays.fatal_rank, _unlisted(scope, row))
    excluded = Excluded(step, math.inf, 0.0) if is_beyond[-1] else None
    return Distribution(step, row.ids[is_sure], scaled[is_sure], blur, excluded, strays)


def _unlisted(scope: Scope, row: _Row) -> Count:
    """Whether the draw lies below the tokens that are surely listed, and the least chance of it."""
    is_above = row.scaled > row.floor
    if row.tail.low == -math.inf or not is_above.any():
        return Count(0, 0)
    total = np.logaddexp(log_sum_exp(row.scaled), row.tail.low)
    above = math.exp(log_sum_exp(row.scaled[is_above]) - total)
    # A draw of an end token may be missing, and none of those below is likelier than the floor.
    ends = len(scope.end_ids) * math.exp(row.floor - total)
    chance = 1 - (above + ends) / scope.run.top_p if above + ends < scope.run.top_p else 0.0
    return Count(row.drawn <= row.floor, chance)
