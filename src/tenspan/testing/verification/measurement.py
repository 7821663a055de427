"""What measuring gives. It is data only: the rules decide what fails."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.testing.precisions import Precision
from tenspan.testing.runs import Key, RequestId
from tenspan.testing.verification.batches import FACTOR_WITHOUT_LOGITS, LineFit
from tenspan.testing.verification.entries import OddEntry, Omission
from tenspan.testing.verification.noise import Noise
from tenspan.testing.verification.scope import NO_VALUES, Alignment, Scope
from tenspan.testing.verification.seeds import share_noise, share_numbers, share_points
from tenspan.testing.verification.stops import Stops
from tenspan.testing.verification.tallies import Draws, Moments

LogitsField = Literal["logits", "context_logits", "top_log_probs"]

LEADING_TOKENS = 8  # An output is recognised by this many.

_PERCENTILES = (50, 90, 99)
_DISTINCTIVE_VARIETY = 5


class Method(NamedTuple):
    """What a rule needs measured."""

    compares_values: bool = True
    nearest_beam: bool = False  # Pair a beam with the most similar golden beam, whatever its rank.
    tolerance: Tolerance | None = None  # Count the logits that lie outside this.
    precision: Precision | None = None  # Measure the errors beside those of its twins.
    lift: float = 0.0  # As `Match.most_lift`, for each token of the vocabulary.
    rounding: float = 0.0  # The typical error of a logit, before the factor, if there is no twin.
    sums_in_half: bool = False  # Attention adds up its values in float16, which the twins do not.
    noise_factors: tuple[tuple[RequestId, float], ...] = ()  # They multiply these requests' noise.
    leeway: float = 1.0  # An engine may be so many times noisier than the usual limit allows.


class Margin(NamedTuple):
    """The best token of a row of logits, and how far below it the chosen token lies."""

    best: int
    gap: float


class Implied(NamedTuple):
    """What a row says of the log-prob of a token from a divergence on."""

    step: int
    log_prob: float
    source: str  # The row, in words.


class RowErrors(NamedTuple):
    """What was measured of one field of logits. The arrays describe the compared rows."""

    field: LogitsField
    first_step: int
    kl: np.ndarray  # As in `Rows`.
    mismatches: np.ndarray
    masked: int  # Tokens masked on one side only, in the first row that has any.
    first_mismatch: tuple[int, float, float] | None  # A token, and its expected and actual value.
    # The first row of the "run" or the "golden" that is no distribution, and its step, among the
    # rows that had nothing to be compared with.
    invalid_rows: Sequence[tuple[str, int]]
    widths: tuple[int, int] | None  # The golden's and the run's, if they differ.


class NoiseRatios(NamedTuple):
    """One field's error at each compared step, over that step's noise."""

    field: str
    first_step: int
    ratios: np.ndarray
    limits: np.ndarray  # Of those ratios, under the default tolerance.


class Match(NamedTuple):
    """What was measured of one output. It holds no logits, so a report may keep it."""

    aligned: Alignment
    # If the output stops before the golden's, these two also cover the step that it lacks, where
    # the margin is that of the best end token.
    factors: np.ndarray  # One for each compared step.
    margins: dict[int, Margin]  # By step, in the golden's logits.
    log_probs: np.ndarray  # All of the run's.
    golden_log_probs: np.ndarray  # Those of the shared tokens, if they are compared.
    cum_log_prob: float | None
    golden_cum_log_prob: float | None  # It is None unless it is compared.
    logits: RowErrors
    context: Sequence[RowErrors]  # A request's are kept with its first beam.
    vocab_size: int | None
    # The first step of a greedy run whose token is not the best of the run's own logits.
    lesser_choice: tuple[int, Margin] | None
    leading_tops: Sequence[int]  # The best tokens of the run's first rows, unless it chose those.
    implied: Sequence[Implied]
    top: RowErrors | None  # Of `top_log_probs`, whose KL leaves out the other tokens.
    odd_entry: OddEntry | None
    omissions: Sequence[Omission]
    shows_choices: bool  # The run's own values tell whether each token was their best.
    most_lift: float  # A softmax that loses its smallest terms may add this much to a log-prob.
    own_log_probs: np.ndarray  # Its log-probs, or those of its logits where a sum needs them.
    noise: np.ndarray = NO_VALUES  # For each of the golden's steps, if the method has a precision.
    rivals: np.ndarray = NO_VALUES  # This and the next are as in `Noise`.
    flip: float = 0.0
    noise_ratios: Sequence[NoiseRatios] = ()

    @property
    def key(self) -> Key:
        return self.aligned.key

    def factor(self, step: int) -> float:
        """The last compared step stands for those after it."""
        if not len(self.factors):
            return FACTOR_WITHOUT_LOGITS
        return float(self.factors[min(step, len(self.factors) - 1)])

    @property
    def has_rows(self) -> bool:
        """Whether logits or `top_log_probs` of its new tokens were compared."""
        return self.top is not None or len(self.logits.kl) > 0

    @property
    def row_errors(self) -> list[RowErrors]:
        return [*self.context, self.logits, *filter(None, [self.top])]

    @property
    def compared_log_probs(self) -> np.ndarray:
        return self.log_probs[: len(self.golden_log_probs)]

    @property
    def lifts(self) -> np.ndarray:
        """The part of each compared log-prob's error that its softmax may have added."""
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(self.compared_log_probs - self.golden_log_probs)
        return np.asarray(np.clip(errors, 0, self.most_lift))

    @property
    def log_prob_errors(self) -> np.ndarray:
        return joined_log_prob_errors([self])


