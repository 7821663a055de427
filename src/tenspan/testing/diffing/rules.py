"""The rules that a diff can apply. Each is one class, which says where its limits come from."""

import abc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.testing.diffing import limits
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors, RelativeErrors, measure, norms, shape_problem
from tenspan.testing.diffing.extremes import Extremes
from tenspan.testing.diffing.limits import Judgement

Judge = Callable[[Errors], Judgement]


class Rule(abc.ABC):
    @property
    def tolerance(self) -> Tolerance | None:
        """The tolerance whose mismatches the rule needs counted."""
        return None

    @abc.abstractmethod
    def describe(self) -> str:
        """Where the limits come from, in words."""

    @abc.abstractmethod
    def judge_for(self, name: str, expected: Handle) -> Judge:
        """The function that judges this tensor.

        It is asked for before the actual tensor is read, so a rule can read a tensor of its own
        without holding three at a time.
        """


@dataclass(frozen=True)
class ByPrecision(Rule):
    """The limits are multiples of the eps of `precision`, or else of a pair's coarser dtype."""

    precision: DType | None = None
    slack: float = 1

    def describe(self) -> str:
        whole, row, column = (f"{self.slack * factor:g}" for factor in limits.LIMITS_IN_EPS)
        source = self.precision or "the coarser dtype"
        return f"{whole}, {row} and {column} times the eps of {source}"

    def judge_for(self, name: str, expected: Handle) -> Judge:
        return self.judge

    def judge(self, errors: Errors) -> Judgement:
        return limits.judge(errors, limits.for_dtypes(errors, self.precision, self.slack))


@dataclass(frozen=True)
class ByBaseline(Rule):
    """The limits are multiples of the errors of a correct run."""

    baseline: Dump
    partners: Mapping[str, str]  # These are the baseline's names for the expected tensors.
    slack: float

    def describe(self) -> str:
        return f"{self.slack * limits.BASELINE_FACTOR:g} times the errors of {self.baseline.label}"

    def judge_for(self, name: str, expected: Handle) -> Judge:
        noise, extremes = self._noise(self.partners[name], expected)
        allowed = limits.extremes_for_baseline(extremes, self.slack)
        return lambda errors: limits.judge(
            errors, limits.for_baseline(errors, noise, self.slack), allowed
        )

    def _noise(self, name: str, expected: Handle) -> tuple[RelativeErrors, Extremes]:
        correct = self.baseline.read(name)
        if problem := shape_problem(correct, expected):
            raise self._refusal(name, problem)
        if not expected.size:
            return RelativeErrors(0, 0, 0), Extremes()
        errors = measure(correct, expected)
        if nonfinite := errors.tally.nonfinite_mismatches:
            # NaNs in the expected dump are for the diff itself to report.
            if nonfinite != norms(expected, expected).nonfinite_mismatches:
                raise self._refusal(name, limits.nonfinite_problem(errors.tally))
        elif errors.rel_l2 > limits.MAX_LIMIT:
            raise self._refusal(name, f"rel L2 is {limits.percent(errors.rel_l2)}")
        return errors.relative, errors.extremes

    def _refusal(self, name: str, problem: str | None) -> ValueError:
        return ValueError(
            f"{self.baseline.label}: the baseline must be a correct run on the same input, "
            f"but in {name!r}: {problem}"
        )


@dataclass(frozen=True)
class ByElement(Rule):
    """Every element must be within a tolerance, as in `compare`."""

    allowed: Tolerance

    @property
    def tolerance(self) -> Tolerance:
        return self.allowed

    def describe(self) -> str:
        return f"every element within atol={self.allowed.atol:g}, rtol={self.allowed.rtol:g}"

    def judge_for(self, name: str, expected: Handle) -> Judge:
        return self.judge

    def judge(self, errors: Errors) -> Judgement:
        if not (mismatches := errors.tally.mismatches):
            return Judgement(None)
        count = math.prod(errors.shape)
        outside = f"{mismatches:,} of {count:,} elements are outside the tolerance"
        return Judgement(limits.nonfinite_problem(errors.tally) or outside)
