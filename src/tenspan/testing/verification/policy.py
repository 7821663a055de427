"""How far a run may be from its golden."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tenspan.ops.comparison.tolerances import Tolerance, checked_limit
from tenspan.testing.arguments import as_real

if TYPE_CHECKING:
    from tenspan.testing.runs.run import Run

LIMITS = ("margin", "max_log_prob", "mean_log_prob", "max_kl", "mean_kl", "scale")

# Strictest first.
PRESETS = {
    "fp32": (1e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-4),
    "fp16": (0.08, 0.08, 0.012, 1.5e-3, 7e-5, 1e-3),
    "bf16": (0.5, 0.5, 0.1, 0.1, 6e-3, 0.01),
    "w8a16": (0.8, 0.8, 0.12, 0.25, 0.012, 0.015),
    "w8a8": (1.5, 3.0, 0.4, 1.0, 0.12, 0.2),
}

EXACT_LOGITS = Tolerance(1e-2, 1e-3)
EXACT_LOG_PROBS = Tolerance(5e-2, 5e-2)
EXACT_SUM = Tolerance(0.2, 5e-2)

_COVERAGE = {"min_coverage": 0.25}
_DEFAULTS: dict[str, dict[str, float]] = {
    "exact": EXACT_LOGITS._asdict() | _COVERAGE,
    "differs": {},
    **{name: dict(zip(LIMITS, row, strict=True)) | _COVERAGE for name, row in PRESETS.items()},
}
_OPTIONS = (*LIMITS, *_COVERAGE, *EXACT_LOGITS._fields)


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """The policy of this `name`, `"exact"`, `"differs"` or a preset, with any limits changed.

    The presets, strictest first, are `fp32`, `fp16`, `bf16`, `w8a16` and `w8a8`. Each names the
    precision of a run that is checked against an fp32 golden. A limit that a policy does not use
    is None.

    - `margin`: how far the golden's logit for a differing token may lie below its best.
    - `max_log_prob`, `mean_log_prob`: the absolute errors of log-probs.
    - `max_kl`, `mean_kl`: the KL divergence of rows of logits.
    - `scale`: how far from 1 the slope of the run's logits against the golden's may be.
    - `min_coverage`: the share of the golden's tokens that must be compared.
    - `atol`, `rtol`: the tolerance of logits under `"exact"`.
    """

    __module__ = "tenspan.testing"

    name: str
    margin: float | None
    max_log_prob: float | None
    mean_log_prob: float | None
    max_kl: float | None
    mean_kl: float | None
    scale: float | None
    min_coverage: float | None
    atol: float | None
    rtol: float | None

    def __init__(self, name: str = "exact", **limits: float) -> None:
        if name not in _DEFAULTS:
            raise ValueError(f"there is no policy {name!r}: choose from {', '.join(_DEFAULTS)}")
        values = dict(_DEFAULTS[name])
        for limit, value in limits.items():
            if limit not in values:
                error = ValueError if limit in _OPTIONS else TypeError
                raise error(f"{name} has no limit {limit!r}: it has {', '.join(values) or 'none'}")
            is_share = limit == "min_coverage"
            values[limit] = as_real(limit, value, 1) if is_share else checked_limit(limit, value)
        object.__setattr__(self, "name", name)
        for limit in _OPTIONS:
            object.__setattr__(self, limit, values.get(limit))

    @staticmethod
    def fit(
        golden: "Run",
        honest_run: "Run",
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
        from tenspan.testing.verification.fitting import fit

        return fit(golden, honest_run, slack, sequences, vocab_size)

    def __repr__(self) -> str:
        changes = [f"{limit}={value!r}" for limit, value in self._changes.items()]
        return f"Policy({', '.join([repr(self.name), *changes])})"

    def __str__(self) -> str:
        changes = ", ".join(f"{limit}={value:.3g}" for limit, value in self._changes.items())
        return f"{self.name} with {changes}" if changes else self.name

    @property
    def _changes(self) -> dict[str, float]:
        usual = _DEFAULTS[self.name]
        return {
            limit: getattr(self, limit) for limit in usual if getattr(self, limit) != usual[limit]
        }

    @property
    def _is_preset(self) -> bool:
        return self.name in PRESETS

    @property
    def _logits_tolerance(self) -> Tolerance:
        if self.atol is None or self.rtol is None:
            return EXACT_LOGITS
        return Tolerance(self.atol, self.rtol)

    def _allowed_log_prob_errors(self, expected: np.ndarray, factors: np.ndarray) -> np.ndarray:
        if self._is_preset:
            return np.asarray(self._limit("max_log_prob") * factors[: len(expected)])
        return allowance(EXACT_LOG_PROBS, expected)

    def _limit(self, name: str) -> float:
        """Zero where the policy has no such limit: `exact` allows no margin."""
        return float(getattr(self, name) or 0)


def allowance(tolerance: Tolerance, expected: np.ndarray | float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(tolerance.atol + tolerance.finite_rtol * np.abs(expected))


def as_policy(policy: object) -> Policy:
    if isinstance(policy, str):
        return Policy(policy)
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a name or a Policy, not {policy!r}")
    return policy
