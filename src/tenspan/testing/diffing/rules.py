"""The rules that a diff can apply. Each is one class, which says where its limits come from."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass

from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.testing.diffing import limits
from tenspan.testing.diffing.errors import Errors
from tenspan.testing.diffing.limits import Judgement

Judge = Callable[[Errors], Judgement]


class Rule(abc.ABC):
    @property
    def tolerance(self) -> Tolerance | None:
        """The tolerance whose mismatches the rule needs counted."""
        return None

    def compared_part(self, name: str, t: Handle) -> Handle:
        """The tensor, with zeros for any values that the rule must not see."""
        return t

    @abc.abstractmethod
    def describe(self) -> str:
        """Where the limits come from, in words."""

    @abc.abstractmethod
    def judge_for(self, name: str, expected: Handle) -> Judge | None:
        """The function that judges this tensor, or None if the rule has no limits for it.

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
        return f"{whole}, {row} and {column} times the rounding of {source}"

    def judge_for(self, name: str, expected: Handle) -> Judge:
        return self.judge

    def judge(self, errors: Errors) -> Judgement:
        dtype = limits.rounding_dtype(errors, self.precision)
        found = limits.judge(errors, limits.for_dtype(errors, dtype, self.slack))
        problem = found.problem or limits.lone_element_problem(errors, dtype, self.slack)
        return found._replace(problem=problem)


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
