"""Measuring each output against the golden's. No limit is applied here."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tenspan.interop.values import on_host
from tenspan.tensor import Tensor
from tenspan.testing.checking.comparing import Compared, Pair, RowErrors, compared_in_batches
from tenspan.testing.checking.failure import UNKNOWN_TOKEN, UNUSABLE_ROW, Failure, failure_at
from tenspan.testing.checking.figures import (
    ANY_LOGITS,
    FACTOR_WITHOUT_LOGITS,
    joined,
    noise_factors,
    own_figures,
    unusable_rows,
)
from tenspan.testing.checking.policy import Policy
from tenspan.testing.checking.structure import Scope
from tenspan.testing.runs.holdings import context_logits_of
from tenspan.testing.runs.output import Output, shared_prefix
from tenspan.testing.runs.run import Run
from tenspan.testing.runs.values import Key

LEADING_TOKENS = 8  # by which an output is recognised

_TELLING_VARIETY = 5
_NO_VALUES = np.empty(0)
_NO_LOGITS = RowErrors("logits", 0, _NO_VALUES, _NO_VALUES)


class Match:
    """One output beside the golden's. It holds no logits, so a report may keep it."""

    # Until they are measured.
    factors = _NO_VALUES  # of each compared step
    log_probs = golden_log_probs = _NO_VALUES  # of the shared tokens
    log_prob_errors = _NO_VALUES  # absolute, divided by the factors
    sums: tuple[float, float] | None = None  # the golden's and the run's cum_log_prob
    logits = _NO_LOGITS
    context: Sequence[RowErrors] = ()  # several only if beams disagree
    leading_tops: Sequence[int] = ()  # the first best tokens by the run's own logits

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
    return on_host(held)


def margin_of(logits: Tensor, step: int, token: int, best: float) -> float:
    if not 0 <= token < logits.shape[1]:
        return math.inf
    return float(best) - float(logits[step, token].item())


