"""What is counted of a sampled output's draws, beside what their distributions predict."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np


class Excluded(NamedTuple):
    """A sampled token that the run's settings give no chance, according to the golden's logits."""

    step: int
    gap: float  # How far the logits would have to move to admit it.
    best_logit: float


class Moments(NamedTuple):
    """The summed log-prob of some draws, and what their distribution predicts."""

    total: float
    mean: float
    variance: float
    third_moment: float
    # For a correct sampler, coldness is normal with mean 0. It is positive for too likely tokens.
    coldness: float
    coldness_variance: float
    expected_ends: float
    # Rounding that shuts unlikely tokens out of the cut may add this much to the total.
    cut_bias: float

    @staticmethod
    def summed(parts: Iterable["Moments"]) -> "Moments":
        return Moments(*np.sum([[0.0] * len(Moments._fields), *parts], 0).tolist())

    @property
    def sigmas(self) -> float:
        """How many standard deviations the total lies above its expectation."""
        # Tokens that all tie leave only the sum's own rounding.
        return (self.total - self.mean) / math.sqrt(self.variance) if self.variance > 1e-12 else 0.0


# Beyond this factor on the temperature, rounding that repeats in a loop looks like a fixed seed.
MOST_WARMING = 1.1
# Engines apply these by default, and may leave one on.
USUAL_TOP_K, USUAL_TOP_P, USUAL_MIN_P = (10, 20, 40, 50), (0.9, 0.95, 0.98), (0.02, 0.05, 0.1)
USUAL_CUTS = (
    *(f"top_k={k}" for k in USUAL_TOP_K),
    *(f"top_p={p}" for p in USUAL_TOP_P),
    *(f"min_p={p}" for p in USUAL_MIN_P),
)


class Count(NamedTuple):
    """How many draws were of some kind, and how many should have been."""

    actual: float
    expected: float

    @staticmethod
    def summed(parts: Iterable["Count"]) -> "Count":
        return Count(*np.sum([(0.0, 0.0), *parts], 0).tolist())


NO_RANK = 2**31  # No token has it.


class Sight(NamedTuple):
    """What the tests can see at one step. The best token has rank 0."""

    warming: float  # The factor on the temperature that rounding may amount to.
    summed: int  # The draw is in the moments, as one of so many tokens, unless this is 0.
    stray_rank: int  # A correct sampler seldom draws from this rank on.
    fatal_rank: int  # And from this one on it never does.


class Draws(NamedTuple):
    """One sampled output, under the run's temperature, top_k and top_p."""

    log_probs: np.ndarray  # The greatest that rounding could give each drawn token.
    tails: np.ndarray  # The chance of drawing a token that is no likelier than the drawn one.
    coldnesses: np.ndarray  # Each step's `Moments.coldness` and its variance, or two zeros.
    sights: dict[int, Sight]  # By step.
    excluded: list[Excluded]
    ends: int  # How many of the draws in the moments are end tokens.
    unended: np.ndarray  # For each step, the least surprise of its token not being an end token.
    end_chances: np.ndarray  # For each step, the greatest chance that it draws an end token.
    ceilings: np.ndarray  # As `log_probs`, if rounding also drops the others near the cut.
    is_lesser: np.ndarray  # Whether each token is known not to be the best.
    end_step: int | None  # That of the end token, if one was drawn.
    stated: Moments
    warm: Moments  # At the higher temperature that the engine's rounding may amount to.
    lesser: Count  # Of tokens other than the best.
    last: Count  # Of the last token that top_k and top_p keep, or of one beyond it.
    first_lesser: Count  # As `lesser`, of the first draw alone.
    strays: Count  # Of the draws that `Sight.stray_rank` describes. It expects the most possible.
    unlisted: Count  # Of draws below a step's `top_log_probs`. It expects the fewest possible.
    unlikely: tuple[Count, ...]  # Of the tokens that each usual cut would remove, at the fewest.
    seed_evidence: np.ndarray  # As in `SeedEvidence.log_ratios`.
    shares: np.ndarray  # As in `SeedEvidence.shares`.
    penalty_evidence: np.ndarray  # The log-likelihood ratios of several penalties on repeats.
    ngram_evidence: np.ndarray  # As in `PenaltyEvidence.on_ngrams`.
    ban_evidence: Mapping[tuple[int, int], float]  # As in `PenaltyEvidence.of_bans`.
    fallback_evidence: np.ndarray  # Those of one token that gets what the cut removes.
    fallback_power: np.ndarray  # Their means under those faults.
    id_offsets: np.ndarray  # These two are by step, as `offset_by_id` gives them.
    id_powers: np.ndarray
