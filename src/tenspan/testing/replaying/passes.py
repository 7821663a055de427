"""One replay: the model's run, those of its twins, and the verdicts that follow."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tenspan.interop.intake import operand
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors, measure
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.names import is_inside_experts
from tenspan.testing.precisions import Precision
from tenspan.testing.replaying.judging import Judge
from tenspan.testing.replaying.noise import Noise
from tenspan.testing.replaying.reference import Reference
from tenspan.testing.replaying.routing import Router
from tenspan.testing.replaying.sources import Pairs
from tenspan.testing.replaying.spool import Spool
from tenspan.testing.replaying.substitution import Placed, Substitution, with_our_masks

STAGES = 2  # These are the first twin and its verdicts.
REROUTED = 2  # Other experts moved a row if its error is this many times the twins' worst.
LIKE_REROUTED = 3  # The port's error in such a row may be this many times as large.
_LAYER = re.compile(r"(.+\.)[0-9]+(#[0-9]+)?")


class Passes:
    """Runs the model on the port's values at once. Its twins run for each call of `judged`."""

    def __init__(self, reference: Reference, dump: Dump, pairs: Pairs, spool: Spool) -> None:
        self._reference, self._dump, self._spool = reference, dump, spool
        self._substitution = Substitution(reference, dump, pairs)
        self.plans = self._substitution.plans
        self._peak_shares: dict[str, float] = {}
        self._layer_peaks: dict[str, float] = {}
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
            low, high = t.aminmax()
            peak = own = max(-float(low), float(high))
            if layer := _LAYER.fullmatch(name):
                peak = max(own, self._layer_peaks.get(layer[1], 0))
                self._layer_peaks[layer[1]] = own
            size = float(t.norm())
            self._peak_shares[name] = peak / size if 0 < size < math.inf else 0.0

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
        """Those of a twin's output. Extremes are costly, and only logits have them by right."""
        expected = self._spool.read(name)
        twin = self._comparable(name, with_our_masks(t.cpu(), expected), placed)
        pair = operand(twin), operand(self._comparable(name, expected, placed))
        return measure(*pair, needs_extremes=lambda _: self._is_last(name))

    def _is_last(self, name: str) -> bool:
        return self.plans[name].products == self.products and self.plans[name].routing is None

    def judged(
        self, precision: Precision, slack: float, step: Callable[[], object]
    ) -> dict[str, TensorDiff]:
        """`step` is called once for each tensor in each of the `STAGES`, and maybe again."""
        noise = {
            name: Noise(is_logits=self._is_last(name), peak_share=self._peak_shares.get(name, 0))
            for name in self.plans
        }
        tensors: dict[str, TensorDiff] = {}
        routings = self._substitution.routings

        def add_noise(name: str, t: Any, placed: Placed) -> None:
            step()
            if t.numel() and not tensors.get(name):
                noise[name] = noise[name].including(self._errors(name, t, placed))

        # A second twin can only widen the limits, so it need look only at what has failed.
        for fused in (True, False):
            visit = functools.partial(self._substitution.repeat, add_noise)
            observer = Router(routings) if routings else None
            self._reference.run(visit, precision, fused=fused, observer=observer)
            judge = Judge(self._dump, precision, slack, self._reference.tokens, hints=not fused)
            for name, plan in self.plans.items():
                step()
                if not plan.fits:
                    tensors[name] = judge.shapes(name, plan)
                elif not tensors.get(name):
                    tensors[name] = judge.values(name, plan, *self.pair(name), noise[name])
            if all(tensors.values()):
                return tensors
        if routings:
            look = functools.partial(self._excuse_near_ties, judge, noise, tensors)
            visit = functools.partial(self._outside_experts, look)
            self._reference.run(visit, precision, observer=Router(routings, precision.eps))
        return tensors

    def _outside_experts(self, look: Any, outputs: dict[str, Any]) -> dict[str, Any]:
        outside = {name: t for name, t in outputs.items() if not is_inside_experts(name)}
        return self._substitution.repeat(look, outside)

    def _excuse_near_ties(
        self,
        judge: Judge,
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
