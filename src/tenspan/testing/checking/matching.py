"""Measuring each output against the golden's. No limit is applied here."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tenspan.interop.values import on_host
from tenspan.tensor import Tensor
from tenspan.testing.checking.failure import Failure, failure_at
from tenspan.testing.checking.figures import (
    ANY_LOGITS,
    FACTOR_WITHOUT_LOGITS,
    RowErrors,
    compare_rows,
    noise_factors,
    own_figures,
    unusable_rows,
)
from tenspan.testing.checking.policy import Policy
from tenspan.testing.checking.structure import Scope
from tenspan.testing.runs.holdings import context_logits_of
from tenspan.testing.runs.output import Output, shared_prefix
from tenspan.testing.runs.values import Key

_TELLING_VARIETY = 5


def _no_values() -> np.ndarray:
    return np.empty(0)


@dataclass
class Match:
    """One output beside the golden's. It holds no logits, so a report may keep it."""

    key: Key
    golden_key: Key
    prompt: list[int]
    tokens: list[int]
    golden_tokens: list[int]
    shared: int  # leading tokens that are equal
    drops_end: bool  # the run is the golden but for its last end_id
    factors: np.ndarray = field(default_factory=_no_values)  # of each compared step
    margins: dict[int, tuple[int, float]] = field(default_factory=dict)  # step: best token, margin
    log_probs: np.ndarray = field(default_factory=_no_values)  # of the shared tokens
    golden_log_probs: np.ndarray = field(default_factory=_no_values)
    sums: tuple[float, float] | None = None  # the golden's and the run's cum_log_prob
    logits: RowErrors = field(default_factory=lambda: RowErrors("logits"))
    context: list[RowErrors] = field(default_factory=list)  # several only if beams disagree
    top_tokens: np.ndarray = field(default_factory=_no_values)  # by the run's own logits

    @property
    def diverges(self) -> bool:
        return self.shared < min(len(self.tokens), len(self.golden_tokens))

    @property
    def compared(self) -> int:
        return self.shared + self.diverges

    @property
    def row_errors(self) -> list[RowErrors]:
        return [*self.context, self.logits]

    @property
    def has_values(self) -> bool:
        return bool(len(self.log_probs) or len(self.logits.kl) or self.sums)

    @functools.cached_property
    def log_prob_errors(self) -> np.ndarray:
        """Absolute, divided by the factors. Two equal infinities have none."""
        actual, expected = self.log_probs, self.golden_log_probs
        errors = np.zeros(len(actual))
        np.subtract(actual, expected, out=errors, where=actual != expected)
        return np.asarray(np.abs(errors) / self.factors[: len(errors)])

    @property
    def mean_factor(self) -> float:
        return float(self.factors.mean()) if len(self.factors) else FACTOR_WITHOUT_LOGITS


def is_telling(tokens: Sequence[int]) -> bool:
    """Whether two requests are unlikely to give these tokens by chance, as they do a loop."""
    return len(set(tokens)) >= _TELLING_VARIETY


def usable_logits(scope: Scope, logits: Tensor | None, rows: int) -> Tensor | None:
    """Without the padding, and only if there is a row for each token."""
    if logits is None or len(logits) != rows or logits.size == 0:
        return None
    if scope.vocab_size is None:
        return logits
    if scope.vocab_size > logits.shape[1]:
        raise ValueError(
            f"vocab_size={scope.vocab_size}, but some logits have only {logits.shape[1]} columns"
        )
    return logits[:, : scope.vocab_size]


def logits_of(scope: Scope, output: Output) -> Tensor | None:
    return usable_logits(scope, output.logits, len(output.tokens))


def log_probs_in(output: Output) -> np.ndarray | None:
    held = output.log_probs
    if held is None or len(held) != len(output.tokens):
        return None
    return on_host(held).astype(np.float64)


def margin_of(logits: Tensor, step: int, token: int, best: float) -> float:
    if not 0 <= token < logits.shape[1]:
        return math.inf
    return float(best) - float(logits[step, token].item())


