"""The verdict on one tensor, given its value in the port, in the model and in the twins."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from tenspan._core.dtype import as_dtype
from tenspan.interop.intake import operand
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.judging import Pair, judge_pair
from tenspan.testing.diffing.limits import MAX_LIMIT, Judgement, eps_of, summed_eps
from tenspan.testing.precisions import Precision
from tenspan.testing.replaying.noise import Noise
from tenspan.testing.replaying.substitution import Plan

MAX_HINTS = 8  # A hint takes several passes over its tensor.
# The rounding of float32's rotary angles grows with the position, and passes the floor here.
SHORT_CONTEXT = 128


class Judge:
    """Judges the tensors of one replay, in order."""

    def __init__(
        self, dump: Dump, precision: Precision, slack: float, tokens: int, *, hints: bool
    ) -> None:
        self._dump, self._precision, self._slack = dump, precision, slack
        self._eps = summed_eps(as_dtype(precision.dtype))
        if precision.name == "fp32":
            self._eps *= max(tokens / SHORT_CONTEXT, 1)
        self._hints_left, self._first_nonfinite = MAX_HINTS * hints, ""

    def eps(self, plan: Plan) -> float:
        stored = (self._dump.describe(part.source.name)[1] for part in plan.parts)
        return max(self._eps, *map(eps_of, stored))

    def shapes(self, name: str, plan: Plan) -> TensorDiff:
        shape, dtype = self._dump.describe(plan.parts[0].source.name)
        turned = sorted(filter((1).__ne__, shape)) == sorted(filter((1).__ne__, plan.shape))
        return TensorDiff(
            name,
            plan.label,
            problem=f"shape {shape}, expected {plan.shape}",
            hint="transposed" if turned else None,
            expected_shape=plan.shape,
            actual_shape=shape,
            expected_dtype=plan.dtype,
            actual_dtype=dtype.name,
        )

    def values(self, name: str, plan: Plan, actual: Any, expected: Any, noise: Noise) -> TensorDiff:
        is_float = expected.is_floating_point() or expected.is_complex()
        eps = self.eps(plan)
        judge = functools.partial(noise.judge, eps, self._slack)
        if not is_float:
            judge = functools.partial(self._integers, plan, actual)
        pair = judge_pair(name, plan.label, operand(actual), operand(expected), judge)
        tensor = replace(
            pair.tensor, actual_shape=self._dump.describe(plan.parts[0].source.name)[0]
        )
        if is_float and tensor.rel_l2 is not None:
            tensor = replace(tensor, noise_ratio=tensor.rel_l2 / noise.floored(eps).rel_l2)
        if tensor.ok:
            return tensor
        if tensor.nonfinite_mismatches:
            if self._first_nonfinite:
                problem = f"{tensor.problem}, after those in {self._first_nonfinite}"
                return replace(tensor, problem=problem, is_doubtful=True)
            self._first_nonfinite = name
        elif not is_float:
            tensor = replace(tensor, is_doubtful=plan.routing is None and any(noise.relative))
        elif MAX_LIMIT < (tensor.rel_l2 or 0) <= noise.limits(eps, self._slack).rel_l2:
            tensor = replace(tensor, is_doubtful=True)  # A correct engine is as far off.
        return self._hinted(pair._replace(tensor=tensor))

    def _hinted(self, pair: Pair) -> TensorDiff:
        self._hints_left -= 1
        return pair.hinted() if self._hints_left >= 0 else pair.tensor

    def _integers(self, plan: Plan, actual: Any, errors: Errors) -> Judgement:
        if not errors.tally.max_abs_error:
            return Judgement(None)
        if plan.routing is None:
            return Judgement("not exactly equal")
        is_allowed = plan.routing.allows(actual.long(), self._precision.eps).reshape(-1).numpy()
        wrong = np.count_nonzero(~is_allowed & (errors.by_row > 0))
        return Judgement(
            f"{wrong:,} tokens have other experts, without a near tie" if wrong else None
        )