class Summary(NamedTuple):
    """Of some errors. `largest` is NaN if any of them is, and None if there are none."""

    size: int
    total: float
    largest: float | None

    @staticmethod
    def of(pieces: Iterable[np.ndarray]) -> "Summary":
        size, total, largest = 0, 0.0, -math.inf
        for piece in pieces:
            size, total = size + len(piece), total + float(piece.sum())
            largest = float(piece.max(initial=largest))
        return Summary(size, total, largest if size else None)

    @property
    def mean(self) -> float | None:
        return self.total / self.size if self.size else None

    def is_within(self, limit: float = math.inf) -> bool:
        """Whether every error is finite, and at most `limit`."""
        return self.largest is None or (math.isfinite(self.largest) and self.largest <= limit)


class Shortfall(NamedTuple):
    """A step at which a beam scores below some other candidate."""

    step: int
    gap: float
    rival: int  # The token of the step's best candidate.
    best_logit: float


class Beam(NamedTuple):
    """A final beam of a search. Scores that the run does not give come from the golden."""

    tokens: list[int]  # With the end token, if the golden shows one that the run left out.
    is_ended: bool
    scores: np.ndarray | None  # The summed log-prob at each length, from 0 on.
    has_own_scores: bool
    total: float | None  # It is None for a beam that stops for no known reason.
    has_own_total: bool
    rough_total: float | None  # It may lack an end token, or the beam may be cut short.
    shortfalls: Sequence[Shortfall] = ()  # Below the last candidate that the search had room for.
    endings: Sequence["Ending"] = ()
    detours: Sequence[Shortfall] = ()  # The steps at which greedy decoding would choose otherwise.


class Ending(NamedTuple):
    """A start of a beam with an end token after it, which the search did not return."""

    beam: Beam
    lead: float  # How much better it scored than a beam that the search kept at that step.
    best_logit: float


class Search(NamedTuple):
    """One request's beam search."""

    matches: list[Match]
    beams: list[Beam]  # One for each match.
    golden_beams: list[Beam]  # A scored golden has none of its own.


class Slack(Protocol):
    """What the checks of sampling and search need to know of a rule."""

    def allowed_gap(self, match: Match, step: int, best_logit: float) -> float: ...

    def allowed_sum_error(self, match: Match, total: float) -> float: ...


