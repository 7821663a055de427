"""Measuring a beam search: each beam's running score, and the candidates that it was chosen over.

Only the final beams are known, so the candidates are a subset of those that the search had. A beam
that too many of these beat could not have survived the whole set either.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.runs import NO_TOKEN, Output, TopRows, shared_prefix
from tenspan.testing.softmax import host_rows
from tenspan.testing.verification.measurement import (
    Beam,
    Ending,
    Match,
    Search,
    Shortfall,
)
from tenspan.testing.verification.scope import Scope
from tenspan.testing.verification.sums import golden_log_probs_of

_MASKED_GAP = 1e6  # A masked token lies this far below the best, so that scores stay finite.


class _Row(NamedTuple):
    """The best candidates that extend a beam at one step, as tokens with scores."""

    step: int
    best_logit: float
    best: tuple[int, float]  # The best token, and how far below it the beam's own lies.
    score: float  # The beam's own.
    rivals: list[tuple[int, float]]
    ends: list[tuple[int, float]]  # The best end token, if it is among the best tokens.


def measure_searches(scope: Scope, matches: list[Match]) -> list[Search]:
    """One for each request, or none if every beam is the one that the golden recorded."""
    recorded = not scope.golden.scored
    if recorded and all(_is_golden_beam(match) for match in matches):
        return []
    searches = []
    for request, group in itertools.groupby(matches, lambda match: match.key[0]):
        own = list(group)
        # A shorter beam at a full context may have left out its end token.
        longest = max(len(match.aligned.tokens) for match in own)
        cut = [len(m.aligned.tokens) == longest and scope.is_out_of_room(m.aligned) for m in own]
        beams = _with_rivals(
            scope, [_run_beam(scope, *each) for each in zip(own, cut, strict=True)]
        )
        # A search that had room for fewer steps than the golden's may end with other beams.
        is_alike = recorded and not any(cut)
        keys = [(request, beam) for beam in range(scope.golden.beam_width if is_alike else 0)]
        outputs = [scope.golden[key] for key in keys if key in scope.golden]
        golden_beams = _with_rivals(scope, [_golden_beam(scope, output) for output in outputs])
        searches.append(Search(own, beams, golden_beams))
    return searches


def _is_golden_beam(match: Match) -> bool:
    return match.aligned.is_whole and match.aligned.golden_key == match.key


def _run_beam(
    scope: Scope, match: Match, is_out_of_room: bool
) -> tuple[Beam, Tensor | TopRows | None]:
    """The beam, and the golden's rows for as many of its tokens as it has."""
    aligned, golden = match.aligned, scope.golden[match.aligned.golden_key]
    tokens = aligned.golden_tokens if aligned.drops_end else aligned.tokens
    log_probs, total = match.own_log_probs, match.cum_log_prob
    is_own, drops_end = len(log_probs) == len(tokens), aligned.drops_end
    if aligned.is_whole and not is_own:
        log_probs = np.concatenate(
            [log_probs, golden_log_probs_of(scope, golden)[len(log_probs) :]]
        )
    elif is_own and (end := _unseen_end(scope, match)):
        tokens, log_probs = [*tokens, end[1]], np.append(log_probs, end[0])
        is_own, drops_end = False, True
    if drops_end:
        total = None  # It may lack the end token, which the search counted.
    logits = scope.golden_logits(golden)
    rows = None if logits is None else logits[: aligned.compared + drops_end]
    return _beam(scope, tokens, log_probs, total, is_own, is_out_of_room), rows


def _unseen_end(scope: Scope, match: Match) -> tuple[float, int] | None:
    """The log-prob and id of its end token, where a beam stops inside one of the golden's."""
    aligned, step = match.aligned, match.aligned.shared
    if not aligned.stops_early or scope.is_out_of_room(aligned):
        return None
    rows = scope.golden_top_rows(scope.golden[aligned.golden_key])
    if rows is None or step >= len(rows) or scope.is_finished(aligned.tokens):
        return None
    entries = zip(rows.log_probs[step].tolist(), rows.tokens[step].tolist(), strict=True)
    # Of equal beams, each has the end token of the golden's that it is paired with.
    is_paired = match.key in scope.lookalikes and aligned.drops_end
    ends = aligned.golden_tokens[-1:] if is_paired else scope.end_ids
    ranked = sorted((entry for entry in entries if entry[1] in ends), reverse=True)
    return next(iter(ranked[aligned.end_rank :]), None)


def _golden_beam(scope: Scope, output: Output) -> tuple[Beam, Tensor | TopRows | None]:
    beam = _beam(
        scope, output.tokens, golden_log_probs_of(scope, output), output.cum_log_prob, True
    )
    return beam, scope.golden_logits(output)


def _beam(
    scope: Scope,
    tokens: list[int],
    log_probs: np.ndarray,
    total: float | None,
    is_own: bool,
    is_out_of_room: bool = False,
) -> Beam:
    scores, is_own_total, given = None, total is not None and not scope.forced_tokens, total
    if len(log_probs) == len(tokens) and np.isfinite(log_probs).all():
        scores = np.concatenate([[0], log_probs])
        scores[: len(scope.forced_tokens) + 1] = 0  # A search gives a forced token probability 1.
        scores = scores.cumsum()
        if is_own or not is_own_total:
            total, is_own_total = float(scores[-1]), is_own
    elif scope.forced_tokens:
        total = None  # It may count the forced tokens, which the other beams' totals leave out.
    if total is not None and not (
        np.isfinite(total) and (is_out_of_room or scope.is_finished(tokens))
    ):
        total = None
    is_ended = bool(tokens) and tokens[-1] in scope.end_ids
    if given is None and scores is not None:
        given = float(scores[-1])
    return Beam(tokens, is_ended, scores, is_own, total, is_own_total, given)


