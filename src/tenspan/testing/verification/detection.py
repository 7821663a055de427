"""The tests that tell a run's errors from rounding, and the canaries that those tests would miss.

Their factors were chosen on the tuning models of `benchmarks/verdicts`. Check a change there.
"""

import math
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.noise import (
    BEST_ENTRIES,
    SIGMAS,
    SPIKE_OF_FLIP,
    TYPICAL_LIMIT,
    FieldNoise,
    Noise,
    allowed_error,
)
from tenspan.testing.verification.signature_fits import output_shares, signature_share
from tenspan.testing.verification.signatures import SIGNATURES
from tenspan.testing.verification.steps import BLOCK
from tenspan.testing.verification.strength import is_wrong_choice

# The logarithm of a correct engine's noise ratio varies this much from step to step, if it gives
# many entries or only one, from output to output, and from loop to loop.
_STEP_SPREAD, _LONE_SPREAD, _OUTPUT_SPREAD, _LOOP_SPREAD = 0.45, 1.0, 0.1, 0.2
_TAIL_POWER = 4  # The chance of a large rounding error falls with this power of its size.
# Rounding may give a token other experts. This multiple of `Noise.flip` bounds what that does to
# the typical error of an output or of a few steps.
_GROUP_OF_FLIP = 0.5
_MEDIAN_VARIANCE = math.pi / 2  # Over that of a mean.
_LARGE, _FLIP_RATE = 4.0, 0.02  # Times the usual noise, and a share of the steps.
_MANY_OUTPUTS, _MANY_STEPS = 4, 32  # Other experts do not move the median of this many.
# These shares of the steps are too many to follow one start, and one whole prompt.
_MOVES_MEDIAN, _COPIED = 1 / 3, 1 / 8

Test = Literal["typical", "output", "steps", "spike", "experts", "signature"]


class Anomaly(NamedTuple):
    """Errors that a correct engine would not have."""

    test: Test
    value: float
    limit: float
    row: int | None = None  # For a spike its row, and for an output its first.
    subject: str = ""  # The steps, in words, or the name of the signature.
    may_be_shared: bool = False  # Other experts for a token that many steps follow may explain it.


def anomalies(
    noise: FieldNoise, errors: Errors, tolerance: float, signatures: Collection[str] = SIGNATURES
) -> Iterator[Anomaly]:
    """`tolerance` multiplies the noise that is allowed."""
    names = [name for name in signatures if name in noise.steps.signatures]
    is_found = False
    for anomaly in _excesses(noise, errors, tolerance, names):
        is_found = True
        yield anomaly
    if not is_found:  # A larger fault has a part of any signature in some output.
        yield from _leaked_settings(noise, errors, tolerance, names)


def _excesses(
    noise: FieldNoise, errors: Errors, tolerance: float, signatures: list[str]
) -> Iterator[Anomaly]:
    levels, steps = noise.levels(errors), noise.steps

    def may_be_shared(group: np.ndarray) -> bool:
        return noise.ratio(levels, group) <= tolerance * _shared_limit(noise, levels, group)

    def judged(
        test: Test, group: np.ndarray, row: int | None = None, subject: str = ""
    ) -> Iterator[Anomaly]:
        if len(group := group[noise.is_compared[group]]):
            ratio, limit = noise.ratio(levels, group), tolerance * group_limit(noise, group)
            if ratio > limit:
                yield Anomaly(test, ratio, limit, row, subject, may_be_shared(group))

    everything = np.arange(len(levels))
    if whole := list(judged("typical", everything)):
        yield from whole
    else:
        for part in steps.by_output:
            yield from judged("output", everything[part], part.start)
        for subject, is_in in _step_groups(noise):
            yield from judged("steps", everything[is_in], None, subject)

    ratios = noise.step_ratios(errors)
    limits = tolerance * noise.spike_limits
    for row in np.flatnonzero(ratios > limits).tolist():
        yield Anomaly("spike", float(ratios[row]), float(limits[row]), row)

    if noise.flip:
        # Other experts excuse about as many large errors as the twins have.
        large = (
            np.maximum(_GROUP_OF_FLIP * noise.flip, _LARGE * np.median(noise.scales)) * tolerance
        )
        usual = 1 + max(np.count_nonzero(twin.sizes > large) for twin in noise.twin_errors)
        count = np.count_nonzero(is_large := errors.first(BEST_ENTRIES).sizes > large)
        if count > (most := 2 * usual + 3 * math.sqrt(usual) + _FLIP_RATE * len(levels)):
            is_copied = 2 * np.count_nonzero(is_large & steps.is_copy) > count
            is_shared = bool(is_copied) and may_be_shared(everything)
            yield Anomaly("experts", float(count), math.floor(most), may_be_shared=is_shared)

    for name in signatures:
        share, limit = signature_share(noise, errors, name, tolerance)
        if abs(share) > limit:
            is_shared = SIGNATURES[name].is_in_model and may_be_shared(everything)
            yield Anomaly("signature", share, limit, None, name, is_shared)


