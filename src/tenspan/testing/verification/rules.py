"""What every rule does to judge a measurement, and the rule that expects other tokens."""

import abc
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from tenspan.testing.runs import token_at
from tenspan.testing.verification.failure import Failure, failure_at
from tenspan.testing.verification.invariants import invariant_failures
from tenspan.testing.verification.lengths import length_failures
from tenspan.testing.verification.measurement import Match, Measurement, Method
from tenspan.testing.verification.scope import Scope
from tenspan.testing.verification.strength import Strength


class StepError(NamedTuple):
    """One error of one step, for a page to show."""

    step: int
    description: str
    share: float  # Of its limit.


class Rule(abc.ABC):
    """Decides what in a measurement fails. It keeps nothing but its name and its limits."""

    POLICIES: ClassVar[Mapping[str, Mapping[str, float]]]  # The default limits, by policy name.
    follows_golden: ClassVar[bool] = True  # A run passes by agreeing with the golden.

    def __init__(self, name: str, limits: Mapping[str, float] | None = None) -> None:
        self.name, self.limits = name, self.POLICIES[name] if limits is None else limits

    @abc.abstractmethod
    def method(self, scope: Scope) -> Method:
        """How to measure `scope`. It raises `ValueError` if this rule cannot judge that."""

    def failures(self, measured: Measurement) -> Iterator[Failure]:
        yield from invariant_failures(measured)
        yield from length_failures(measured, functools.partial(self._may_stop, measured))
        yield from self._own_failures(measured)
        yield from self._coverage(measured)

    @abc.abstractmethod
    def divergences(self, measured: Measurement) -> Iterator[Failure]:
        """The divergences that this rule tolerates."""

    def step_errors(self, match: Match, steps: Sequence[int]) -> Iterator[StepError]:
        return iter(())

    def doubts(self, measured: Measurement) -> Iterator[str]:
        """Why a run without failures is inconclusive, whatever canaries the golden has."""
        return iter(())

    def strength(self, measured: Measurement) -> Strength | None:
        """Its doubts make a run without failures inconclusive too."""
        return None

    def alternatives(
        self, measured: Measurement, failures: list[Failure]
    ) -> Iterator[tuple[Method, str]]:
        """How else a correct engine may round, and the doubt if the run has no failures by that."""
        return iter(())

    def looser_policies(self, scope: Scope) -> list[str]:
        """The presets to try, strictest first, to learn whether rounding explains a failure."""
        return []

    @abc.abstractmethod
    def _own_failures(self, measured: Measurement) -> Iterator[Failure]: ...

    def _may_stop(self, measured: Measurement, match: Match) -> bool:
        """Whether an output that stops before the golden's may have left out an end token."""
        return False

    def _coverage(self, measured: Measurement) -> Iterator[Failure]:
        least, coverage = self.limits.get("min_coverage", 0.0), measured.coverage
        is_low = coverage < least or (self.follows_golden and not coverage)
        # With no output to compare, the missing outputs say it all, unless every one is flaky.
        if is_low if measured.matches else measured.scope.pairs:
            counts = f"{measured.compared_tokens} of {measured.scope.golden_tokens}"
            message = f"only {counts} tokens were compared"
            if any(match.aligned.diverges for match in measured.matches):
                message += "; verify against score(model, run), which cannot diverge"
            yield Failure("coverage", expected=least, actual=coverage, message=message)


class Differs(Rule):
    """Every output must differ from the golden's, as it does when sampling is on."""

    POLICIES: ClassVar = {"differs": {}}
    follows_golden = False

    def method(self, scope: Scope) -> Method:
        return Method(compares_values=False)

    def divergences(self, measured: Measurement) -> Iterator[Failure]:
        for match in measured.matches:
            if match.aligned.diverges:
                yield divergence_of(match, "it differs, as it should")

    def _own_failures(self, measured: Measurement) -> Iterator[Failure]:
        for match in measured.matches:
            if not match.aligned.diverges:
                message = "it equals the golden, but a sampled output should differ"
                yield failure_at("token", match.key, message)
        matches = measured.matches if measured.scope.is_sampled else ()
        for request, group in itertools.groupby(matches, lambda match: match.key[0]):
            samples = [match.aligned.tokens for match in group]
            if samples.count(samples[0]) == len(samples) > 1:
                message = f"its {len(samples)} samples are all the same"
                yield Failure("sampler", request, message=message)


def divergence_of(match: Match, message: str) -> Failure:
    aligned, step = match.aligned, match.aligned.shared
    margin = match.margins[step].gap if step in match.margins else None
    tokens = aligned.golden_tokens[step], token_at(aligned.tokens, step)
    return failure_at("token", match.key, message, step, *tokens, margin)
