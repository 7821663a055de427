"""Summing how likely a sampled run's tokens are, under the distributions that they came from."""

import collections
import itertools
import math
import statistics
from collections.abc import Callable, Iterable

import numpy as np

from tenspan.testing.runs import Key
from tenspan.testing.softmax import log_softmax, log_sum_exp
from tenspan.testing.verification.distributions import Distribution, golden_distributions
from tenspan.testing.verification.measurement import Match, Method
from tenspan.testing.verification.own_distributions import OWN_NOISE, own_distributions
from tenspan.testing.verification.penalties import PenaltyEvidence
from tenspan.testing.verification.scope import Scope
from tenspan.testing.verification.seeds import SeedEvidence
from tenspan.testing.verification.tallies import (
    MOST_WARMING,
    NO_RANK,
    USUAL_CUTS,
    USUAL_MIN_P,
    USUAL_TOP_K,
    USUAL_TOP_P,
    Count,
    Draws,
    Excluded,
    Moments,
    Sight,
)
from tenspan.testing.verification.unnormalised import fallback_evidence, no_evidence, offset_by_id

_NORMAL = statistics.NormalDist()
_SEED = 0x7E45_9A11  # It must not be a seed that the engine under test is likely to use.
_TINY = 1e-12
_RARE_OVER_ALLOWED = 4.0
# Other experts may explain a draw with less than this chance, at this share of the steps.
_UNLIKELY, _FLIPPED_SHARE = 1e-3, 0.1
# Rounding, and the rough tail of a compact golden, leave at least such a share of a tail's chance.
_TAIL_SHARES = 0.5, 0.9
_TAIL_SIGMAS = 2.0  # About the coldness that a token at the end of a cut lacks.
_GUMBEL_DEVIATION = math.pi / math.sqrt(6)


def measure_draws(scope: Scope, matches: list[Match], method: Method) -> dict[Key, Draws]:
    """By the golden's values."""
    return _measured(scope, matches, lambda match: golden_distributions(scope, match, method))


def measure_own_draws(scope: Scope, matches: list[Match], method: Method) -> dict[Key, Draws]:
    """By the run's own values, unless the golden's are at least as near to what it drew from."""
    noise = (method.leeway * match.noise.max(initial=0) + match.flip for match in matches)
    fixed = (method.rounding * match.factors.max(initial=0) for match in matches)
    if max(fixed if method.precision is None else noise, default=0) <= OWN_NOISE:
        return {}
    return _measured(scope, matches, lambda match: own_distributions(scope, match))


def _measured(
    scope: Scope, matches: list[Match], source: Callable[[Match], Iterable[Distribution]]
) -> dict[Key, Draws]:
    random, found = np.random.default_rng(_SEED), {}
    visits: collections.Counter[int] = collections.Counter()
    for match in matches:
        tally, contexts = _Tally(scope, match), match.aligned.contexts()
        for each in source(match):
            context = contexts[len(match.aligned.prompt) + each.step]
            tally.add(each, visits[context], random.random())
            visits[context] += 1
        found[match.key] = tally.draws()
    return found


