"""Whether the tests of a sampled run's draws would catch the usual faults of a sampler."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tenspan.testing.runs import Key
from tenspan.testing.softmax import log_softmax
from tenspan.testing.verification.cuts import Cut
from tenspan.testing.verification.distributions import golden_rows
from tenspan.testing.verification.measurement import Measurement
from tenspan.testing.verification.penalties import longest_repeat
from tenspan.testing.verification.sampling import (
    MAX_SIGMAS,
    MAX_SURPRISE,
    count_surprise,
    stray_surprise,
)
from tenspan.testing.verification.tallies import (
    MOST_WARMING,
    USUAL_CUTS,
    USUAL_TOP_P,
    Count,
    Draws,
    Moments,
    Sight,
)
from tenspan.testing.verification.unnormalised import ENDS

_HOTTER = 1.4
_HIDDEN = 0.2  # A check is inconclusive if rounding hides a temperature that is this much higher.
_MARGIN = 1.25  # A fault's mean must lie this far beyond a limit, so that it seldom passes by luck.
_SURE = 3.0  # A log-likelihood ratio varies widely, so its mean must be this many times its limit.
_LIKELY_END = 0.5  # An output that stops without an end token has probably drawn so likely a one.
_TILT_STEPS = 10  # Fewer steps do not agree beyond chance, however many outputs there are.
_USUAL_NGRAM = 4  # The configs of models ban repeats of this size at most.
_FATAL = 5.0  # A fault that gives so many impossible draws on average gives none once in 150 runs.


class _Traces(NamedTuple):
    """What the faults would give, on average."""

    shifts: np.ndarray  # Of the summed log-prob, by a colder and by a hotter sampler.
    beyond: dict[str, np.ndarray]  # Each sampler's strays, and its impossible draws.


def missed_samplers(measured: Measurement) -> Iterator[str]:
    """Their names."""
    if not measured.draws:
        return
    yield from _missed_ends(measured, measured.draws)
    run = measured.scope.run
    sees_cold = sees_hot = sees_top_k = sees_top_p = False
    views = [measured.draws, measured.own_draws]
    for draws, traces in zip(views, _traces(measured, views), strict=True):
        cold_shift, hot_shift = traces.shifts.tolist()
        stated = Moments.summed(own.stated for own in draws.values())
        least = _MARGIN * MAX_SIGMAS * math.sqrt(stated.variance)
        sees_cold |= cold_shift - stated.cut_bias > least
        deviation = math.sqrt(Moments.summed(own.warm for own in draws.values()).variance)
        sees_hot |= -hot_shift > _MARGIN * MAX_SIGMAS * deviation
        sees_hot |= _shows_wider(traces, "hot", draws)
        sees_top_k |= _shows_wider(traces, "top_k", draws)
        sees_top_p |= _shows_wider(traces, "top_p", draws)
    if run.top_k and not sees_top_k:
        yield "an ignored top_k"
    if run.top_p < 1 and not sees_top_p:
        yield "an ignored top_p"
    if run.top_k == 1:
        return  # The other faults change nothing if there is only one token to draw.
    for is_seen, factor in ((sees_cold, 1 / _HOTTER), (sees_hot, _HOTTER)):
        if not is_seen:
            yield f"a sampler at temperature {factor * run.temperature:.2g}"
    if not any(map(_shows_greedy_steps, views)):
        yield "a sampler that is greedy at a quarter of its steps"
    power = np.sum([own.fallback_power for own in measured.draws.values()], 0)
    hidden = [end for end, own in zip(ENDS, power, strict=True) if min(own) < _SURE * MAX_SURPRISE]
    if (run.top_k or run.top_p < 1) and hidden:
        favoured = " or ".join(dict.fromkeys(hidden))
        yield f"a sampler that does not normalise, and gives the rest to its {favoured} token"
    if not any(map(_shows_tilt, views)):
        yield "a random number that covers only half of its range"
    # Most of the evidence of these lies in draws from far down a row.
    whole = {key: own for key, own in measured.own_draws.items() if "logits" in run[key].fields}
    if is_hidden := is_blurred(measured.draws, whole):
        yield "a sampler that is seeded at every step"
    if is_hidden or not any(map(_shows_mild_cut, (measured.draws, whole))):
        yield "a top_k, top_p or min_p that is left on"
    # One repeat refutes a ban. Without any, the run passes only where few were due.
    size = max(longest_repeat(match.aligned.tokens) for match in measured.matches) + 1
    if size <= _USUAL_NGRAM:
        yield f"a no_repeat_ngram_size of {size}"


def _missed_ends(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[str]:
    if measured.scope.end_ids and all(own.end_step is None for own in draws.values()):
        yield "a sampler that never draws an end token"
    unseen = (draws[match.key] for match in measured.matches if match.aligned.drops_end)
    if any(own.end_chances[-1] < _LIKELY_END for own in unseen):
        yield "an output that is cut short where it might have drawn an end token"


def _shows_greedy_steps(draws: dict[Key, Draws]) -> bool:
    """Such as the bonus token of speculative decoding, which has a path of its own."""
    lesser = Count.summed(own.lesser for own in draws.values()).expected
    return count_surprise(0.75 * lesser, lesser) > _MARGIN * MAX_SURPRISE


def _shows_tilt(draws: dict[Key, Draws]) -> bool:
    steps = max((np.count_nonzero(own.id_offsets) for own in draws.values()), default=0)
    power = sum(own.id_powers.sum() for own in draws.values())
    return bool(steps >= _TILT_STEPS and power > _MARGIN * MAX_SURPRISE)


def passes_greedy(draws: dict[Key, Draws]) -> bool:
    """Whether the draws are so few or so certain that taking the best each time could pass."""
    return Count.summed(own.lesser for own in draws.values()).expected <= MAX_SURPRISE


def is_blurred(draws: dict[Key, Draws], own_draws: dict[Key, Draws]) -> bool:
    """Whether rounding rivals the temperature at most steps, which weakens every test."""
    return _typical_warming(draws, own_draws) >= MOST_WARMING


def blur_doubts(measured: Measurement) -> Iterator[str]:
    """Two temperatures that are near 0 differ little, however large their ratio is."""
    stated = measured.scope.run.temperature
    warming = _typical_warming(measured.draws or {}, measured.own_draws)
    is_hidden = warming >= MOST_WARMING and stated * warming > stated + _HIDDEN
    if is_hidden and measured.scope.run.top_k != 1:
        has_entries = any(match.top is not None for match in measured.matches)
        yield (
            f"the rounding is so coarse that a sampler at temperature {stated * warming:.2g}, or "
            "one that is seeded at every step, would pass too: give the run the engine's logits, "
            f"or {'more' if has_entries else 'at least 5'} top_log_probs"
        )


def _typical_warming(draws: dict[Key, Draws], own_draws: dict[Key, Draws]) -> float:
    """Each step counts with the values that show it best."""
    found = []
    for key, each in draws.items():
        own = own_draws.get(key, each).sights
        found += [
            min(sight.warming, own.get(step, sight).warming) for step, sight in each.sights.items()
        ]
    return float(np.median(found)) if found else 1.0


def _shows_mild_cut(draws: dict[Key, Draws]) -> bool:
    """Whether so many draws are due beyond the mildest usual top_p that their lack would fail."""
    number = USUAL_CUTS.index(f"top_p={max(USUAL_TOP_P)}")
    due = Count.summed(own.unlikely[number] for own in draws.values()).expected
    return due > 2 * MAX_SURPRISE  # Rounding lets a few draws past any cut.


def _shows_wider(traces: _Traces, fault: str, draws: dict[Key, Draws]) -> bool:
    """A rough engine cuts at other ranks than the golden, so even a correct one leaves traces."""
    strays, fatal = traces.beyond[fault]
    stated_strays, stated_fatal = traces.beyond["stated"]
    most = Count.summed(own.strays for own in draws.values()).expected
    strays -= max(stated_strays - most, 0)
    is_fatal = fault != "hot" and fatal - stated_fatal > _FATAL
    # Where one stray is enough to fail, the fault must still be nearly sure to give one.
    are_many = strays > _FATAL and stray_surprise(strays, draws) > _MARGIN**2 * MAX_SURPRISE
    return bool(is_fatal or are_many)


def _traces(measured: Measurement, views: list[dict[Key, Draws]]) -> list[_Traces]:
    """The golden's sorted rows stand for the engine's, whose shape rounding hardly changes."""
    run = measured.scope.run
    # One cut that still works hides most of what the other lets through, so each has its fault.
    samplers = {"stated": (1.0, run.top_k, run.top_p), "hot": (_HOTTER, run.top_k, run.top_p)}
    samplers |= {"top_k": (1.0, 0, run.top_p), "top_p": (1.0, run.top_k, 1.0)}
    found = [_Traces(np.zeros(2), {name: np.zeros(2) for name in samplers}) for _ in views]
    for match in measured.matches:
        for step, row in golden_rows(measured.scope, match):
            scaled = np.sort(row[row > -np.inf])[::-1] / np.float64(run.temperature)
            chances = {each: _chances(scaled, *each) for each in set(samplers.values())}
            for traces, draws in zip(found, views, strict=True):
                if match.key in draws and (sight := draws[match.key].sights.get(step)):
                    traces.shifts[:] += _shifts(sight, scaled, chances[samplers["hot"]])
                    ranks = sight.stray_rank, sight.fatal_rank
                    for name, each in samplers.items():
                        traces.beyond[name] += [chances[each][rank:].sum() for rank in ranks]
    return found


def _chances(scaled: np.ndarray, warming: float, top_k: int, top_p: float) -> np.ndarray:
    """The probabilities by rank."""
    scaled = scaled / warming
    return np.asarray(np.exp(log_softmax(scaled[scaled >= Cut(scaled, top_k, top_p).least])))


def _shifts(sight: Sight, scaled: np.ndarray, hot: np.ndarray) -> tuple[float, float]:
    cold_shift = shift = 0.0
    if sight.summed:
        stated = log_softmax(scaled[: sight.summed])
        cold_shift = (np.exp(log_softmax(stated * _HOTTER)) - np.exp(stated)) @ stated
    if count := min(sight.summed, len(hot)):
        warm = log_softmax(scaled[:count] / sight.warming)
        shift = (hot[:count] / hot[:count].sum() - np.exp(warm)) @ warm
    return cold_shift, shift
