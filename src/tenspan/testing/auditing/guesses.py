"""Explaining errors that have no pattern, by giving the reference a fault and seeing them go."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenspan.testing.auditing.subject import Subject
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.reference.batches import batch_logits

_REQUESTS = 2
_FACTORS = (0.01, 0.1, 0.5, 2.0, 10.0, 100.0)
_REFINEMENTS = (2.0, 1.4, 1.2)
_PROMISING, _EXPLAINED = 0.9, 0.5  # The share of the error that a guess leaves.


def guessed_cause(subject: Subject, exchanges: Sequence[Exchange]) -> str | None:
    sample = sorted(exchanges, key=lambda exchange: exchange.last_position)[-_REQUESTS:]
    if not all(any(exchange.reply.top_log_probs or ()) for exchange in sample):
        return None
    before = _error(subject, sample)
    guesses = [*_start_tokens(subject, sample), *_rope_base(subject, sample, before)]
    after, cause = min(guesses, default=(before, None))
    return f"every step is off, as if {cause}" if after < _EXPLAINED * before else None


def _start_tokens(subject: Subject, sample: list[Exchange]) -> Iterator[tuple[float, str]]:
    for start in subject.ids_of("bos")[:1]:
        has_it = all(exchange.reply.prompt[0] == start for exchange in sample)
        added = f"the start token {subject.token(start)} were {'doubled' if has_it else 'added'}"
        if subject.reference.fits(sample[-1].reply.prompt, len(sample[-1].reply.tokens) + 1):
            yield _error(subject, sample, lambda prompt, start=start: [start, *prompt]), added
        if has_it:
            yield _error(subject, sample, lambda prompt: prompt[1:]), "the start token were removed"


def _rope_base(
    subject: Subject, sample: list[Exchange], before: float
) -> Iterator[tuple[float, str]]:
    from tenspan.testing.reference.planting import has_rope, scaled_rope_base

    if not has_rope(model := subject.reference.module):
        return

    def tried(factor: float) -> tuple[float, float]:
        return _error(subject, sample, arithmetic=scaled_rope_base(model, factor)), factor

    best = min(map(tried, _FACTORS))
    for step in _REFINEMENTS if best[0] < _PROMISING * before else ():
        best = min(best, tried(best[1] / step), tried(best[1] * step))
    size = f"{max(best[1], 1 / best[1]):.2g} times too {'low' if best[1] < 1 else 'high'}"
    yield best[0], f"the rope base were about {size}"


def _error(
    subject: Subject,
    sample: list[Exchange],
    change: Callable[..., list[int]] = list,
    arithmetic: contextlib.AbstractContextManager[Any] | None = None,
) -> float:
    """The median over the steps of the root mean square error of the listed log-probs."""
    sequences = [(change(each.reply.prompt), each.reply.tokens) for each in sample]
    logits = batch_logits(subject.reference, sequences, arithmetic or contextlib.nullcontext())
    sizes = []
    for exchange, (_, rows) in zip(sample, logits, strict=True):
        expected = rows.log_softmax(-1).cpu().numpy()
        for row, top in zip(expected, exchange.reply.top_log_probs or (), strict=False):
            if errors := [value - row[token] for token, value in top.items() if token < len(row)]:
                sizes.append(math.hypot(*errors) / math.sqrt(len(errors)))
    return float(np.median(sizes))