class _Tally:
    """The sums of one output."""

    def __init__(self, scope: Scope, match: Match) -> None:
        self._scope, self._tokens = scope, match.aligned.drawn_tokens
        self._log_probs, self._tails = np.zeros(len(self._tokens)), np.ones(len(self._tokens))
        self._ceilings = np.zeros(len(self._tokens))
        self._is_lesser = np.zeros(len(self._tokens), bool)
        self._sights: dict[int, Sight] = {}
        self._stated, self._warm = np.zeros((2, len(Moments._fields)))
        self._lesser, self._last, self._first, self._strays = np.zeros((4, len(Count._fields)))
        self._unlisted, self._coldnesses = np.zeros(2), np.zeros((len(self._tokens), 2))
        self._unlikely = np.zeros((len(USUAL_CUTS), len(Count._fields)))
        self._penalties = PenaltyEvidence(match.aligned.prompt, self._tokens)
        self._fallback, self._by_id = no_evidence(), np.zeros((2, len(self._tokens)))
        self._excluded: list[Excluded] = []
        self._seeds, self._ends = SeedEvidence(len(self._tokens)), 0
        self._unended, self._end_chances = np.zeros((2, len(self._tokens)))
        self._flips_left = math.ceil(_FLIPPED_SHARE * len(self._tokens))

    def draws(self) -> Draws:
        return Draws(
            self._log_probs,
            self._tails,
            self._coldnesses,
            self._sights,
            self._excluded,
            self._ends,
            self._unended,
            self._end_chances,
            self._ceilings,
            self._is_lesser,
            next((n for n, token in enumerate(self._tokens) if token in self._scope.end_ids), None),
            Moments(*self._stated.tolist()),
            Moments(*self._warm.tolist()),
            Count(*self._lesser.tolist()),
            Count(*self._last.tolist()),
            Count(*self._first.tolist()),
            Count(*self._strays.tolist()),
            Count(*self._unlisted.tolist()),
            tuple(itertools.starmap(Count, self._unlikely.tolist())),
            self._seeds.log_ratios,
            self._seeds.shares,
            self._penalties.on_tokens.ravel(),
            self._penalties.on_ngrams,
            self._penalties.of_bans,
            *self._fallback,
            *self._by_id,
        )

    def add(self, found: Distribution, copies: int, point: float) -> None:
        """So many earlier samples had this context, and so the same rounding errors."""
        self._excluded += filter(None, [found.excluded])
        # Noise that is added to the logits acts on the draws as a higher temperature does.
        warming = math.hypot(1, found.blur / _GUMBEL_DEVIATION)
        self._add_ceiling(found, warming)
        if copies:
            found = found.sure_part()
        else:
            self._strays += found.strays.drawn
            self._unlisted += found.strays.unlisted
        places = np.flatnonzero(found.ids == self._tokens[found.step]).tolist()
        is_near = warming < MOST_WARMING and not found.flip
        is_new = len(found.ids) > 0 and (is_near or not copies)
        self._sights[found.step] = Sight(
            warming,
            len(found.ids) * is_new * len(places),
            NO_RANK if copies else found.strays.rank,
            found.strays.fatal_rank,
        )
        if is_new:
            self._count(found, found.scaled[places].max(initial=-np.inf), copies)
        for place in places:
            self._add_draw(found, place, point, warming, copies if is_new else None)
            if is_near:
                self._by_id[:, found.step] = offset_by_id(found, place)
            if found.is_cut and is_near and not copies:
                self._fallback += fallback_evidence(found, place)

    def _add_ceiling(self, found: Distribution, warming: float) -> None:
        self._is_lesser[found.step] = found.excluded is not None
        for place in np.flatnonzero(is_drawn := found.ids == self._tokens[found.step]):
            rivals = found.scaled[is_drawn | (found.scaled > found.sure_above)]
            share = min(float(found.scaled[place] - log_sum_exp(rivals)), 0)
            self._ceilings[found.step] = _greatest_log_prob(share, found.blur, warming)
            self._is_lesser[found.step] = place != found.scaled.argmax()

    def _count(self, found: Distribution, drawn: float, copies: int) -> None:
        scaled, probs = found.scaled, np.exp(log_softmax(found.scaled))
        # An error that many samples share does not average out.
        share = math.exp(-2 * found.blur) if copies else 1.0
        lesser = drawn < scaled.max(), share * (probs @ (scaled < scaled.max()))
        self._lesser += lesser
        if found.step == len(self._scope.forced_tokens):
            self._first += lesser
        share *= np.clip(math.exp(-found.blur / 2), *_TAIL_SHARES)
        bounds, chances = _usual_bounds(scaled, probs), share * probs * (1 - found.drops)
        self._unlikely += [(drawn < bound, chances @ (scaled < bound)) for bound in bounds]
        if found.is_cut:
            self._last += drawn <= scaled.min(), probs @ (scaled == scaled.min())

    def _add_draw(
        self, found: Distribution, place: int, point: float, warming: float, copies: int | None
    ) -> None:
        """`copies` is None if the draw must stay out of the sums."""
        log_probs, warm = log_softmax(found.scaled), log_softmax(found.scaled / warming)
        is_end = np.isin(found.ids, self._scope.end_ids)
        shared = (copies or 0) * found.blur**2 / 2
        moments, tail = _moments(warm, place, point, is_end, shared, 0.0)
        if copies is not None:
            stated, _ = _moments(log_probs, place, point, is_end, shared, found.drops)
            self._stated += stated
            self._coldnesses[found.step] = stated.coldness, stated.coldness_variance
        if tail < _UNLIKELY and self._excuses_as_flip(found, place):
            return
        self._tails[found.step] = tail
        self._log_probs[found.step] = _greatest_log_prob(log_probs[place], found.blur, warming)
        if is_end.any():
            ends = min(float(log_sum_exp(log_probs[is_end])), -_TINY)
            self._end_chances[found.step] = math.exp(_greatest_log_prob(ends, found.blur, warming))
        if copies is not None:
            self._warm += moments
            self._ends += int(is_end[place])
            if is_end.any() and not is_end[place]:
                goes_on = min(float(log_sum_exp(log_probs[~is_end])), -_TINY)
                self._unended[found.step] = -_greatest_log_prob(goes_on, found.blur, warming)
            self._add_penalties(found, log_probs, warm, warming)
        if warming < MOST_WARMING:
            self._seeds.add(found.step, found.ids, np.exp(log_probs), place, found.knows_ids)

    def _excuses_as_flip(self, found: Distribution, place: int) -> bool:
        is_excused = self._flips_left > 0 and found.scaled.max() - found.scaled[place] < found.flip
        self._flips_left -= is_excused
        return bool(is_excused)

    def _add_penalties(
        self, found: Distribution, log_probs: np.ndarray, warm: np.ndarray, warming: float
    ) -> None:
        best = found.best_places()
        ids, probs = found.ids[best], np.exp(log_probs[best])
        self._penalties.add_tokens(found.step, ids, probs, np.exp(warm[best]))
        stays = 1 - np.broadcast_to(found.drops, found.ids.shape)[best]
        shrinkage = math.exp(-_rare_error(found.blur, warming) - found.flip)
        self._penalties.add_bans(found.step, ids, probs * stays, shrinkage)


