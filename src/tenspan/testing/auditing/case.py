"""What a probe is judged with: the replies, the reference, and what the earlier probes showed."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tenspan.testing.auditing.evidence import Check, Evidence, checked, has_values, run_of, scorable
from tenspan.testing.auditing.findings import Errors, Finding, Outcome, Quality
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.subject import Subject
from tenspan.testing.auditing.transcript import Exchange, Transcript
from tenspan.testing.canaries import CANARIES
from tenspan.testing.verification.policy import Policy

# Each further check is one more chance of a false alarm, so it allows this much more noise.
SLACK = 1.25
# An engine far finer than its twin leaves room for a fault to hide in. So a condition may make its
# errors only this many times larger, unless they stay under this share of the twin's.
_CONTRAST, _FINEST = 4.0, 1 / 8
_UNKNOWN_PRECISION = "w8a8"

HIDDEN = "the errors on short prompts would hide what it looks for"
NOTHING_TO_COMPARE = "its replies can neither be scored nor compared by their log-probs"


@dataclass(frozen=True)
class Baseline:
    """How the engine does on short prompts that it serves alone, from a cold cache."""

    check: Check
    by_probe: dict[str, Check]
    too_long: list[Check]  # Where only the longest are wrong, `check` leaves them to `length`.
    wrong_from: int | None  # Set if too few are right for that, though the length is to blame.
    behaves_like: str | None
    shown_precision: str | None  # The one at which `check` would pass, if there is any.
    quality: Quality | None
    has_experts: bool


@dataclass
class Case:
    """`session` is None if the replies were saved, so that no more can be asked for."""

    transcript: Transcript
    subject: Subject | None
    precision: str | None
    session: Session | None
    announce: Callable[[str], object]
    baseline: Baseline | None = None
    wrong_from: float = math.inf  # The position from which the `length` probe found a fault.
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    excuses: list[str] = field(default_factory=list)  # Why some checks neither failed nor passed.

    @property
    def tolerance(self) -> float:
        """For the probes that add a condition to the baseline's requests."""
        baseline = self.baseline
        if baseline is None or (ratio := baseline.check.noise_ratio) is None:
            return SLACK
        # A change of experts is as large in a fine engine as in a coarse one.
        if baseline.has_experts or baseline.check.failures or self.precision == "fp32":
            return SLACK
        return SLACK * min(max(_CONTRAST * ratio, _FINEST), 1)

    def short_enough(self, exchanges: list[Exchange]) -> list[Exchange]:
        """Those that a fault of the length cannot reach, and so cannot be blamed for."""
        return [each for each in exchanges if each.last_position < self.wrong_from]

    def evidence(self, exchanges: Sequence[Exchange], *, with_canaries: bool = False) -> Evidence:
        assert self.subject is not None
        self.announce(f"scoring {exchanges[0].name.rpartition('/')[0]}")
        has_experts = self.baseline is not None and self.baseline.has_experts
        # The errors of 4-bit weights tell how much a change of experts can explain.
        canaries = CANARIES if with_canaries else ["weights"] * has_experts
        lists_all = self.transcript.info.takes_ids
        evidence = Evidence(self.subject, exchanges, canaries=canaries, lists_all=lists_all)
        if has_experts:
            evidence.golden.meta["experts"] = True
        return evidence

    def check(self, exchanges: Sequence[Exchange]) -> Check | None:
        """Against the reference, or None if nothing can be scored or the baseline is wrong."""
        precision = self.baseline.shown_precision if self.baseline else None
        if not (found := scorable(exchanges)) or precision is None:
            return None
        check = self.evidence(found).screened(precision, self.tolerance)
        if check.findings.is_excused:
            self.excuses.append(check.findings.doubts[0])
        return check

    def blame(self, outcome: Outcome, found: Finding, controls: list[Exchange], cause: str) -> None:
        """`controls` lack the probe's condition. If they fail too, `cause` is all that is known."""
        control = self.check(self.short_enough(controls))
        earlier = [name for name, each in self.outcomes.items() if each.findings]
        if control is None or not control.failures:
            outcome.findings.append(found)
        elif earlier:
            outcome.shares_fault_of = earlier[-1]
        else:
            outcome.findings.append(replace(found, cause=cause))

    def compare(self, pairs: Sequence[tuple[Exchange, Exchange]]) -> Check | None:
        """Each second reply against the first, under fixed limits, for want of any noise."""
        usable = [
            (first._replace(name=second.name), second)
            for first, second in pairs
            if has_values([first]) and has_values([second])
        ]
        if not usable:
            return None
        firsts, seconds = (
            [_with_any_prompt(e) for e in side] for side in zip(*usable, strict=True)
        )
        policy = Policy(self.precision or _UNKNOWN_PRECISION, min_coverage=0.0)
        lists_all = self.transcript.info.takes_ids
        return checked(run_of(firsts), run_of(seconds), policy, seconds, lists_all=lists_all)


def _with_any_prompt(exchange: Exchange) -> Exchange:
    """The ids of a prompt that went as text may be unknown, and a comparison does not need them."""
    return exchange._replace(reply=replace(exchange.reply, prompt=exchange.reply.prompt or [0, 0]))


def finding(probe: str, cause: str, check: Check, position: int | None = None) -> Finding:
    return Finding(probe, cause, check.evidence, check.worst.reply.curl or None, position)


def errors_in(*checks: Check) -> list[Errors]:
    ratios = itertools.chain.from_iterable(
        ((check.exchanges[name], own) for name, own in check.step_ratios.items())
        for check in checks
    )
    return [Errors(exchange.first_position, own) for exchange, own in ratios]


def mean_ratio(checks: Sequence[Check]) -> float | None:
    ratios = [check.noise_ratio for check in checks if check.noise_ratio]
    return math.exp(sum(map(math.log, ratios)) / len(ratios)) if ratios else None
