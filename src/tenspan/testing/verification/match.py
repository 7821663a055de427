"""What a report keeps of each output, which is what its page shows of each step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tenspan.testing.runs.output import Output, shared_prefix
from tenspan.testing.runs.run import Run
from tenspan.testing.runs.values import Key
from tenspan.testing.verification.figures import FACTOR_WITHOUT_LOGITS

LEADING_TOKENS = 8  # by which an output is recognised

_TELLING_VARIETY = 5
_NO_VALUES = np.empty(0)


@dataclass(slots=True)
class RowErrors:
    """Of the compared rows of one field of logits."""

    name: str
    first_step: int
    kl: np.ndarray  # divided by the factor squared
    first_masked: tuple[int, int] | None = None  # a row, and its tokens masked on one side only
    # The rest is found only for a policy that judges single logits.
    mismatches: np.ndarray | None = None  # None if no row has any
    outside: int = 0  # rows with a mismatch, or no token left in the run
    first_outside: int = 0
    first_mismatch: tuple[int, float, float] | None = None  # its token, expected and actual logit


class Match:
    """One output beside the golden's. It holds no logits, so a report may keep it."""

    # Until they are measured.
    factors = _NO_VALUES  # of each compared step
    log_probs = golden_log_probs = _NO_VALUES  # of the shared tokens
    sums: tuple[float, float] | None = None  # the golden's and the run's cum_log_prob
    logits = RowErrors("logits", 0, _NO_VALUES)
    context: Sequence[RowErrors] = ()  # several only if beams disagree
    leading_tops: Sequence[int] = ()  # the run's own first best tokens, unless it chose those

    def __init__(
        self, key: Key, golden_key: Key, golden: Run, output: Output, golden_output: Output
    ) -> None:
        self.key, self.golden_key, self.prompt = key, golden_key, list(golden.prompts[key[0]])
        self.tokens = self.golden_tokens = tokens = list(output.tokens)
        self.shared = len(tokens)  # leading tokens that are equal
        self.diverges = False
        self.drops_end = False  # the run is the golden but for its last end_id
        if tokens != (wanted := golden_output.tokens):
            self.golden_tokens, self.shared = list(wanted), shared_prefix(tokens, wanted)
            self.diverges = self.shared < min(len(tokens), len(wanted))
            self.drops_end = [*tokens, golden.end_id] == wanted
        self.compared = self.shared + self.diverges
        self.margins: dict[int, tuple[int, float]] = {}  # step: best token, margin

    @property
    def log_prob_errors(self) -> np.ndarray:
        factors = self.factors[: len(self.log_probs)]
        return log_prob_errors(self.log_probs, self.golden_log_probs, factors)

    @property
    def row_errors(self) -> list[RowErrors]:
        return [*self.context, self.logits]

    @property
    def has_values(self) -> bool:
        return bool(len(self.log_probs) or len(self.logits.kl) or self.sums)

    @property
    def mean_factor(self) -> float:
        return float(self.factors.mean()) if len(self.factors) else FACTOR_WITHOUT_LOGITS


def is_telling(tokens: Sequence[int]) -> bool:
    """Whether two requests are unlikely to give these tokens by chance, as they do a loop."""
    return len(set(tokens)) >= _TELLING_VARIETY


def log_prob_errors(actual: np.ndarray, expected: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Absolute, and divided by the factors."""
    errors = np.zeros(len(actual))  # two equal infinities have none
    np.subtract(actual, expected, out=errors, where=actual != expected)
    np.divide(np.abs(errors), factors, out=errors)
    return errors
