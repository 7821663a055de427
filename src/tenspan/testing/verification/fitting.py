"""Limits from a run that is known to be right."""

import math

from tenspan.testing.arguments import as_real
from tenspan.testing.runs.run import Run
from tenspan.testing.verification.policy import LIMITS, PRESETS, Policy
from tenspan.testing.verification.verify import verify

_LEAST_SCALE = 0.015  # one run's slope can be near 1 by luck


def fit(
    golden: Run, honest_run: Run, slack: float, sequences: int | None, vocab_size: int | None
) -> Policy:
    if as_real("slack", slack) < 1:
        raise ValueError(f"slack={slack} would fail the honest run itself: pass 1 or more")
    unlimited = Policy("fp32", min_coverage=0, **dict.fromkeys(LIMITS, math.inf))
    report = verify(golden, honest_run, unlimited, sequences=sequences, vocab_size=vocab_size)
    if not report:
        raise ValueError(f"no limits would make this run pass, so none can be fitted:\n{report}")
    found = {name: value for name in LIMITS if (value := report.stats[name]) is not None}
    if not found.keys() - {"margin"} and not found.get("margin"):
        raise ValueError(
            "there are no errors to fit limits to: both runs must hold log_probs or logits"
        )

    def covers(preset: str) -> bool:
        return all(slack * value <= Policy(preset)._limit(name) for name, value in found.items())

    base = Policy(next(filter(covers, PRESETS), list(PRESETS)[-1]))
    limits = {name: slack * found[name] if name in found else base._limit(name) for name in LIMITS}
    limits["margin"] = max(slack * found.get("margin", 0), limits["max_log_prob"])
    limits["scale"] = max(limits["scale"], _LEAST_SCALE)
    return Policy(base.name, **limits)
