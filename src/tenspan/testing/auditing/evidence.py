"""Having the reference score some replies, and judging them by `verify`'s rules.

The reference's passes are most of an audit's cost, so each twin runs only when it is needed.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tenspan.interop.values import on_host
from tenspan.testing.auditing.subject import Subject
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.reference.calibration import Wanted, calibrate
from tenspan.testing.reference.scoring import score_outputs
from tenspan.testing.runs import Run
from tenspan.testing.verification.calibrated import Calibrated
from tenspan.testing.verification.causes import PASSES_UNDER
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.findings import Findings, judge
from tenspan.testing.verification.patterns import EVERY_STEP
from tenspan.testing.verification.policy import Policy, rule_for
from tenspan.testing.verification.scope import scope_of
from tenspan.testing.verification.text import Text

Twins = Literal["fused", "both"]

_GROSS = 2.0


class NoTwinError(ValueError):
    """The model overflows in a precision, so there is no noise to judge by."""


@dataclass(frozen=True)
class Check:
    """What `verify`'s rules made of some replies."""

    exchanges: dict[str, Exchange]
    text: Text

    @property
    def findings(self) -> Findings:
        return self.text.findings

    @property
    def failures(self) -> list[Failure]:
        return self.findings.failures

    @property
    def noise_ratio(self) -> float | None:
        strength = self.findings.strength
        return None if strength is None else strength.noise_ratio

    @property
    def tolerance(self) -> float:
        rule = self.findings.rule
        return rule.tolerance if isinstance(rule, Calibrated) else 1.0

    @property
    def is_gross(self) -> bool:
        """Whether the typical error is far over its limit."""
        strength = self.findings.strength
        if strength is None or strength.noise_ratio is None or strength.limit is None:
            return False
        return strength.noise_ratio > _GROSS * strength.limit

    @property
    def is_everywhere(self) -> bool:
        """Whether the errors have no pattern that would name a cause."""
        return self.cause.startswith(EVERY_STEP)

    @property
    def failed_names(self) -> set[str]:
        """All of them, if the run fails as a whole."""
        requests = {failure.request for failure in self.failures}
        return set(self.exchanges) if None in requests else set(map(str, requests))

    @functools.cached_property
    def step_ratios(self) -> dict[str, np.ndarray]:
        """For each reply with values, each step's error over its noise."""
        matches = (match for match in self.findings.matches if match.noise_ratios)
        return {str(match.key[0]): match.noise_ratios[0].ratios for match in matches}

    @property
    def worst(self) -> Exchange:
        """The reply that shows the failure best."""
        named = [str(failure.request) for failure in self.failures if failure.request is not None]
        sizes = {name: float(ratios.mean()) for name, ratios in self.step_ratios.items()}
        return self.exchanges[max(named or self.exchanges, key=lambda name: sizes.get(name, 0))]

    @property
    def evidence(self) -> str:
        """One failure in words: that of the whole run, if there is one."""
        failure = min(self.failures, key=lambda each: each.request is not None)
        place = "" if failure.request is None else f"{self.text.place(failure)}: "
        return place + self.text.finding(failure)

    @property
    def cause(self) -> str:
        """It leaves out `verify`'s remark on coarser precisions, which `behaves_like` makes."""
        found = next(iter(self.findings.leading_causes), self.text.finding(self.failures[0]))
        return found.partition(f"; {PASSES_UNDER}")[0]


def run_of(exchanges: Sequence[Exchange], *, with_values: bool = True) -> Run:
    """The replies as a run with the first one's sampling settings, and no rule for its ends."""
    request = exchanges[0].request
    run = Run(
        {name: reply.prompt for name, _, reply in exchanges},
        ignore_eos=True,
        temperature=request.temperature,
        top_k=request.top_k or 0,
        top_p=request.top_p,
    )
    for name, _, reply in exchanges:
        values = reply.top_log_probs if with_values and has_values(exchanges) else None
        run.add(name, reply.tokens, top_log_probs=values)
    return run


def has_values(exchanges: Sequence[Exchange]) -> bool:
    return any(any(each.reply.top_log_probs or ()) for each in exchanges)


