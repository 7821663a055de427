"""Measuring each output against the golden's. No limit is applied here."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tenspan.interop.values import on_host
from tenspan.tensor import Tensor
from tenspan.testing.runs.holdings import context_logits_of
from tenspan.testing.runs.output import Output, shared_prefix
from tenspan.testing.runs.values import Key
from tenspan.testing.verification.comparing import Compared, Pair, compared_in_batches
from tenspan.testing.verification.failure import UNKNOWN_TOKEN, UNUSABLE_ROW, Failure, failure_at
from tenspan.testing.verification.figures import (
    ANY_LOGITS,
    FACTOR_WITHOUT_LOGITS,
    noise_factors,
    own_figures,
    unusable_rows,
)
from tenspan.testing.verification.line_fit import LineFit
from tenspan.testing.verification.match import LEADING_TOKENS, Match, RowErrors
from tenspan.testing.verification.policy import Policy
from tenspan.testing.verification.series import in_pieces, joined
from tenspan.testing.verification.statistics import Totals
from tenspan.testing.verification.structure import Scope

# A step, the best token of its row, and how far below that the chosen one lies.
_LesserChoice = tuple[int, int, float]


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


@dataclass(slots=True)
class _Started:
    """A match whose logits are being looked at."""

    match: Match
    output: Output
    golden_output: Output
    actual: Tensor | None
    expected: Tensor | None
    chose_tops: bool = True  # so far
    lesser_choice: _LesserChoice | None = None  # the first


class Measurement:
    """Every output's `matches`, their `totals`, and the `failures` that no limit excuses."""

    def __init__(self, scope: Scope, policy: Policy) -> None:
        self.scope = scope
        self.failures: list[Failure] = []
        self._tolerance = ANY_LOGITS if policy._is_preset else policy._logits_tolerance
        self._compares_values = policy.name != "differs"
        self._is_greedy = (
            scope.run.temperature == 0 and not scope.is_search and self._compares_values
        )
        self._judges_every_margin = self._is_greedy and scope.golden.scored
        self._takes_any_beam = scope.is_search and policy._is_preset
        self.matches: list[Match] = []
        generated, context = LineFit(), LineFit()
        jobs = (self._start(*each) for each in scope.paired() if each[0] not in scope.flaky)
        for batch in compared_in_batches(jobs, self._tolerance, generated):
            self._measure_log_probs([each for each, piece in batch if self._advance(each, piece)])
        if any("context_logits" in output._fields for output in scope.run._outputs.values()):
            for _ in compared_in_batches(self._start_contexts(), self._tolerance, context):
                pass
        judges_margins = self._is_greedy and any(
            scope.golden[match.golden_key].logits is not None for match in self.matches
        )
        self.totals = Totals(self.matches, generated, context, judges_margins)

    def _start(
        self, key: Key, output: Output, golden_key: Key, golden_output: Output
    ) -> tuple[_Started, Pair | int]:
        scope = self.scope
        if self._takes_any_beam:
            golden_key = self._nearest_beam(key)
            golden_output = scope.golden[golden_key]
        match = Match(key, golden_key, scope.golden, output, golden_output)
        self.matches.append(match)
        match.factors = np.empty(count := match.compared)
        logits = logits_of(scope, output), logits_of(scope, golden_output)
        started = _Started(match, output, golden_output, *logits)
        if not ((sides := self._pair("logits", key, *logits)) and count):
            return started, len(match.tokens)
        match.logits = RowErrors("logits", 0, np.empty(count))
        pair = Pair(sides[0][:count], sides[1][:count], match.logits, len(match.prompt) == 1)
        return started, pair

    def _nearest_beam(self, key: Key) -> Key:
        """The golden beam with the longest shared prefix; of several, the one of the same rank."""
        golden, tokens = self.scope.golden, self.scope.run[key].tokens
        if golden[key].tokens == tokens:
            return key

        def nearness(other: Key) -> tuple[int, bool, bool]:
            expected = golden[other].tokens
            is_whole = expected in (tokens, [*tokens, golden.end_id])
            return shared_prefix(tokens, expected), is_whole, other == key

        beams = [(key[0], beam) for beam in range(golden.beam_width) if (key[0], beam) in golden]
        return max(beams, key=nearness)

    def _advance(self, started: _Started, piece: Compared | None) -> bool:
        """Whether the output's logits are now all measured."""
        match, actual, expected = started.match, started.actual, started.expected
        if piece is not None:
            self._see_golden_rows(started, *piece)
            self._see_run_rows(started, piece.start, piece.figures)
            if piece.start + len(piece.figures) < match.compared:
                return False
        elif expected is None:
            match.factors.fill(FACTOR_WITHOUT_LOGITS)
        else:
            rows = own_figures(expected[: match.compared])
            if self._compares_values:  # the margins and factors come from these rows
                rows = self._usable("logits", match.key, rows, 0, "golden")
            for start, figures in rows:
                factors = noise_factors(figures, slice(int(len(match.prompt) == 1 and not start)))
                self._see_golden_rows(started, start, figures, factors)
        if actual is not None:
            if (paired := len(match.logits.kl)) < len(actual):
                for rest in self._usable("logits", match.key, own_figures(actual, paired), 0):
                    self._see_run_rows(started, *rest)
            if started.chose_tops:
                return True  # each is the best of its row, and so in the vocabulary
            self._require_greedy(match, started.lesser_choice)
        self._require_known_tokens(match, expected if actual is None else actual)
        return True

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

    def _see_golden_rows(
        self, started: _Started, start: int, figures: np.ndarray, factors: np.ndarray
    ) -> None:
        match, stop = started.match, start + len(figures)
        match.factors[start:stop] = factors
        steps = [match.shared] if match.diverges and stop == match.compared else []
        if self._judges_every_margin:
            best = enumerate(figures["expected_top"][: match.shared - start].tolist(), start)
            steps = [step for step, token in best if token != match.tokens[step]] + steps
        for step in steps:
            assert started.expected is not None
            row = figures[step - start]
            margin = margin_of(started.expected, step, match.tokens[step], row["expected_max"])
            match.margins[step] = int(row["expected_top"]), margin

    def _see_run_rows(self, started: _Started, start: int, figures: np.ndarray) -> None:
        match, tops = started.match, figures["actual_top"].tolist()
        if tops == match.tokens[start : start + len(tops)]:
            return
        started.chose_tops = False
        if start < LEADING_TOKENS:
            leading = list(match.leading_tops or match.tokens[:LEADING_TOKENS])
            leading[start : start + len(tops)] = tops[: LEADING_TOKENS - start]
            match.leading_tops = leading
        if self._is_greedy and started.lesser_choice is None:
            assert started.actual is not None
            started.lesser_choice = _lesser_choice(match.tokens, started.actual, start, figures)

    def _require_greedy(self, match: Match, found: _LesserChoice | None) -> None:
        if found and (self.scope.golden.scored or self._golden_is_greedy):
            step, top, gap = found
            message = f"a greedy token lies {gap:.3g} below the best of the run's own logits"
            self.failures.append(
                failure_at("sampler", match.key, message, step, top, match.tokens[step])
            )

    @functools.cached_property
    def _golden_is_greedy(self) -> bool:
        """A golden made with a penalty, say, shows that tokens need not be maxima."""
        golden = self.scope.golden
        for output in (golden[key] for key in golden if golden[key].tokens):
            if (logits := logits_of(self.scope, output)) is None:
                return False
            if any(_lesser_choice(output.tokens, logits, *rows) for rows in own_figures(logits)):
                return False
        return True

    def _usable(
        self,
        name: str,
        key: Key,
        rows: Iterator[tuple[int, np.ndarray]],
        first_step: int,
        owner: str = "run",
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Passes on `own_figures`, and fails the first row among them that is no distribution."""
        for start, figures in rows:
            yield start, figures
            for row in unusable_rows(figures)[:1].tolist():
                message = f"the {owner}'s {UNUSABLE_ROW}"
                self.failures.append(failure_at(name, key, message, first_step + start + row))
                yield from rows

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
            _keep_log_probs(paired)
        held = in_pieces(actual for actual, _ in sides if actual is not None)
        are_finite = all(np.isfinite(piece).all() for piece in held)
        for each, (actual, expected) in zip(batch, sides, strict=True):
            if actual is not None and not are_finite:
                self._require_finite(each.match, actual)
            if (total := each.output.cum_log_prob) is not None:
                self._measure_sum(each.match, total, each.golden_output.cum_log_prob, expected)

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

    def _start_contexts(self) -> Iterator[tuple[None, Pair]]:
        """A request's context logits count once, with its first beam, however many hold them."""
        scope = self.scope
        for request, beams in itertools.groupby(self.matches, lambda match: match.key[0]):
            match = next(beams)
            length, name = len(match.prompt), "context_logits"
            held = context_logits_of(scope.golden, request)
            expected = usable_logits(scope, held[0][1] if held else None, length)
            for beam, logits in context_logits_of(scope.run, request):
                actual = usable_logits(scope, logits, length)
                if pair := self._pair(name, (request, beam), actual, expected):
                    match.context = (*match.context, RowErrors(name, -length, np.empty(length)))
                    yield None, Pair(*pair, match.context[-1], True)
                elif actual is not None:
                    for _ in self._usable(name, (request, beam), own_figures(actual), -length):
                        pass


def _keep_log_probs(paired: list[tuple[Match, np.ndarray, np.ndarray]]) -> None:
    """Copies the run's and the golden's, for many outputs at once."""
    actual = joined(values[: match.shared] for match, values, _ in paired)
    expected = joined(values[: match.shared] for match, _, values in paired)
    start = 0
    for match, _, _ in paired:
        own = slice(start, start + match.shared)
        match.log_probs, match.golden_log_probs, start = actual[own], expected[own], own.stop


def _lesser_choice(
    tokens: list[int], logits: Tensor, start: int, figures: np.ndarray
) -> _LesserChoice | None:
    """The first token that is no maximum of its row, among the rows from `start` on."""
    maxima = figures["actual_max"]
    for step, top in enumerate(figures["actual_top"].tolist(), start):
        token = tokens[step]
        if token != top and (gap := margin_of(logits, step, token, maxima[step - start])) > 0:
            return step, top, gap
    return None