class Measurement:
    """Every output's `matches`, and the `failures` found on the way, which no limit excuses."""

    def __init__(self, scope: Scope, policy: Policy) -> None:
        self.scope = scope
        self.failures: list[Failure] = []
        self._tolerance = ANY_LOGITS if policy._is_preset else policy._logits_tolerance
        self._compares_values = policy.name != "differs"
        self._is_greedy = (
            scope.run.temperature == 0 and not scope.is_search and self._compares_values
        )
        self._takes_any_beam = scope.is_search and policy._is_preset
        keys = [key for key in scope.paired_keys() if key not in scope.flaky]
        self.matches = [self._measure(key) for key in keys]
        self._measure_contexts()

    def _measure(self, key: Key) -> Match:
        golden, output = self.scope.golden, self.scope.run[key]
        golden_key = self._nearest_beam(key) if self._takes_any_beam else self.scope.golden_key(key)
        expected = golden[golden_key]
        match = Match(
            key,
            golden_key,
            list(golden.prompts[key[0]]),
            list(output.tokens),
            list(expected.tokens),
            shared_prefix(output.tokens, expected.tokens),
            drops_end=[*output.tokens, golden.end_id] == expected.tokens,
        )
        self._measure_logits(match, logits_of(self.scope, output), logits_of(self.scope, expected))
        self._measure_log_probs(match, output, expected)
        return match

    def _nearest_beam(self, key: Key) -> Key:
        """The golden beam with the longest shared prefix; of several, the one of the same rank."""
        golden, tokens = self.scope.golden, self.scope.run[key].tokens

        def nearness(other: Key) -> tuple[int, bool, bool]:
            expected = golden[other].tokens
            is_whole = expected in (tokens, [*tokens, golden.end_id])
            return shared_prefix(tokens, expected), is_whole, other == key

        beams = [(key[0], beam) for beam in range(golden.beam_width) if (key[0], beam) in golden]
        return max(beams, key=nearness)

    def _measure_logits(self, match: Match, actual: Tensor | None, expected: Tensor | None) -> None:
        count, starts_prompt = match.compared, len(match.prompt) == 1
        paired = 0
        if (pair := self._pair("logits", match.key, actual, expected)) and count:
            cut = pair[0][:count], pair[1][:count]
            match.logits = compare_rows("logits", *cut, 0, starts_prompt, self._tolerance)
            paired = count
        if expected is None:
            match.factors = np.full(count, FACTOR_WITHOUT_LOGITS)
        else:
            figures = match.logits.figures if paired else own_figures(expected[:count])
            if not paired and self._compares_values:  # the margins and factors come from these rows
                self._require_usable("logits", match.key, figures, 0, "golden")
            match.factors = noise_factors(figures, starts_prompt)
            self._measure_margins(match, expected, figures)
        if actual is not None:
            rest = own_figures(actual[paired:])
            self._require_usable("logits", match.key, rest, paired)
            self._check_choices(match, actual, np.concatenate([match.logits.figures, rest]))
        self._require_known_tokens(match, expected if actual is None else actual)

    def _pair(
        self, name: str, key: Key, actual: Tensor | None, expected: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        if actual is None or expected is None:
            return None
        if (widths := (expected.shape[1], actual.shape[1]))[0] != widths[1]:
            message = (
                f"{name} has {widths[1]} columns and the golden's {widths[0]}; "
                "if they are only padded differently, pass vocab_size"
            )
            self.failures.append(failure_at("shape", key, message, None, *widths))
            return None
        return (actual, expected) if self._compares_values else None

    def _measure_margins(self, match: Match, expected: Tensor, figures: np.ndarray) -> None:
        steps = [match.shared] if match.diverges else []
        if self.scope.golden.scored and self._is_greedy:
            best = figures["expected_top"][: match.shared].tolist()
            steps = [step for step, token in enumerate(best) if token != match.tokens[step]] + steps
        for step in steps:
            margin = margin_of(expected, step, match.tokens[step], figures["expected_max"][step])
            match.margins[step] = int(figures["expected_top"][step]), margin

    def _check_choices(self, match: Match, logits: Tensor, figures: np.ndarray) -> None:
        match.top_tokens = figures["actual_top"].copy()
        if not self._is_greedy:
            return
        found = _first_lesser_choice(match.tokens, logits, figures)
        if found and (self.scope.golden.scored or self._golden_is_greedy):
            step, gap = found
            message = f"a greedy token lies {gap:.3g} below the best of the run's own logits"
            tokens = int(match.top_tokens[step]), match.tokens[step]
            self.failures.append(failure_at("sampler", match.key, message, step, *tokens))

    @functools.cached_property
    def _golden_is_greedy(self) -> bool:
        """A golden made with a penalty, say, shows that tokens need not be maxima."""
        golden = self.scope.golden
        for output in (golden[key] for key in golden if golden[key].tokens):
            if (logits := logits_of(self.scope, output)) is None:
                return False
            figures = own_figures(logits)
            if _first_lesser_choice(output.tokens, logits, figures):
                return False
        return True

    def _require_usable(
        self, name: str, key: Key, figures: np.ndarray, first_step: int, owner: str = "run"
    ) -> None:
        for row in unusable_rows(figures)[:1]:
            message = f"the {owner}'s row has a NaN or +inf, or masks every token"
            self.failures.append(failure_at(name, key, message, first_step + int(row)))

    def _require_known_tokens(self, match: Match, logits: Tensor | None) -> None:
        """Past a divergence nothing else would notice filler, such as −1, among the tokens."""
        width = (self.scope.vocab_size or math.inf) if logits is None else logits.shape[1]
        # A greedy divergence is judged by its margin, which is infinite for such a token.
        start = match.compared if self._is_greedy else match.shared
        for step, token in enumerate(match.tokens[start:], start):
            if not 0 <= token < width:
                message = "the token is outside the vocabulary"
                self.failures.append(failure_at("token", match.key, message, step, None, token))
                return

    def _measure_log_probs(self, match: Match, output: Output, golden: Output) -> None:
        actual, expected = log_probs_in(output), log_probs_in(golden)
        if actual is not None and expected is not None and self._compares_values:
            match.log_probs, match.golden_log_probs = (
                actual[: match.shared],
                expected[: match.shared],
            )
        if actual is not None:
            paired = len(match.log_probs)
            for step in (paired + np.flatnonzero(~np.isfinite(actual[paired:]))[:1]).tolist():
                message, value = f"the run's log-prob is {actual[step]}", float(actual[step])
                self.failures.append(failure_at("log_probs", match.key, message, step, None, value))

        total, wanted = output.cum_log_prob, golden.cum_log_prob
        is_whole = match.tokens == match.golden_tokens or match.drops_end
        if total is not None and wanted is not None and is_whole and self._compares_values:
            # An engine that leaves out the end token may or may not count it in the sum.
            if match.drops_end and expected is not None:
                wanted = min(
                    wanted, wanted - float(expected[-1]), key=lambda sum_: abs(sum_ - total)
                )
            match.sums = wanted, total
        elif total is not None and not math.isfinite(total):
            message = f"the run's cum_log_prob is {total}"
            self.failures.append(failure_at("log_probs", match.key, message, None, None, total))

    def _measure_contexts(self) -> None:
        """A request's context logits count once, with its first beam, however many hold them."""
        scope = self.scope
        first_beams = {match.key[0]: match for match in reversed(self.matches)}
        for request, match in reversed(first_beams.items()):
            length, name = len(match.prompt), "context_logits"
            held = context_logits_of(scope.golden, request)
            expected = usable_logits(scope, held[0][1] if held else None, length)
            for beam, logits in context_logits_of(scope.run, request):
                actual = usable_logits(scope, logits, length)
                if pair := self._pair(name, (request, beam), actual, expected):
                    match.context.append(compare_rows(name, *pair, -length, True, self._tolerance))
                elif actual is not None:
                    self._require_usable(name, (request, beam), own_figures(actual), -length)


def _first_lesser_choice(
    tokens: list[int], logits: Tensor, figures: np.ndarray
) -> tuple[int, float] | None:
    """The first token that is no maximum of its row, and how far below that it lies."""
    tops, maxima = figures["actual_top"].tolist(), figures["actual_max"]
    for step, (token, top) in enumerate(zip(tokens, tops, strict=True)):
        if token != top and (gap := margin_of(logits, step, token, maxima[step])) > 0:
            return step, gap
    return None