def scorable(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """A server may give no entry for a token that leaves a character unfinished."""
    found = [each for each in exchanges if each.is_scorable]
    return [e for e in found if has_values([e]) or len(e.reply.tokens) > 3 or not has_values(found)]


def checked(
    golden: Run,
    run: Run,
    policy: Policy,
    exchanges: Sequence[Exchange],
    *,
    lists_all: bool = True,
    unsure_from: Mapping[str, int] | None = None,
    decode: Callable[[list[int]], str] | None = None,
) -> Check:
    """Of the run, only `exchanges` are compared. Without `lists_all`, a top list may have gaps.

    `unsure_from` has the step from which a reply's tokens may not be those that were generated.
    """
    own = {each.name: each for each in exchanges}

    def is_excused(failure: Failure) -> bool:
        # Replies differ in length, and where they stop is for the `stop` probe to judge.
        is_omission = failure.kind == "top_log_probs" and isinstance(failure.expected, int)
        is_unsure = (failure.step or 0) >= (unsure_from or {}).get(str(failure.request), math.inf)
        return failure.kind == "length" or (is_omission and not lists_all) or is_unsure

    scope = scope_of(golden, run, flaky=[key for key in run if key[0] not in own])
    return Check(own, Text(judge(scope, rule_for(policy, scope), is_excused), str(policy), decode))


class Evidence:
    """Some replies and their golden. `canaries` names those to plant."""

    def __init__(
        self,
        subject: Subject,
        exchanges: Sequence[Exchange],
        *,
        canaries: Collection[str] = (),
        lists_all: bool = True,
    ) -> None:
        self._subject, self._canaries, self._lists_all = subject, canaries, lists_all
        self.exchanges = list(exchanges)
        # Some servers give a sample's values after the temperature, and others before it.
        is_sampled = exchanges[0].request.temperature > 0
        self.run = run_of(exchanges, with_values=not is_sampled)
        self.golden = score_outputs(subject.reference, self.run)
        self._twins: dict[str, Twins] = {}
        self._unsure_from = {e.name: self._first_other_split(e) for e in exchanges}

    def check(
        self,
        precision: str,
        tolerance: float = 1.0,
        *,
        twins: Twins = "both",
        only: Sequence[Exchange] | None = None,
    ) -> Check:
        """`tolerance` multiplies the noise that is allowed."""
        self._calibrate(precision, twins)
        limit = tolerance * Calibrated(precision).limits["noise_ratio"]
        return checked(
            self.golden,
            self.run,
            Policy(precision, min_coverage=0.0, noise_ratio=limit),
            self.exchanges if only is None else only,
            lists_all=self._lists_all,
            unsure_from=self._unsure_from,
            decode=getattr(self._subject.tokenizer, "decode", None),
        )

    def screened(self, precision: str, tolerance: float) -> Check:
        """A failure must stand against both twins, but a pass needs only the cheaper check."""
        check = self.check(precision, tolerance, twins="fused")
        is_off = check.failures or check.findings.is_excused
        return self.check(precision, tolerance) if is_off else check

    def _first_other_split(self, exchange: Exchange) -> int:
        """The first step at which the reference's best token would spell the same text."""
        tokens, tokenizer = exchange.reply.tokens, self._subject.tokenizer
        if exchange.reply.retokenised:
            logits = self.golden[exchange.name].logits
            assert logits is not None
            for step, best in enumerate(on_host(logits).argmax(1).tolist()):
                rest, piece = tokenizer.decode(tokens[step:]), tokenizer.decode([best])
                if best != tokens[step] and rest.startswith(piece):
                    return step
        return len(tokens) + 1

    def _calibrate(self, precision: str, twins: Twins) -> None:
        if self._twins.get(precision) not in (twins, "both"):
            wanted = Wanted([PRECISIONS[precision]], True, twins == "both", self._canaries)
            with _quiet():
                calibrate(self._subject.reference, self.golden, wanted, None)
            self._twins[precision], self._canaries = twins, ()
        if precision not in scope_of(self.golden, self.run).precisions:
            raise NoTwinError(f"this model overflows in {precision}: state another precision")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the golden has no noise", RuntimeWarning)
        yield
