"""The rule that takes its limits from the noise that a golden holds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from tenspan.testing.canaries import CANARIES
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.verification.biases import bias_doubts, biases
from tenspan.testing.verification.choices import choice_doubts, choice_failures
from tenspan.testing.verification.detection import (
    Anomaly,
    allowed_difference,
    anomalies,
    blind_to,
    group_limit,
)
from tenspan.testing.verification.failure import Failure, Kind, and_later, failure_at
from tenspan.testing.verification.fixed_limits import LIMITS, Preset
from tenspan.testing.verification.jumps import with_jumps
from tenspan.testing.verification.measurement import Match, Measurement, Method
from tenspan.testing.verification.noise import (
    HALF_SUM_TERMS,
    TYPICAL_LIMIT,
    FieldNoise,
    allowed_error,
)
from tenspan.testing.verification.rules import StepError
from tenspan.testing.verification.sampler_canaries import blur_doubts
from tenspan.testing.verification.scope import Scope
from tenspan.testing.verification.slots import slot_doubts
from tenspan.testing.verification.strength import (
    Strength,
    blindness_doubts,
    coverage_doubts,
    missed_faults,
    stop_doubts,
)
from tenspan.testing.verification.tolerant import OWN_SUM, own_sum, value_message

# The order of a sum changes float32's rounding severalfold, and any fault is far larger than that.
# Some 4-bit formats have longer blocks than the twin's, which for 8 bits are the longest in use.
_NOISE_RATIOS = {"fp32": 10.0, "w4a16": 2.0}
_PRINTED = 1e-4  # A sum of log-probs may be printed with this few digits.
# Each step may round a running sum to bfloat16, and its own log-prob to two decimals.
_SUM_STEP, _PRINTED_STEP = 0.75 * PRECISIONS["bf16"].eps, 0.02
_OTHER_EXPERTS = (
    "the errors are larger than a twin's, but other experts for a token of the prompts would do "
    "that: check the engine in fp32, or if many prompts start alike, give them different starts"
)
_HALF_SUMS = (
    "the errors at late positions are larger than a twin's, but attention that sums in float16 "
    "would do that, as llama.cpp's flash attention does: turn that off, or check under bf16"
)


def preset_rule(name: str, scope: Scope, given: Mapping[str, float] | None = None) -> Preset:
    """The noise decides if the golden has this precision's, unless every limit is given."""
    given = given or {}
    is_fitted = given.keys() >= set(LIMITS) and "noise_ratio" not in given
    if name in scope.precisions and not is_fitted:
        return Calibrated(name, given)
    if "noise_ratio" in given:
        raise ValueError(
            f"noise_ratio cannot apply, as the golden has no noise for {name}: record it "
            f"with precisions=[{name!r}] (--precision {name})"
        )
    return Preset(name, {**Preset.POLICIES[name], **given})