@dataclass(frozen=True)
class Measurement:
    scope: Scope
    method: Method
    matches: list[Match]
    # These three are over the whole run, and divided by the factors.
    margins: Summary
    log_prob_errors: Summary
    kl: Summary
    generated_fit: LineFit
    context_fit: LineFit
    log_prob_range: tuple[float, float]  # The run's least and greatest, or NaN if it has one.
    # It is false if the golden's own tokens show that a token need not be the best of its row.
    golden_is_greedy: bool
    draws: dict[Key, Draws] | None  # It is None unless a sampled run's tokens were scored.
    own_draws: dict[Key, Draws]  # By the run's own values, where those may show more.
    searches: list[Search]
    noise: Noise | None

    @functools.cached_property
    def is_greedy(self) -> bool:
        """Whether each token is to be judged as the best of its row."""
        return self.scope.is_greedy and self.method.compares_values

    @functools.cached_property
    def is_bare_sample(self) -> bool:
        """Whether the draws of a sampled run are all that can be judged."""
        has_values = self.log_prob_errors.size or self.kl.size
        return self.draws is not None and not has_values

    @functools.cached_property
    def shares_seed(self) -> bool:
        """Whether the requests seem to draw with the same random numbers."""
        by_prompt = {tuple(match.aligned.prompt): match.key for match in self.matches}
        if len(by_prompt) < 2:
            return False  # Samples of one prompt would then be equal, which has its own test.
        for draws in filter(None, (self.draws, self.own_draws)):
            shares = [draws[key].shares for key in by_prompt.values()]
            coldnesses = [own.coldnesses for own in draws.values()]
            if share_numbers(coldnesses) or share_points(shares) or share_noise(shares):
                return True
        return False

    @functools.cached_property
    def stops(self) -> Stops:
        return Stops(self.scope, [match.aligned for match in self.matches])

    @property
    def compared_tokens(self) -> int:
        # An end token that was left out counts, but an empty output has compared nothing.
        aligned = (match.aligned for match in self.matches if match.aligned.tokens)
        return sum(each.compared + each.drops_end for each in aligned)

    @functools.cached_property
    def reach(self) -> int:
        """No position from this one on was compared."""
        aligned = (match.aligned for match in self.matches)
        ends = (self.scope.first_position(a) + a.compared + a.drops_end for a in aligned)
        return max(ends, default=0)

    @property
    def coverage(self) -> float:
        return min(self.compared_tokens / max(self.scope.golden_tokens, 1), 1.0)

    @property
    def slope(self) -> float | None:
        """Of the run's row-centred logits against the golden's.

        It is the worse of two fits, since a long prompt would hide a temperature on the new rows.
        """
        slopes = [
            sum(fit.covariance for fit in fits) / variance
            for fits in ((self.context_fit, self.generated_fit), (self.generated_fit,))
            if (variance := sum(fit.variance for fit in fits)) > 0
        ]
        return max(slopes, key=lambda slope: abs(slope - 1), default=None)

    @property
    def sampling_sigmas(self) -> float | None:
        """How many standard deviations the draws' summed log-prob lies above its expectation."""
        if self.draws is None:
            return None
        return Moments.summed(draws.stated for draws in self.draws.values()).sigmas

    def stats(self) -> dict[str, float | None]:
        """The whole run's metrics, with None where nothing was compared."""
        slope, rows = self.slope, len(self.generated_fit.slopes) + len(self.context_fit.slopes)
        same_tops = self.generated_fit.same_tops + self.context_fit.same_tops
        percentiles = [None] * len(_PERCENTILES)
        if self.kl.size:
            kl = joined(errors.kl for match in self.matches for errors in match.row_errors)
            found = np.percentile(kl, _PERCENTILES, method="higher", overwrite_input=True)
            percentiles = found.tolist()
        return {
            "margin": self.margins.largest,
            "max_log_prob": self.log_prob_errors.largest,
            "mean_log_prob": self.log_prob_errors.mean,
            "max_kl": self.kl.largest,
            "mean_kl": self.kl.mean,
            "scale": None if slope is None else abs(slope - 1),
            "top1_agreement": same_tops / rows if rows else None,
            **{f"kl_p{q}": value for q, value in zip(_PERCENTILES, percentiles, strict=True)},
            "sampling_sigmas": self.sampling_sigmas,
        }


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """One new float64 array."""
    return np.concatenate([np.empty(0), *parts])


def joined_log_prob_errors(matches: Sequence[Match]) -> np.ndarray:
    """Absolute, without the lifts, and divided by the factors."""
    errors = distance(
        joined(match.compared_log_probs for match in matches),
        joined(match.golden_log_probs for match in matches),
    )
    if any(match.most_lift for match in matches):
        errors -= joined(match.lifts for match in matches)
    errors /= joined(match.factors[: len(match.golden_log_probs)] for match in matches)
    return errors


def distance(actual: np.ndarray | float, expected: np.ndarray | float) -> np.ndarray:
    """|actual − expected|, which is zero for two equal infinities."""
    errors = np.zeros(np.shape(actual))
    np.subtract(actual, expected, out=errors, where=actual != expected)
    return np.abs(errors, out=errors)


def is_distinctive(tokens: Sequence[int]) -> bool:
    """Whether two requests are unlikely to give these tokens by chance, as they may give a loop."""
    return len(set(tokens)) >= _DISTINCTIVE_VARIETY