def _rare_error(blur: float, warming: float) -> float:
    """Near a temperature of 0, even a rare error decides every sample in the same way."""
    return blur * min(warming, _RARE_OVER_ALLOWED)


def _greatest_log_prob(log_prob: float, blur: float, warming: float) -> float:
    with np.errstate(divide="ignore"):
        others = np.log1p(-np.exp(log_prob)) - _rare_error(blur, warming)
    return float(log_prob - np.logaddexp(log_prob, others))


def _usual_bounds(scaled: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """The least logit that each usual cut keeps."""
    ranked, masses = np.sort(scaled), np.cumsum(np.sort(probs))
    by_rank = np.maximum(len(ranked) - np.array(USUAL_TOP_K), 0)
    by_mass = np.searchsorted(masses, 1 - np.array(USUAL_TOP_P), "right")
    return np.concatenate([ranked[by_rank], ranked[by_mass], ranked[-1] + np.log(USUAL_MIN_P)])


def _moments(
    log_probs: np.ndarray,
    place: int,
    point: float,
    is_end: np.ndarray,
    shared: float,
    drops: np.ndarray | float,
) -> tuple[Moments, float]:
    """One draw's part of the sums, and the chance of a token that is no likelier.

    `shared` is the variance of a logit's error, twice for each earlier draw with the same errors.
    `drops` is as in `Distribution`.
    """
    probs, own = np.exp(log_probs), log_probs[place]
    mean = probs @ log_probs
    centred = log_probs - mean
    squares = probs * centred * centred
    below, tied = probs @ (log_probs < own), probs @ (log_probs == own)
    # A random point within the token's share makes the quantile of a correct draw uniform.
    quantile = min(max(below + tied * point, _TINY), 1 - _TINY)
    weight = 1 - probs.max()  # A row with only one likely token says nothing.
    lost = drops * np.where(centred < 0, probs / (1 - np.minimum(probs, 0.5)), 0)
    coldness = weight * (_NORMAL.inv_cdf(quantile) - _TAIL_SIGMAS * lost.sum())
    variance, spread = squares.sum() + shared * (squares @ probs), 1 + shared * probs.max()
    found = own, mean, variance, squares @ centred, coldness, spread * weight**2, probs @ is_end
    return Moments(*found, -lost @ centred), below + tied