class Calibrated(Preset):
    """The errors must be like those of the twins, and within any limits that the user gave."""

    def __init__(self, name: str, given: Mapping[str, float] | None = None) -> None:
        own = {"noise_ratio": _NOISE_RATIOS.get(name, TYPICAL_LIMIT), "min_coverage": 0.0}
        super().__init__(name, {**dict.fromkeys(LIMITS, math.inf), **own, **(given or {})})
        self._given, self.precision = given or {}, PRECISIONS[name]
        self.tolerance = self.limits["noise_ratio"] / TYPICAL_LIMIT

    def method(self, scope: Scope) -> Method:
        return super().method(scope)._replace(precision=self.precision, leeway=self.tolerance)

    def looser_policies(self, scope: Scope) -> list[str]:
        return [name for name in super().looser_policies(scope) if name in scope.precisions]

    def alternatives(
        self, measured: Measurement, failures: list[Failure]
    ) -> Iterator[tuple[Method, str]]:
        if self.name == "fp16" and measured.reach > HALF_SUM_TERMS:
            yield measured.method._replace(sums_in_half=True), _HALF_SUMS
        if jumping := with_jumps(measured, failures):
            yield jumping

    def allowed_margin(self, match: Match, step: int) -> float:
        if "margin" in self._given:
            return self._given["margin"]
        noise, rivals = self._noise(match, step), _at_step(match.rivals, match, step)
        return allowed_difference(noise, match.flip, rivals) / match.factor(step)

    def allowed_sum_error(self, match: Match, total: float) -> float:
        noise = [self._noise(match, step) for step in range(len(match.aligned.tokens) or 1)]
        rounding = max(self.precision.eps, _PRINTED) * abs(total)
        spike = float(allowed_error(max(noise), match.flip))
        return sum(noise) + spike + rounding + self._softmax_lift(match)

    def step_errors(self, match: Match, steps: Sequence[int]) -> Iterator[StepError]:
        yield from super().step_errors(match, steps)
        for field, first_step, ratios, limits in match.noise_ratios:
            for step in steps:
                if 0 <= (row := step - first_step) < len(ratios):
                    text = f"{field}: {ratios[row]:.2g} times the noise"
                    yield StepError(step, text, ratios[row] / (self.tolerance * limits[row]))

    def doubts(self, measured: Measurement) -> Iterator[str]:
        yield from super().doubts(measured)
        if "margin" not in self._given:
            yield from choice_doubts(measured, self.tolerance)
        for field in measured.noise.fields if measured.noise else ():
            yield from bias_doubts(field, self.tolerance)
        fields = measured.noise.fields if measured.noise and measured.noise.flip else ()
        if any(a.may_be_shared for f in fields for a in anomalies(f, f.run, self.tolerance)):
            yield _OTHER_EXPERTS

    def strength(self, measured: Measurement) -> Strength:
        if (noise := measured.noise) is None:
            return Strength(self.precision, [], [], is_calibrated=True)
        margins = None
        if measured.is_greedy:
            places = zip(noise.new.owners.tolist(), noise.new.steps.tolist(), strict=True)
            margins = np.array([self.allowed_gap(measured.matches[n], s, 0) for n, s in places])
        missed = blind_to(noise, self.tolerance, margins)
        limit = None
        for each in noise.fields[:1]:
            limit = self.tolerance * group_limit(each, np.flatnonzero(each.is_compared))
        doubts: list[str] = []
        if "min_coverage" not in self._given:
            doubts += coverage_doubts(measured, Preset.POLICIES[self.name]["min_coverage"])
        doubts += stop_doubts(measured)
        doubts = doubts or list(blindness_doubts(measured, self.precision, missed, True))
        doubts = doubts or [*blur_doubts(measured), *slot_doubts(measured)]
        names = missed_faults(measured, missed)
        return Strength(self.precision, names, doubts, True, noise.ratio, limit)

    def _noise(self, match: Match, step: int) -> float:
        return self.tolerance * _at_step(match.noise, match, step)

    def _allowed_own_error(self, match: Match, step: int) -> float:
        rounding = self.precision.eps * abs(float(match.log_probs[step]))
        return self.allowed_gap(match, step, 0) + rounding

    def _choice_failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from super()._choice_failures(measured)
        if "margin" not in self._given:
            yield from choice_failures(measured, self.tolerance)

    def _own_failures(self, measured: Measurement) -> Iterator[Failure]:
        for noise in measured.noise.fields if measured.noise else ():
            spikes, found = defaultdict(list), list(anomalies(noise, noise.run, self.tolerance))
            for anomaly in (each for each in found if not each.may_be_shared):
                if anomaly.test == "spike":
                    spikes[noise.steps.owners[anomaly.row].item()].append(anomaly)
                else:
                    yield self._failure(measured, noise, anomaly)
            for own in spikes.values():
                yield self._failure(measured, noise, own[0], and_later(len(own)))
            if not found:
                yield from self._biases(noise)
        yield from super()._own_failures(measured)

    def _sum(self, scope: Scope, match: Match) -> Iterator[Failure]:
        yield from (found := list(super()._sum(scope, match)))
        # Logits may have been rounded after the sum was taken, so those keep the wider limit.
        if not found and len(match.log_probs) and (total := own_sum(scope, match)) is not None:
            # The model's rounding is in both, so only that of the sum itself can part them.
            count, given = len(match.log_probs), cast("float", match.cum_log_prob)
            allowed = math.sqrt(count) * (_SUM_STEP * abs(total) + _PRINTED_STEP)
            if abs(given - total) > allowed:
                message = value_message("cum_log_prob", total, given, allowed, OWN_SUM)
                yield failure_at("log_probs", match.key, message, None, total, given)

    def _biases(self, noise: FieldNoise) -> Iterator[Failure]:
        for token, size, ratio, limit, _ in biases(noise, self.tolerance):
            message = (
                f"token {token} is typically off by {size:+.2g}, which is "
                f"{self.precision.times(ratio)}, where {limit:.2g} is allowed"
            )
            yield Failure(cast("Kind", noise.field), expected=limit, actual=ratio, message=message)

    def _failure(
        self, measured: Measurement, noise: FieldNoise, anomaly: Anomaly, suffix: str = ""
    ) -> Failure:
        test, value, limit, row, subject, _ = anomaly
        kind = cast("Kind", noise.field)
        size = self.precision.times(value)
        allowed = f"where {limit:.2g} is allowed{suffix}"
        message = f"the typical error{f' of {subject}' * bool(subject)} is {size}, {allowed}"
        if test == "spike":
            message = f"the error is {size}, {allowed}"
        elif test == "output":
            message = f"its typical error is {size}, {allowed}"
        elif test == "experts":
            message = (
                f"{value:.0f} steps are as far off as other experts would put them, where rounding "
                f"explains {limit:.0f}"
            )
        elif test == "signature":
            message = (
                f"its errors follow those of {CANARIES[subject]} by a factor of "
                f"{value:.2g}, where rounding explains {limit:.2g}"
            )
        if row is None:
            return Failure(kind, expected=limit, actual=value, message=message)
        key = measured.matches[noise.steps.owners[row]].key
        step = int(noise.steps.steps[row]) if test == "spike" else None
        return failure_at(kind, key, message, step, limit, value)


def _at_step(values: np.ndarray, match: Match, step: int) -> float:
    """Past the golden's last step, the greatest stands for the others."""
    is_known = step < min(len(values), match.aligned.compared + 1)
    return float(values[step] if is_known else values.max(initial=0))
