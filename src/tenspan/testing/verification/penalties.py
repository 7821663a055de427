"""Evidence that a sampler avoids some tokens, although the model's own values do not.

Each figure is the log of how much likelier a penalty or a ban makes an output's draws.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

NGRAM_SIZES = range(2, 7)
_PENALTIES = np.array([0.5, 1, 2, 4, 8])  # Each is taken from a logit after the temperature.
_SOURCES = 3  # Engines look for repeats in the output, in the prompt, or in both.
_LEAST_CHANCE = 0.01  # Rarer tokens would add little but memory.
_MOST_CHANCE = 1 - 1e-3  # One unlucky draw must not prove a ban.


class PenaltyEvidence:
    """The sums of one output. Each step gives the ids of its best tokens."""

    def __init__(self, prompt: list[int], tokens: list[int]) -> None:
        self._all, self._start = np.array(prompt + tokens, np.int64), len(prompt)
        self.on_tokens = np.zeros((2, len(_PENALTIES)))  # Without the prompt's, and with them.
        self.on_ngrams = np.zeros((len(NGRAM_SIZES), _SOURCES, len(_PENALTIES)))
        self.of_bans: dict[tuple[int, int], float] = {}  # By token and step.

    def add_tokens(self, step: int, ids: np.ndarray, *views: np.ndarray) -> None:
        """Each view has the probabilities of `ids` under one allowance for rounding."""
        end = self._start + step
        for evidence, start in zip(self.on_tokens, (self._start, 0), strict=True):
            is_seen = np.isin(ids, self._all[start:end])
            chance = min(1, *(probs[is_seen].sum() for probs in views))
            evidence += _log_ratios(chance, self._all[end] in ids[is_seen])

    def add_bans(self, step: int, ids: np.ndarray, probs: np.ndarray, shrinkage: float) -> None:
        """Rounding may multiply any odds by `shrinkage`, and at each turn of a loop alike."""
        end = self._start + step
        for evidence, places in zip(self.on_ngrams, _continuations(self._all[:end]), strict=False):
            sources = places[places >= self._start], places[places < self._start], places
            for own, source in zip(evidence, sources, strict=True):
                is_repeat = np.isin(ids, self._all[source])
                chance = float(_shrunk(probs[is_repeat].sum(), shrinkage))
                own += _log_ratios(chance, self._all[end] in ids[is_repeat])
        chances = _shrunk(probs, shrinkage)
        for place in np.flatnonzero(chances > _LEAST_CHANCE):
            self.of_bans[int(ids[place]), step] = -math.log1p(-chances[place])


def _continuations(tokens: np.ndarray) -> Iterator[np.ndarray]:
    """For each size of n-gram, the places of the tokens that would complete a repeat of one."""
    places = np.arange(len(tokens))
    for size in NGRAM_SIZES:
        places = places[places >= size - 1]
        if len(places):
            places = places[tokens[places - size + 1] == tokens[1 - size]]
        if not len(places):
            return
        yield places


def longest_repeat(tokens: list[int]) -> int:
    """The greatest size of an n-gram that occurs twice, among those that are tested, or else 1."""

    def has_repeat(size: int) -> bool:
        ngrams = list(zip(*(tokens[shift:] for shift in range(size)), strict=False))
        return len(set(ngrams)) < len(ngrams)

    return max(itertools.takewhile(has_repeat, NGRAM_SIZES), default=1)


def _shrunk(probs: np.ndarray, shrinkage: float) -> np.ndarray:
    probs = np.minimum(probs, _MOST_CHANCE)
    return np.asarray(probs * shrinkage / (probs * shrinkage + 1 - probs))


def _log_ratios(chance: float, is_hit: bool) -> np.ndarray:
    """For each penalty on tokens that have this chance together."""
    return np.asarray(-_PENALTIES * is_hit - np.log1p(chance * np.expm1(-_PENALTIES)))
