"""Every rule's verdict on one run, and whether it was the right one."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.verdicts import peers
from benchmarks.verdicts.cases import Case
from benchmarks.verdicts.causes import cause_in
from tenspan.testing import Run, verify

CALIBRATED, PRESETS, TOP_FIVE, EXACT = RULES = (
    "tenspan, calibrated",
    "tenspan, fixed presets",
    "vLLM, top 5",
    "TensorRT-LLM, exact",
)


@dataclass(frozen=True)
class Outcome:
    """`verdicts` has one for each of `RULES`. The other fields are the calibrated report's."""

    case: Case
    verdicts: dict[str, str]
    noise_ratio: float | None
    blind_to: tuple[str, ...]
    cause: str | None

    @property
    def verdict(self) -> str:
        return self.verdicts[CALIBRATED]

    @property
    def failed_or_named(self) -> bool:
        return self.verdict == "fail" or self.case.engine.canary in self.blind_to

    @property
    def cause_is_right(self) -> bool:
        return self.verdict == "fail" and cause_in(self.cause or "") in self.case.engine.causes

    @property
    def miss(self) -> str | None:
        """How the calibrated rule fell short, if it did."""
        if not self.case.engine.faulty:
            return {"fail": "false alarm", "inconclusive": "inconclusive"}.get(self.verdict)
        if self.verdict == "fail":
            return None if self.cause_is_right else "wrong cause"
        return "not failed, but named" if self.failed_or_named else "not failed"

    def to_json(self) -> dict[str, Any]:
        engine = self.case.engine
        return {
            "run": self.case.name,
            "model": self.case.model.name,
            "engine": engine.name,
            "precision": engine.precision,
            "right_causes": engine.causes,
            "canary": engine.canary,
            "verdicts": self.verdicts,
            "noise_ratio": self.noise_ratio,
            "blind_to": self.blind_to,
            "cause": self.cause,
            "miss": self.miss,
        }


def judge(case: Case, golden: Run, run: Run) -> Outcome:
    precision = case.engine.precision
    report = verify(golden, run, precision)
    if not report.calibrated:
        raise ValueError(f"the golden of {case.name} has no noise: score it again with --fresh")
    verdicts = {
        CALIBRATED: report.verdict,
        PRESETS: verify(golden.compact(noise=False), run, precision).verdict,
        TOP_FIVE: "pass" if peers.top_five(golden, run) else "fail",
        EXACT: "pass" if peers.exact(golden, run) else "fail",
    }
    causes = [failure.cause for failure in report.failures if failure.cause]
    return Outcome(case, verdicts, report.noise_ratio, tuple(report.blind_to), most_common(causes))


def most_common(causes: list[str]) -> str | None:
    """The first of the commonest kind. Causes of one kind may differ in their numbers."""
    kinds = Counter(map(cause_in, causes))
    return max(causes, key=lambda cause: kinds[cause_in(cause)], default=None)
