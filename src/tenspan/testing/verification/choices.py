"""Counting the greedy tokens that lie well below the best, in outputs that hold no rows.

A cold sampler or a mild penalty picks many such tokens, and rounding could explain any one of them.
"""

from collections.abc import Iterator

import numpy as np

from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measurement import Measurement
from tenspan.testing.verification.noise import FAR, OUT_OF_REACH, chance_of_error
from tenspan.testing.verification.sampling import MAX_SURPRISE, count_surprise
from tenspan.testing.verification.strength import NO_VALUES_REMEDY
from tenspan.testing.verification.tallies import Count

_CAUSE = "tokens are not chosen greedily: a sampler, a penalty or a bias is left on"


def choice_failures(measured: Measurement, tolerance: float) -> Iterator[Failure]:
    if _surprise(count := _far_choices(measured, tolerance)) > MAX_SURPRISE:
        # Without values, wrong logits would choose such tokens too.
        cause = _CAUSE if measured.log_prob_errors.size else None
        yield Failure(
            "sampler",
            expected=count.expected,
            actual=count.actual,
            cause=cause,
            message=_say(count),
        )


def choice_doubts(measured: Measurement, tolerance: float) -> Iterator[str]:
    if _surprise(count := _far_choices(measured, tolerance)) > MAX_SURPRISE / 2:
        yield f"{_say(count)}, as if a sampler or a penalty were left on: {NO_VALUES_REMEDY}"


def _say(count: Count) -> str:
    return (
        f"{count.actual:.0f} tokens lie well below the model's best, where rounding explains "
        f"{count.expected:.1f}"
    )


def _surprise(count: Count) -> float:
    return count_surprise(*count) if count.actual > count.expected else 0.0


def _far_choices(measured: Measurement, tolerance: float) -> Count:
    """An output's own rows would show whether each token was their best."""
    if measured.noise is None or not measured.is_greedy:
        return Count(0, 0)
    steps = measured.noise.new
    chosen: dict[int, tuple[int, ...]] = {}
    expected: dict[int, float] = {}
    for part in steps.by_output:
        match, log_probs = measured.matches[steps.owners[part.start]], steps.rows.log_probs[part]
        if match.shows_choices:
            continue
        scales = tolerance * np.maximum(match.noise[: len(log_probs)], match.flip)
        gaps = (log_probs.max(1, keepdims=True) - log_probs) / scales[:, None]
        is_far = (gaps > FAR) & (gaps < OUT_OF_REACH)
        chances = (chance_of_error(np.where(is_far, gaps, 0)) * is_far).sum(1)
        contexts = steps.contexts[part].tolist()
        expected |= dict(zip(contexts, chances.tolist(), strict=True))
        chosen |= {
            contexts[step]: (best, *match.aligned.tokens[step : step + 1])
            for step, (best, gap) in match.margins.items()
            if step < len(scales) and gap > FAR * scales[step]
        }
    # Prompts of one template give the same two tokens the same error, which is evidence once.
    return Count(len(set(chosen.values())), sum(expected.values()))