def _with_rivals(scope: Scope, found: list[tuple[Beam, Tensor | TopRows | None]]) -> list[Beam]:
    beams, width = [beam for beam, _ in found], scope.beam_width
    # The scores of each step's candidates, by the first beam that has their prefix and by token.
    candidates: dict[int, dict[tuple[int, int], float]] = defaultdict(dict)
    rows: list[list[_Row]] = []
    for number, (beam, logits) in enumerate(found):
        shared = [shared_prefix(beam.tokens, other.tokens) for other in beams[:number]]
        # An earlier beam has already given the candidates of the steps that it shares.
        first = max([len(scope.forced_tokens), *shared])
        rows.append(list(_rows(scope, beam, logits, first)))
        for row in rows[-1]:
            for token, score in row.rivals[:width]:
                candidates[row.step].setdefault((_parent(shared, row.step), token), score)
        for step in range(first, len(beam.tokens)):
            if (own := _running_score(beam, step)) is not None:
                candidates[step][_parent(shared, step), beam.tokens[step]] = own

    best_logits = {row.step: row.best_logit for own in rows for row in own}
    ranked = {
        step: sorted(((token, s) for (_, token), s in scores.items()), key=lambda c: -c[1])
        for step, scores in candidates.items()
    }
    measured = []
    for beam, own_rows in zip(beams, rows, strict=True):
        shortfalls = [
            Shortfall(step, best[width - 1][1] - own, best[0][0], best_logits.get(step, 0.0))
            for step, best in ranked.items()
            if len(best) > width and (own := _running_score(beam, step)) is not None
        ]
        # Engines differ on when an end token counts, but all want it near the top of its row.
        for row in own_rows[-1:] if beam.is_ended and beam.scores is not None else ():
            if row.step == len(beam.tokens) - 1 and len(row.rivals) == 2 * width:
                gap = row.rivals[-1][1] - row.score
                shortfalls.append(Shortfall(row.step, gap, row.rivals[0][0], row.best_logit))
        shortfalls = sorted(each for each in shortfalls if each.gap > 0)
        endings = [ending for row in own_rows for ending in _ending(beams, beam, row)]
        detours = [
            Shortfall(row.step, row.best[1], row.best[0], row.best_logit) for row in own_rows
        ]
        measured.append(beam._replace(shortfalls=shortfalls, endings=endings, detours=detours))
    return measured


def _running_score(beam: Beam, step: int) -> float | None:
    """Its score after this step, if it was then still running."""
    if beam.scores is None or step >= len(beam.tokens) - beam.is_ended:
        return None
    return float(beam.scores[step + 1])


def _ending(beams: list[Beam], parent: Beam, row: _Row) -> Iterator[Ending]:
    running = [score for beam in beams if (score := _running_score(beam, row.step)) is not None]
    # Better candidates that end at the same step may rightly have crowded this one out.
    is_crowded = any(beam.is_ended and len(beam.tokens) == row.step + 1 for beam in beams)
    for token, score in row.ends if running and not is_crowded else ():
        if score > min(running):
            beam = Beam([*parent.tokens[: row.step], token], True, None, False, score, False, score)
            yield Ending(beam, score - min(running), row.best_logit)


def _parent(shared: list[int], step: int) -> int:
    """The first beam that has the same tokens before `step`, given each earlier beam's overlap."""
    return next((number for number, count in enumerate(shared) if count >= step), len(shared))


def _rows(scope: Scope, beam: Beam, logits: Tensor | TopRows | None, first: int) -> Iterator[_Row]:
    """A candidate scores the beam's own score, plus the difference between their logits."""
    if logits is None or beam.scores is None:
        return
    ends, most = scope.end_ids, 2 * scope.beam_width
    for step, (ids, row) in enumerate(_known_logits(logits[first:]), first):
        own, best = row[ids == beam.tokens[step]], float(row.max(initial=-np.inf))
        if len(own) and math.isfinite(best):
            score, count = float(beam.scores[step + 1]), min(most + len(ends), len(row))
            offset = score - max(float(own[0]), best - _MASKED_GAP)
            tops = np.argpartition(row, -count)[-count:]
            scored = [(int(ids[n]), float(row[n]) + offset) for n in tops[np.argsort(-row[tops])]]
            rivals = [each for each in scored if each[0] not in ends][:most]
            endings = [each for each in scored if each[0] in ends][:1]
            yield _Row(step, best, (scored[0][0], scored[0][1] - score), score, rivals, endings)


def _known_logits(logits: Tensor | TopRows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each row's tokens and their logits. An engine's own golden may list only the best."""
    if isinstance(logits, TopRows) and not logits.shape[1]:
        for ids, row in zip(logits.tokens, logits.log_probs, strict=True):
            yield ids[ids != NO_TOKEN], row[ids != NO_TOKEN]
    else:
        ids = np.arange(logits.shape[1])
        yield from ((ids, row) for _, rows in host_rows(logits) for row in rows)