def _leaked_settings(
    noise: FieldNoise, errors: Errors, tolerance: float, signatures: list[str]
) -> Iterator[Anomaly]:
    """The outputs that have the signature of a setting, which the others hide in the whole run."""
    owners, firsts = np.unique(noise.steps.owners, return_index=True)
    names = [name for name in signatures if not SIGNATURES[name].is_in_model]
    if len(owners) > 1 and names:
        found = np.array([output_shares(noise, errors, name, tolerance) for name in names])
        shares, limits = found[..., owners].transpose(1, 2, 0)
        for n in np.flatnonzero((excess := abs(shares) / limits).max(1) > 1):
            best = excess[n].argmax()
            share, limit = float(shares[n, best]), float(limits[n, best])
            yield Anomaly("signature", share, limit, int(firsts[n]), names[best])


def group_limit(noise: FieldNoise, group: np.ndarray) -> float:
    """The greatest noise ratio that a correct engine has in these rows."""
    spreads = noise.cluster_means(np.where(noise.run.counts > 2, _STEP_SPREAD, _LONE_SPREAD), group)
    variance = float(spreads @ spreads) / len(spreads) ** 2
    variance *= _MEDIAN_VARIANCE if noise.flip else 1
    variance += _OUTPUT_SPREAD**2 * _chance_alike(noise.steps.prompts[group])
    in_loops = _chance_alike(noise.loops[group]) - _chance_alike(noise.clusters[group])
    variance += _LOOP_SPREAD**2 * max(in_loops, 0)
    limit = math.exp(math.hypot(math.log(TYPICAL_LIMIT), SIGMAS * math.sqrt(variance)))
    if len(np.unique(noise.steps.owners[group])) < _MANY_OUTPUTS or len(group) < _MANY_STEPS:
        return max(limit, _flipped_ratio(noise, group))
    return limit


def _chance_alike(numbers: np.ndarray) -> float:
    """That two rows have one number. A mean keeps so much of a variance that those share."""
    shares = np.unique(numbers, return_counts=True)[1] / len(numbers)
    return float(shares @ shares)


def _flipped_ratio(noise: FieldNoise, group: np.ndarray) -> float:
    """The greatest noise ratio that other experts for one token give these rows."""
    flipped = noise.flip * max(_GROUP_OF_FLIP, SPIKE_OF_FLIP / math.sqrt(len(group)))
    return flipped / math.exp(np.median(noise.twin_levels[:, group], 1).max())


def _shared_limit(noise: FieldNoise, levels: np.ndarray, group: np.ndarray) -> float:
    """Outputs whose prompts start alike inherit the same experts, as the steps of one output do."""
    is_shared = np.bincount(noise.steps.starts[group]).max() > _MOVES_MEDIAN * len(group)
    copies = np.bincount(noise.steps.prompts[group], noise.steps.is_copy[group]).max()
    is_shared = is_shared or copies >= _COPIED * len(group) or _flips_often(noise, levels, group)
    return _flipped_ratio(noise, group) if is_shared else 0.0


def _flips_often(noise: FieldNoise, levels: np.ndarray, group: np.ndarray) -> bool:
    """Whether other experts change whole outputs of the twins, and spare some of the run's."""
    if not noise.flip or noise.twin_spread < math.log(_LARGE):
        return False
    owners = noise.steps.owners[group]
    ratios = [noise.ratio(levels, group[owners == owner]) for owner in np.unique(owners)]
    return bool(len(ratios) > 1 and np.quantile(ratios, 0.25) <= TYPICAL_LIMIT)


def allowed_difference(noise: float, flip: float, rivals: float) -> float:
    """How far a correct engine may move one of a step's tokens against the best.

    Each rival is one more chance of a large error, so the limit keeps their total chance the same.
    Other experts move the two logits independently.
    """
    return float(allowed_error(noise, 2 * flip) * max(rivals, 1) ** (1 / _TAIL_POWER))


def blind_to(noise: Noise, tolerance: float, margins: np.ndarray | None) -> list[str]:
    """The canaries that would pass. `margins` is what each greedy token is allowed."""
    rows, ratio = noise.new.rows, noise.ratio
    fields = [each for each in noise.fields if each.steps is noise.new]
    # A fault hides better in an engine that rounds less than the twins do.
    rounding = np.nan_to_num(rows.twins[noise.precision.name][:, -1].astype(np.float64))
    rounding *= 1 if ratio is None else min(ratio, 1)
    missed = []
    for name, planted in noise.new.canaries.items():
        errors = planted + rounding
        # A canary stands for its whole kind, so it gets no credit for what only it would show.
        # Positions can be wrong in many ways, and only the canary's way has a signature.
        credited = [
            other
            for other, signature in SIGNATURES.items()
            if not signature.is_in_model or other == name != "positions"
        ]
        found = (anomalies(f, f.simulated(errors), tolerance, credited) for f in fields)
        is_caught = any(map(any, found))
        if not is_caught and margins is not None:
            is_caught = is_wrong_choice(rows, errors, margins)
        if not is_caught:
            missed.append(name)
    return missed


def _step_groups(noise: FieldNoise) -> Iterator[tuple[str, np.ndarray]]:
    """Faults that hit only these steps would be diluted in the whole run."""
    steps, positions = noise.steps.steps, noise.steps.positions
    yield "the first steps", steps == 0
    for phase in (0, BLOCK - 1):
        place = "start" if phase == 0 else "end"
        yield (
            f"the steps that {place} a block of {BLOCK}",
            (steps > 0) & (positions % BLOCK == phase),
        )
    late = int(np.quantile(positions, 0.75))
    yield f"the steps from position {late} on", positions >= late
