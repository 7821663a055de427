"""One replay: the model's run, those of its twins, and the verdict on each tensor."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tenspan._core.dtype import as_dtype
from tenspan.interop.intake import operand
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors, measure
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.judging import Pair, judge_pair
from tenspan.testing.diffing.limits import MAX_LIMIT, Judgement, eps_of, summed_eps
from tenspan.testing.diffing.names import is_inside_experts
from tenspan.testing.precisions import Precision
from tenspan.testing.replaying.noise import Noise
from tenspan.testing.replaying.reference import Reference
from tenspan.testing.replaying.routing import Router
from tenspan.testing.replaying.sources import Pairs
from tenspan.testing.replaying.spool import Spool
from tenspan.testing.replaying.substitution import Placed, Plan, Substitution, with_our_masks

STAGES = 3  # These are the two twins and the verdicts.
MAX_HINTS = 8  # A hint takes several passes over its tensor.
# The rounding of float32's rotary angles grows with the position, and passes the floor here.
SHORT_CONTEXT = 128
REROUTED = 2  # Other experts moved a row if its error is this many times the twins' worst.
LIKE_REROUTED = 3  # The port's error in such a row may be this many times as large.


class Passes:
    """Runs the model on the port's values at once. Its twins run for each call of `judged`."""

    def __init__(self, reference: Reference, dump: Dump, pairs: Pairs, spool: Spool) -> None:
        self._reference, self._dump, self._spool = reference, dump, spool
        self._substitution = Substitution(reference, dump, pairs)
        self.plans = self._substitution.plans
        self._peak_shares: dict[str, float] = {}
        self.embedding: Any = None  # This is the model's first output.
        reference.run(self._visit, observer=Router(self._substitution.routings))
        self.products = reference.products

    def _visit(self, outputs: dict[str, Any]) -> dict[str, Any]:
        if self.embedding is None and outputs:
            self.embedding = next(iter(outputs.values())).to("cpu", copy=True)
        return self._substitution.plan(self._keep, outputs)

    def _keep(self, name: str, t: Any, _: Placed) -> None:
        self._spool.add(name, t.cpu())
        if t.is_floating_point() and t.numel():
            share = float(max(t.max(), -t.min()) / t.norm())
            self._peak_shares[name] = share if share <= 1 else 0.0  # It is NaN for masks and zeros.

    def pair(self, name: str, placed: Placed | None = None) -> tuple[Any, Any]:
        """The port's value and the model's, as they are compared."""
        placed = placed or self.plans[name].placed(self._dump)
        expected = self._spool.read(name)
        actual = with_our_masks(placed.values, expected)
        return self._comparable(name, actual, placed), self._comparable(name, expected, placed)

    def _comparable(self, name: str, t: Any, placed: Placed) -> Any:
        t = placed.only_covered(t.cpu())
        return t if self.plans[name].routing is None else t.sort(-1).values

    def _errors(self, name: str, t: Any, placed: Placed) -> Errors:
        """Those of a twin's output."""
        expected = self._spool.read(name)
        twin = self._comparable(name, with_our_masks(t.cpu(), expected), placed)
        return measure(operand(twin), operand(self._comparable(name, expected, placed)))

    def judged(
        self, precision: Precision, slack: float, step: Callable[[], object]
    ) -> dict[str, TensorDiff]:
        """`step` is called once for each tensor in each of the `STAGES`."""
        noise = {name: Noise(peak_share=self._peak_shares.get(name, 0)) for name in self.plans}

        def add_noise(name: str, t: Any, placed: Placed) -> None:
            step()
            if t.numel():
                noise[name] = noise[name].including(self._errors(name, t, placed))

        routings = self._substitution.routings
        for routing in routings:
            routing.noise = 0.0
        for fused in (True, False):
            visit = functools.partial(self._substitution.repeat, add_noise)
            observer = Router(routings) if routings else None
            self._reference.run(visit, precision, fused=fused, observer=observer)

        judge = _Judge(self._dump, precision, slack, self._reference.tokens)
        tensors = {}
        for name, plan in self.plans.items():
            step()
            if plan.fits:
                tensors[name] = judge.values(name, plan, *self.pair(name), noise[name])
            else:
                tensors[name] = judge.shapes(name, plan)
        if routings and not all(tensors.values()):
            look = functools.partial(self._excuse_near_ties, judge, noise, tensors)
            visit = functools.partial(self._outside_experts, look)
            self._reference.run(visit, precision, observer=Router(routings, precision.eps))
        return tensors

    def _outside_experts(self, look: Any, outputs: dict[str, Any]) -> dict[str, Any]:
        outside = {name: t for name, t in outputs.items() if not is_inside_experts(name)}
        return self._substitution.repeat(look, outside)

    def _excuse_near_ties(
        self,
        judge: "_Judge",
        noise: dict[str, Noise],
        tensors: dict[str, TensorDiff],
        name: str,
        t: Any,
        placed: Placed,
    ) -> None:
        """`t` is from a twin that took the other expert at every near tie."""
        if tensors[name].ok or not t.is_floating_point() or tensors[name].nonfinite_mismatches:
            return
        actual, expected = self.pair(name, placed)
        twin = self._comparable(name, t, placed)
        moved, off = ((each.float() - expected).norm(dim=-1) for each in (twin, actual))
        usual = noise[name].floored(judge.eps(self.plans[name])).worst_row * expected.norm(dim=-1)
        is_rerouted = moved > REROUTED * usual
        is_excused = is_rerouted & (off <= LIKE_REROUTED * moved) & (off > usual)
        if not is_excused.any():
            return
        actual = torch.where(is_excused[..., None], expected, actual)
        # Attention hands a little of a rerouted token's change on to the others.
        twin = torch.where(is_rerouted[..., None], expected, twin)
        rest = noise[name].including(measure(operand(twin), operand(expected)))
        tensor = judge.values(name, self.plans[name], actual, expected, rest)
        if tensor.ok and is_excused.sum() > max((off > 0).sum() / 2, 2):
            problem = "most of its rows are off, as they would be with other experts at near ties"
            tensor = replace(tensors[name], problem=problem, is_doubtful=True)
        tensors[name] = replace(tensor, actual_dtype=tensors[name].actual_dtype)


class _Judge:
    """Judges the tensors of one replay, in order."""

    def __init__(self, dump: Dump, precision: Precision, slack: float, tokens: int) -> None:
        self._dump, self._precision, self._slack = dump, precision, slack
        self._eps = summed_eps(as_dtype(precision.dtype))
        if precision.name == "fp32":
            self._eps *= max(tokens / SHORT_CONTEXT, 1)
        self._hints, self._first_nonfinite = 0, ""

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
        self._hints += 1
        return pair.hinted() if self._hints <= MAX_HINTS else pair.tensor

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
