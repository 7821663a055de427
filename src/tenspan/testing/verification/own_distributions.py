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
from tenspan.testing.verification.measurement import Count, Excluded, Match
from tenspan.testing.verification.noise import allowed_error
from tenspan.testing.verification.scope import Scope

OWN_NOISE = 1 / 16  # A sampler may round the run's values again, to bfloat16 at the worst.

_FEWEST = 3  # Of the entries that are the best whatever was drawn. The last only bounds the others.
_UNLISTED = 0.01  # Rounded entries may seem to leave this much less for the other tokens.
_OTHER_SHAPE = 2.0  # On average, a tail weighs less than this times one of the golden's shape.


class _Row(NamedTuple):
    """Its logits are those after the temperature, and its tails are as in `Cut`."""

    ids: np.ndarray
    scaled: np.ndarray
    drawn: float  # The drawn token's logit, or the most that it can be.
    floor: float = -math.inf  # Every token above this logit is listed, whichever was drawn.
    greatest_tail: float = -math.inf
    likely_tail: float = -math.inf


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
    (ids, log_probs), token = listed, match.aligned.tokens[step]
    temperature, top_k = scope.run.temperature, scope.run.top_k
    floor, own = log_probs[sure - 1], [*log_probs[ids == token], *match.log_probs[step:][:1]]
    if ids[-1] == token:  # It may have any rank.
        ids, log_probs = ids[:-1], log_probs[:-1]
    ceiling, left = log_probs[-1], max(1 - np.exp(log_probs).sum(), 0) + _UNLISTED
    # Ties may keep more than top_k tokens.
    count = max(2 * top_k - len(ids), top_k) if top_k else len(golden)
    # A high temperature favours a flat tail, and a low one a tail of few likely tokens.
    level = min(ceiling, math.log(left / count)) if temperature > 1 else ceiling
    greatest = min(math.log(left) - level, math.log(count)) + level / temperature
    shaped = (
        math.log(left) + ceiling * (1 / temperature - 1) + _shape(golden, len(ids), temperature)
    )
    order = np.argsort(ids)
    drawn = own[0] if token in ids else min([ceiling, *own[:1]])
    return _Row(
        ids[order],
        log_probs[order] / temperature,
        drawn / temperature,
        floor / temperature,
        greatest,
        min(greatest, shaped + math.log(_OTHER_SHAPE)),
    )


def _shape(row: np.ndarray, listed: int, temperature: float) -> float:
    """The log of the tail's weight, over that of one whose tokens all tie with the last listed."""
    if len(row := row[row > -np.inf].astype(np.float64)) <= listed:
        return math.inf
    ranked = -np.partition(-row, listed - 1)
    tail = ranked[listed:] - ranked[listed - 1]
    return float(log_sum_exp(tail / temperature) - log_sum_exp(tail))


def _distribution(scope: Scope, match: Match, step: int, row: _Row) -> Distribution:
    run, scaled = scope.run, row.scaled
    # bfloat16's step grows with logits beyond 64, which have a factor of 2.
    noise = OWN_NOISE * max(match.factor(step) / 2, 1) / run.temperature
    error, blur = float(allowed_error(noise, 0)), NOISE_ALLOWANCE * noise
    cut = Cut(scaled, run.top_k, run.top_p, row.greatest_tail)
    is_beyond = cut.gaps(np.append(scaled, row.drawn)) > error
    is_sure = scaled > max(row.floor, cut.sure_above(error))
    # An engine that leaves out an end token leaves out its row, too.
    is_sure &= ~np.isin(row.ids, scope.end_ids)
    strays = Strays()
    if is_beyond[:-1].any():
        strays = Strays(fatal_rank=int((~is_beyond[:-1]).sum()))
    if is_sure.any() and blur < 1:
        if row.likely_tail < row.greatest_tail:
            cut = Cut(scaled, run.top_k, run.top_p, row.likely_tail)
        # On average, an error in a logit makes an unlikely token likelier.
        chance = min(cut.chance_outside(scaled[is_sure]) * math.exp(blur**2 / 2), 1)
        drawn = Count(match.aligned.tokens[step] not in row.ids[is_sure], chance)
        strays = Strays(drawn, int(is_sure.sum()), strays.fatal_rank)
    excluded = Excluded(step, math.inf, 0.0) if is_beyond[-1] else None
    return Distribution(step, row.ids[is_sure], scaled[is_sure], blur, excluded, strays)
