"""`Policy`: the name of a rule and its limits, as users choose or fit them."""

import math
from dataclasses import dataclass

from tenspan.ops.comparison.tolerances import checked_limit
from tenspan.testing.arguments import as_real
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.runs import Run
from tenspan.testing.verification.calibrated import preset_rule
from tenspan.testing.verification.findings import judge
from tenspan.testing.verification.fixed_limits import LIMITS, Exact, Preset
from tenspan.testing.verification.rules import Differs, Rule
from tenspan.testing.verification.scope import Scope, scope_of
from tenspan.testing.verification.text import Text

# `Calibrated` shares the names of `Preset`, and `preset_rule` chooses between them.
RULES: dict[str, type[Rule]] = {
    name: rule for rule in (Exact, Differs, Preset) for name in rule.POLICIES
}

_DEFAULTS = {name: rule.POLICIES[name] for name, rule in RULES.items()}
_OPTIONS = {limit for limits in _DEFAULTS.values() for limit in limits} | {"noise_ratio"}
_MIN_FITTED_SCALE = 0.015  # One run's slope can be near 1 by luck.


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """The policy of this `name`, `"exact"`, `"differs"` or a preset, with any limits changed.

    The presets, strictest first, are `fp32`, `fp16`, `bf16`, `w8a16`, `w8a8`, `fp8` and `w4a16`.
    Each names the precision of a run that is checked against an fp32 golden. If the golden holds
    that precision's noise, the run is judged by that and by the limits that are given here. If it
    does not, or if all six limits from `margin` to `scale` are given, the limits are fixed. A limit
    that a policy does not use is None.

    - `noise_ratio`: the typical error of a long run, over the noise. Other limits that come from
      the noise grow with it.
    - `margin`: how far the golden's logit for a differing token may lie below its best.
    - `max_log_prob`, `mean_log_prob`: the absolute errors of log-probs.
    - `max_kl`, `mean_kl`: the KL divergence of rows of logits.
    - `scale`: how far from 1 the slope of the run's logits against the golden's may be.
    - `min_coverage`: the share of the golden's tokens that must be compared.
    - `atol`, `rtol`: the tolerance of logits under `"exact"`.
    """

    __module__ = "tenspan.testing"

    name: str
    noise_ratio: float | None
    margin: float | None
    max_log_prob: float | None
    mean_log_prob: float | None
    max_kl: float | None
    mean_kl: float | None
    scale: float | None
    min_coverage: float | None
    atol: float | None
    rtol: float | None
    _given: frozenset[str]

    def __init__(self, name: str = "exact", **limits: float) -> None:
        if name not in _DEFAULTS:
            raise ValueError(f"there is no policy {name!r}: choose from {', '.join(_DEFAULTS)}")
        values = dict(_DEFAULTS[name])
        known = [*values, *["noise_ratio"] * (name in PRECISIONS)]
        for limit, value in limits.items():
            if limit not in known:
                error = ValueError if limit in _OPTIONS else TypeError
                raise error(f"{name} has no limit {limit!r}: it has {', '.join(known) or 'none'}")
            is_share = limit == "min_coverage"
            values[limit] = as_real(limit, value, 1) if is_share else checked_limit(limit, value)
        object.__setattr__(self, "name", name)
        # A preset's own limit gives way to the noise, unless it was asked for.
        given = (n for n in limits if name in PRECISIONS or values[n] != _DEFAULTS[name][n])
        object.__setattr__(self, "_given", frozenset(given))
        for limit in _OPTIONS:
            object.__setattr__(self, limit, values.get(limit))

    @staticmethod
    def fit(
        golden: Run,
        honest_run: Run,
        slack: float = 3,
        *,
        sequences: int | None = None,
        vocab_size: int | None = None,
    ) -> "Policy":
        """Limits of `slack` times the errors of a run that is known to be right.

        `margin` is at least `max_log_prob`, and `scale` at least 0.015. A limit for values that
        the two runs do not share comes from the strictest preset that covers the rest.
        `sequences` and `vocab_size` mean what they do in `verify`.
        """
        if as_real("slack", slack) < 1:
            raise ValueError(f"slack={slack} would fail the trusted run itself: pass 1 or more")
        scope = scope_of(golden, honest_run, sequences=sequences, vocab_size=vocab_size)
        # Under fp32 a part of the errors would not count, but the limits may go to any preset.
        unlimited = Preset("bf16", dict.fromkeys(LIMITS, math.inf))
        findings = judge(scope, unlimited)
        if findings.failures:
            report = "\n".join(Text(findings, "any limits").lines())
            raise ValueError(
                f"no limits would make this run pass, so none can be fitted:\n{report}"
            )
        fitted = {metric.name: slack * metric.value for metric in findings.metrics}
        if not fitted.keys() - {"margin"} and not fitted.get("margin"):
            raise ValueError(
                "there are no errors to fit limits to: both runs must hold log_probs or logits"
            )

        presets = Preset.POLICIES
        covering = (p for p in presets if all(v <= presets[p][n] for n, v in fitted.items()))
        base = next(covering, list(presets)[-1])
        limits = {name: fitted.get(name, presets[base][name]) for name in LIMITS}
        limits["margin"] = max(fitted.get("margin", 0), limits["max_log_prob"])
        limits["scale"] = max(limits["scale"], _MIN_FITTED_SCALE)
        return Policy(base, **limits)

    def __repr__(self) -> str:
        changes = [f"{limit}={value!r}" for limit, value in self._changes().items()]
        return f"Policy({', '.join([repr(self.name), *changes])})"

    def __str__(self) -> str:
        changes = ", ".join(f"{limit}={value:.3g}" for limit, value in self._changes().items())
        return f"{self.name} with {changes}" if changes else self.name

    def _changes(self) -> dict[str, float]:
        return {
            n: getattr(self, n) for n in (*_DEFAULTS[self.name], "noise_ratio") if n in self._given
        }


def rule_for(policy: Policy, scope: Scope) -> Rule:
    if policy.name in PRECISIONS:
        return preset_rule(policy.name, scope, policy._changes())
    limits = {limit: getattr(policy, limit) for limit in _DEFAULTS[policy.name]}
    return RULES[policy.name](policy.name, limits)


def as_policy(policy: object) -> Policy:
    if isinstance(policy, str):
        return Policy(policy)
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a name or a Policy, not {policy!r}")
    return policy