class _Started(NamedTuple):
    """A match whose logits are being compared."""

    match: Match
    output: Output
    golden_output: Output
    actual: Tensor | None
    expected: Tensor | None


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
        self.matches: list[Match] = []
        jobs = (self._start(key) for key in scope.paired if key not in scope.flaky)
        for batch in compared_in_batches(jobs, self._tolerance):
            for (match, _, _, actual, expected), compared in batch:
                self._measure_logits(match, actual, expected, compared)
                self.matches.append(match)
            self._measure_log_probs([started for started, _ in batch])
        if any(scope.run[key].context_logits is not None for key in scope.run):
            self._measure_contexts()

    def _start(self, key: Key) -> tuple[_Started, Pair | None]:
        scope = self.scope
        output, golden_key, golden_output = scope.paired[key]
        if self._takes_any_beam:
            golden_key = self._nearest_beam(key)
            golden_output = scope.golden[golden_key]
        match = Match(key, golden_key, scope.golden, output, golden_output)
        logits = logits_of(scope, output), logits_of(scope, golden_output)
        pair = None
        if (sides := self._pair("logits", key, *logits)) and (count := match.compared):
            pair = Pair("logits", sides[0][:count], sides[1][:count], 0, len(match.prompt) == 1)
        return _Started(match, output, golden_output, *logits), pair

    def _nearest_beam(self, key: Key) -> Key:
        """The golden beam with the longest shared prefix; of several, the one of the same rank."""
        golden, tokens = self.scope.golden, self.scope.run[key].tokens

        def nearness(other: Key) -> tuple[int, bool, bool]:
            expected = golden[other].tokens
            is_whole = expected in (tokens, [*tokens, golden.end_id])
            return shared_prefix(tokens, expected), is_whole, other == key

        beams = [(key[0], beam) for beam in range(golden.beam_width) if (key[0], beam) in golden]
        return max(beams, key=nearness)

    def _measure_logits(
        self,
        match: Match,
        actual: Tensor | None,
        expected: Tensor | None,
        compared: Compared | None,
    ) -> None:
        parts = []  # the figures of the run's rows
        if expected is None:
            match.factors = np.full(match.compared, FACTOR_WITHOUT_LOGITS)
        else:
            if compared is None:
                figures = own_figures(expected[: match.compared])
                if self._compares_values:  # the margins and factors come from these rows
                    self._require_usable("logits", match.key, figures, 0, "golden")
                match.factors = noise_factors(figures, slice(int(len(match.prompt) == 1)))
            else:
                match.logits, figures, match.factors = compared
                parts.append(figures)
            self._measure_margins(match, expected, figures)
        if actual is not None:
            if (paired := len(match.logits.kl)) < len(actual):
                parts.append(own_figures(actual[paired:]))
                self._require_usable("logits", match.key, parts[-1], paired)
            figures = np.concatenate(parts) if parts[1:] else parts[0]
            tops = figures["actual_top"].tolist()
            match.leading_tops = tops[:LEADING_TOKENS]
            if tops == match.tokens:
                return  # each is the best of its row, and so in the vocabulary
            self._check_choices(match, actual, figures)
        self._require_known_tokens(match, expected if actual is None else actual)

    def _pair(
        self, name: str, key: Key, actual: Tensor | None, expected: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        if actual is None or expected is None:
            return None
        wanted, found = expected.shape[1], actual.shape[1]
        if found != wanted:
            message = (
                f"{name} has {found} columns and the golden's {wanted}; "
                "if they are only padded differently, pass vocab_size"
            )
            self.failures.append(failure_at("shape", key, message, None, wanted, found))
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
        if not self._is_greedy:
            return
        found = _first_lesser_choice(match.tokens, logits, figures)
        if found and (self.scope.golden.scored or self._golden_is_greedy):
            step, gap = found
            message = f"a greedy token lies {gap:.3g} below the best of the run's own logits"
            tokens = int(figures["actual_top"][step]), match.tokens[step]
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
            message = f"the {owner}'s {UNUSABLE_ROW}"
            self.failures.append(failure_at(name, key, message, first_step + int(row)))

    def _require_known_tokens(self, match: Match, logits: Tensor | None) -> None:
        """Nothing else would notice filler, such as −1, past a divergence or on both sides."""
        width = (self.scope.vocab_size or math.inf) if logits is None else logits.shape[1]
        if not match.tokens or 0 <= min(match.tokens) <= max(match.tokens) < width:
            return
        # A greedy divergence is judged by its margin, which is infinite for such a token.
        judged = {*match.margins, *range(match.shared, match.compared)} if self._is_greedy else ()
        for step, token in enumerate(match.tokens):
            if not 0 <= token < width and step not in judged:
                self.failures.append(
                    failure_at("token", match.key, UNKNOWN_TOKEN, step, None, token)
                )
                return

    def _measure_log_probs(self, batch: list[_Started]) -> None:
        sides = [(log_probs_in(each.output), log_probs_in(each.golden_output)) for each in batch]
        paired = [
            (each.match, actual, expected)
            for each, (actual, expected) in zip(batch, sides, strict=True)
            if actual is not None and expected is not None
        ]
        if paired and self._compares_values:
            _measure_errors(paired)
        are_finite = np.isfinite(joined(actual for actual, _ in sides if actual is not None)).all()
        for (match, output, golden, _, _), (actual, expected) in zip(batch, sides, strict=True):
            if actual is not None and not are_finite:
                self._require_finite(match, actual)
            if output.cum_log_prob is not None:
                self._measure_sum(match, output.cum_log_prob, golden.cum_log_prob, expected)

    def _require_finite(self, match: Match, log_probs: np.ndarray) -> None:
        is_bad = ~np.isfinite(log_probs)
        # A paired one fails by its error, unless both sides have it: and +inf is no log-prob.
        is_bad[: len(match.log_probs)] &= (match.log_probs > 0) & (match.log_prob_errors == 0)
        for step in np.flatnonzero(is_bad)[:1].tolist():
            message, value = f"the run's log-prob is {log_probs[step]}", float(log_probs[step])
            self.failures.append(failure_at("log_probs", match.key, message, step, None, value))

    def _measure_sum(
        self, match: Match, total: float, wanted: float | None, expected: np.ndarray | None
    ) -> None:
        is_whole = match.tokens == match.golden_tokens or match.drops_end
        if wanted is not None and is_whole and self._compares_values:
            # An engine that leaves out the end token may or may not count it in the sum.
            if match.drops_end and expected is not None:
                wanted = min(
                    wanted, wanted - float(expected[-1]), key=lambda sum_: abs(sum_ - total)
                )
            match.sums = wanted, total
        elif not math.isfinite(total):
            message = f"the run's cum_log_prob is {total}"
            self.failures.append(failure_at("log_probs", match.key, message, None, None, total))

    def _measure_contexts(self) -> None:
        """A request's context logits count once, with its first beam, however many hold them."""
        batches = compared_in_batches(self._start_contexts(), self._tolerance)
        for match, compared in itertools.chain.from_iterable(batches):
            if compared is not None:
                match.context = (*match.context, compared.errors)

    def _start_contexts(self) -> Iterator[tuple[Match, Pair]]:
        scope = self.scope
        first_beams = {match.key[0]: match for match in reversed(self.matches)}
        for request, match in reversed(first_beams.items()):
            length, name = len(match.prompt), "context_logits"
            held = context_logits_of(scope.golden, request)
            expected = usable_logits(scope, held[0][1] if held else None, length)
            for beam, logits in context_logits_of(scope.run, request):
                actual = usable_logits(scope, logits, length)
                if pair := self._pair(name, (request, beam), actual, expected):
                    yield match, Pair(name, *pair, -length, True)
                elif actual is not None:
                    self._require_usable(name, (request, beam), own_figures(actual), -length)


def _measure_errors(paired: list[tuple[Match, np.ndarray, np.ndarray]]) -> None:
    """Of the run's and the golden's log-probs, for many outputs at once."""
    actual = joined(values[: match.shared] for match, values, _ in paired)
    expected = joined(values[: match.shared] for match, _, values in paired)
    errors = np.zeros(len(actual))  # two equal infinities have none
    np.subtract(actual, expected, out=errors, where=actual != expected)
    errors = np.abs(errors) / joined(match.factors[: match.shared] for match, _, _ in paired)
    start = 0
    for match, _, _ in paired:
        own = slice(start, start + match.shared)
        match.log_probs, match.golden_log_probs = actual[own], expected[own]
        match.log_prob_errors, start = errors[own], own.stop


def _first_lesser_choice(
    tokens: list[int], logits: Tensor, figures: np.ndarray
) -> tuple[int, float] | None:
    """The first token that is no maximum of its row, and how far below that it lies."""
    tops, maxima = figures["actual_top"].tolist(), figures["actual_max"]
    for step, (token, top) in enumerate(zip(tokens, tops, strict=True)):
        if token != top and (gap := margin_of(logits, step, token, maxima[step])) > 0:
            return step, gap
    return None
