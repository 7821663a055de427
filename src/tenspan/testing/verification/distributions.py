"""What each token of a sampled output was drawn from, according to the golden's logits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.runs import NEW_ROWS, TopRows
from tenspan.testing.softmax import host_rows, log_sum_exp
from tenspan.testing.verification.cuts import Cut
from tenspan.testing.verification.measurement import Match, Method
from tenspan.testing.verification.noise import (
    FAR,
    OUT_OF_REACH,
    TYPICAL_LIMIT,
    allowed_error,
    chance_of_error,
)
from tenspan.testing.verification.scope import Scope
from tenspan.testing.verification.tallies import NO_RANK, Count, Excluded

NOISE_ALLOWANCE = 2.0

_TAIL_ERROR = 0.2
_SMALL_TAIL = 0.03  # A compact golden does not know which tokens hold the rest of the probability.
_RIVALRY = 2.0  # A step's rivals widen its limit by up to about this much.


class Strays(NamedTuple):
    """Draws from far down a row. The ranks are as in `Sight`."""

    drawn: Count = Count(0, 0)
    rank: int = NO_RANK
    fatal_rank: int = NO_RANK
    unlisted: Count = Count(0, 0)  # As in `Draws`.


class Distribution(NamedTuple):
    """A draw that is one of `ids` must follow the softmax of `scaled`."""

    step: int
    ids: np.ndarray  # In ascending order.
    scaled: np.ndarray  # Their logits after the temperature.
    blur: float  # How large the errors of those may typically be.
    excluded: Excluded | None
    strays: Strays
    flip: float = 0.0  # How far other experts may move one of them.
    is_cut: bool = False  # The least of `scaled` is the last that top_k and top_p keep.
    sure_above: float = -math.inf  # Rounding may put the others beyond the cut.
    drops: np.ndarray | float = 0.0  # The chance of that, for each token.
    knows_ids: bool = True
    # The probability that both cuts remove, and that the last removes of what reaches it.
    cut_shares: tuple[float, float] = (0.0, 0.0)

    def best_places(self) -> np.ndarray:
        """A compact golden knows the ids of these tokens alone."""
        count = min(NEW_ROWS.entries, len(self.scaled))
        return np.sort(np.argpartition(self.scaled, -count)[-count:])

    def sure_part(self) -> "Distribution":
        is_sure = self.scaled > self.sure_above
        if is_sure.all():
            return self
        return self._replace(
            ids=self.ids[is_sure], scaled=self.scaled[is_sure], is_cut=False, drops=0.0
        )


def golden_rows(scope: Scope, match: Match) -> Iterator[tuple[int, np.ndarray]]:
    """The step and the logits of each draw."""
    logits = scope.golden_logits(scope.golden[match.aligned.golden_key])
    return valid_rows(scope, logits, match.aligned.drawn_tokens)


def golden_distributions(scope: Scope, match: Match, method: Method) -> Iterator[Distribution]:
    run, tokens, temperature = scope.run, match.aligned.drawn_tokens, scope.run.temperature
    is_compact = "logits" not in scope.golden[match.aligned.golden_key].fields
    for step, row in golden_rows(scope, match):
        scaled = row / np.float64(temperature)
        cut = Cut(scaled, run.top_k, run.top_p)
        is_kept = scaled >= cut.least
        kept, beyond = scaled[is_kept], scaled[~is_kept & (scaled > -np.inf)]
        # A compact golden knows the logits of its tail, and so of the cut, only roughly.
        is_rough = is_compact and len(kept) >= NEW_ROWS.entries
        has_twin = step < len(match.noise)
        noise = match.noise[step] if has_twin else method.rounding * match.factor(step)
        excluded, gap = None, 0.0
        if not is_kept[tokens[step]]:
            gap = float(cut.gaps_with_ties(scaled[[tokens[step]]])[0])
            excluded = Excluded(step, gap * temperature - _TAIL_ERROR * is_rough, float(row.max()))
        size = max(method.leeway * noise, match.flip, _TAIL_ERROR * is_rough) / temperature
        yield Distribution(
            step,
            np.flatnonzero(is_kept),
            kept,
            max(NOISE_ALLOWANCE, TYPICAL_LIMIT * method.leeway) * noise / temperature,
            excluded,
            _far_beyond(cut, kept, beyond, gap, size),
            flip=float(allowed_error(0, 2 * match.flip)) / temperature,
            is_cut=len(beyond) > 0 and kept.min() < kept.max() and not is_rough,
            sure_above=cut.sure_above(float(allowed_error(size, 0))),
            drops=_drops(cut, kept, size) if len(beyond) and size else 0.0,
            knows_ids=not is_rough or _tail_share(kept) < _SMALL_TAIL,
            cut_shares=cut.shares if len(beyond) else (0.0, 0.0),
        )


def _far_beyond(cut: Cut, kept: np.ndarray, beyond: np.ndarray, gap: float, size: float) -> Strays:
    """The draws that only an error of several times `size` lets past the cut."""
    if not len(beyond):
        return Strays(rank=len(kept), fatal_rank=len(kept))
    least, most = FAR * size, _RIVALRY * float(allowed_error(size, 0))
    gaps = cut.gaps_with_ties(beyond)
    is_far = (least < gaps) & (gaps < most)  # A larger gap fails by itself.
    # An error that lets a token in lifts it a little further.
    lifted = np.minimum(beyond[is_far] + gaps[is_far] + size - log_sum_exp(kept), 0)
    chance = float(chance_of_error(gaps[is_far] / size) @ np.exp(lifted))
    rank, fatal_rank = (len(kept) + int((gaps <= limit).sum()) for limit in (least, most))
    return Strays(Count(least < gap < most, min(chance, 1)), rank, fatal_rank)


def _drops(cut: Cut, kept: np.ndarray, size: float) -> np.ndarray:
    return chance_of_error(np.minimum(cut.margins(kept) / size, OUT_OF_REACH))


def _tail_share(kept: np.ndarray) -> float:
    return float(np.exp(np.sort(kept)[: -NEW_ROWS.entries] - log_sum_exp(kept)).sum())


def valid_rows(
    scope: Scope, logits: Tensor | TopRows | None, tokens: list[int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Other checks find the invalid rows and the tokens outside the vocabulary."""
    for place, rows in () if logits is None else host_rows(logits[: len(tokens)]):
        for step, row in enumerate(rows, place.start):
            is_drawn = step >= len(scope.forced_tokens) and 0 <= tokens[step] < len(row)
            if is_drawn and np.isfinite(row.max()):
                yield step, row
