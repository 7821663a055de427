"""Whether a sampled run's tokens could have been drawn as its settings say."""

import math
from collections.abc import Iterator

import numpy as np

from tenspan.testing.runs.run import Run
from tenspan.testing.softmax import host_rows, log_softmax
from tenspan.testing.verification.failure import UNKNOWN_TOKEN, UNUSABLE_ROW, Failure, failure_at
from tenspan.testing.verification.match import Match
from tenspan.testing.verification.matching import Measurement, logits_of
from tenspan.testing.verification.policy import Policy, allowance

MAX_SIGMAS = 4


def require_judgeable(golden: Run, run: Run, policy: Policy) -> None:
    if run.temperature == 0 or policy.name == "differs":
        return
    if not golden.scored or any(
        golden[key].tokens and golden[key].logits is None for key in golden
    ):
        raise ValueError(
            f"a run sampled at temperature {run.temperature:g} follows no golden: verify it "
            "against score(model, run) (`tenspan record --score`), which holds the model's logits "
            'for its own tokens, or use the policy "differs"'
        )


class Draws:
    """How far the summed log-prob of the draws lies from its expectation, in `sigmas`."""

    def __init__(self, measured: Measurement, policy: Policy) -> None:
        self._scope, self._policy = measured.scope, policy
        self._drawn = self._mean = self._variance = 0.0
        self.failures = [found for match in measured.matches for found in self._add(match)]
        excess = self._drawn - self._mean
        self.sigmas = excess / math.sqrt(self._variance) if self._variance > 0 else 0.0
        if abs(self.sigmas) > MAX_SIGMAS:
            self.failures.append(self._unlikely())

    def _add(self, match: Match) -> Iterator[Failure]:
        logits = logits_of(self._scope, self._scope.golden[match.golden_key])
        for place, rows in () if logits is None else host_rows(logits[: match.shared]):
            for step, row in enumerate(rows, place.start):
                if reason := self._add_draw(row, match.tokens[step], float(match.factors[step])):
                    yield failure_at("sampler", match.key, reason, step, None, match.tokens[step])

    def _add_draw(self, logits: np.ndarray, token: int, factor: float) -> str | None:
        """Counts one draw, or says why it was impossible."""
        run = self._scope.run
        if not 0 <= token < len(logits):
            return UNKNOWN_TOKEN
        scaled = logits / np.float64(run.temperature)
        if not np.isfinite(scaled.max()):
            return f"the golden's {UNUSABLE_ROW}"
        kept = _candidates(scaled, run.top_k, run.top_p)
        if scaled[token] < kept.min():
            # The run's own rounding may have let in a token that lies just outside.
            noise = self._noise(float(logits.max()), factor) / run.temperature
            scaled[token] += noise
            if scaled[token] < _candidates(scaled, run.top_k, _widened(run.top_p, noise)).min():
                return f"top_k={run.top_k} and top_p={run.top_p:g} give the token no chance"
            return None
        log_probs = log_softmax(kept)
        probs = np.exp(log_probs)
        mean = float(probs @ log_probs)
        self._drawn += float(scaled[token] - kept[0] + log_probs[0])
        self._mean += mean
        self._variance += float(probs @ (log_probs - mean) ** 2)
        return None

    def _noise(self, best_logit: float, factor: float) -> float:
        """How far apart the policy lets two logits move."""
        if self._policy._is_preset:
            return self._policy._limit("margin") * factor
        return 2 * float(allowance(self._policy._logits_tolerance, best_logit))

    def _unlikely(self) -> Failure:
        run = self._scope.run
        is_cold = self.sigmas > 0
        message = (
            f"the draws' summed log-prob, {self._drawn:.1f}, is {abs(self.sigmas):.1f}σ "
            f"{'above' if is_cold else 'below'} the {self._mean:.1f} expected at temperature "
            f"{run.temperature:g}, top_k={run.top_k}, top_p={run.top_p:g}"
        )
        cause = (
            "a lower temperature, top_k or top_p than the run states"
            if is_cold
            else "a higher temperature than the run states, or tokens not drawn from these logits"
        )
        return Failure(
            "sampler", expected=self._mean, actual=self._drawn, cause=cause, message=message
        )


def _candidates(scaled: np.ndarray, top_k: int, top_p: float) -> np.ndarray:
    """The logits that can be drawn: the best `top_k`, then the fewest that hold `top_p`."""
    kept = scaled[scaled > -np.inf]
    if 0 < top_k < len(kept):
        kept = kept[kept >= np.partition(kept, -top_k)[-top_k]]
    if top_p < 1:
        kept = np.sort(kept)[::-1]
        last = int(np.searchsorted(np.cumsum(np.exp(log_softmax(kept))), top_p))
        kept = kept[kept >= kept[min(last, len(kept) - 1)]]
    return kept


def _widened(top_p: float, noise: float) -> float:
    """The share of the best tokens that looks like `top_p` when their logits fall by `noise`."""
    return top_p / (top_p + (1 - top_p) * math.exp(-noise)) if top_p else 0.0
