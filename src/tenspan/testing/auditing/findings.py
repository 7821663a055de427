"""What the probes found, as plain data for the text and the page."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tenspan.ops.comparison.result import Verdict
from tenspan.testing.servers import ServerInfo


@dataclass(frozen=True)
class Finding:
    """A fault that `probe` provoked. `cause` says when it shows and what to check.

    `evidence` is the measurement behind it, and `curl` a shell command that reproduces it, which is
    None for a function. `position` is the first wrong one, if the fault depends on the length.
    """

    __module__ = "tenspan.testing"

    probe: str
    cause: str
    evidence: str
    curl: str | None
    position: int | None = None


class Errors(NamedTuple):
    """One reply's error at each step, over the noise, and the position that its first step read."""

    first_position: int
    ratios: np.ndarray


@dataclass
class Outcome:
    """Of one probe. `covered` says what was tried, and `skipped` why all or some of it was not."""

    covered: str = ""
    findings: list[Finding] = field(default_factory=list)
    skipped: str | None = None
    noise_ratio: float | None = None
    errors: list[Errors] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares_fault_of: str | None = None  # The probe that has the finding for what failed here.

    @property
    def status(self) -> str:
        if self.findings or self.shares_fault_of:
            return "fail"
        return "skipped" if self.skipped else "pass"


class Estimate(NamedTuple):
    """A mean over steps, and its standard error over requests."""

    value: float
    error: float


class Quality(NamedTuple):
    kl: Estimate
    top1_agreement: Estimate
    perplexity_ratio: Estimate


@dataclass(frozen=True)
class Findings:
    """`model` is None if there was none, and `precision` if none was stated either."""

    server: ServerInfo
    model: str | None
    precision: str | None
    outcomes: dict[str, Outcome]
    requests: int
    noise_ratio: float | None = None
    behaves_like: str | None = None
    blind_to: list[str] = field(default_factory=list)
    quality: Quality | None = None
    has_values: bool = True
    general_doubts: list[str] = field(default_factory=list)

    @property
    def faults(self) -> list[Finding]:
        return [finding for outcome in self.outcomes.values() for finding in outcome.findings]

    @property
    def doubts(self) -> list[str]:
        own = (doubt for outcome in self.outcomes.values() for doubt in outcome.doubts)
        return [] if self.faults else list(dict.fromkeys([*self.general_doubts, *own]))

    @property
    def verdict(self) -> Verdict:
        if self.faults:
            return "fail"
        return "inconclusive" if self.doubts else "pass"
