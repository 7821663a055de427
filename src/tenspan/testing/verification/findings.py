"""Running the stages on a scope, and the finished findings that the text and the page show."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tenspan.ops.comparison.result import Verdict
from tenspan.testing.runs import FIELDS, is_from_reference
from tenspan.testing.verification.best_beams import missed_searches
from tenspan.testing.verification.causes import with_causes
from tenspan.testing.verification.failure import KINDS, Failure
from tenspan.testing.verification.fixed_limits import LIMITS
from tenspan.testing.verification.measure import measure
from tenspan.testing.verification.measurement import Match, Measurement
from tenspan.testing.verification.noise import BEST_ENTRIES
from tenspan.testing.verification.rules import Rule
from tenspan.testing.verification.sampler_canaries import is_blurred, passes_greedy
from tenspan.testing.verification.scope import Scope, has_whole_rows
from tenspan.testing.verification.strength import Strength, missed_stops

_LEADING_FAILURES, _LEADING_CAUSES = 8, 3


class Metric(NamedTuple):
    name: str
    value: float
    limit: float | None


class Extent(NamedTuple):
    """How much was compared, so that a pass claims no more than that."""

    tokens: int
    golden_tokens: int
    coverage: float
    fields: list[str]
    uncompared_fields: list[str]
    has_only_tokens: bool  # The golden has values, and the run has none.
    flaky_outputs: int
    unjudged_beams: int
    unjudged_choices: bool  # A scored golden without logits cannot say what the model prefers.
    is_self_comparison: bool
    may_be_swapped: bool  # Only the run was recorded from a reference model.
    has_copies: bool  # A scored run's equal beams were taken for copies of a greedy output.
    has_beams: bool
    lacks_beams: bool
    has_unweighed_beams: bool  # They diverge where the golden has only its own token's log-prob.
    lacks_rows: bool  # It is greedy, and only the golden shows which tokens were the best.
    has_experts: bool
    has_draws: bool
    has_blurred_draws: bool
    is_bare_sample: bool
    passes_greedy: bool  # It was sampled, but too little for the draws to show that.
    unseen_from: int | None  # The golden has positions from here on, and none was compared.
    unlikely_from: int | None  # The vocabulary has ids from here on, and none was ever likely.
    precisions: list[str]  # Those whose noise the golden holds.
    loaded_in: object  # The 16-bit dtype from which the golden's model was converted, or None.
    has_unjudged_stops: bool  # An output diverges, and nothing says where it should stop.
    missed_stops: list[str]
    missed_searches: list[str]
    passed_end: object  # An end token of the model that a scored run goes on past, or None.


@dataclass(frozen=True)
class Findings:
    """It holds neither run, so it keeps no logits alive."""

    rule: Rule
    failures: list[Failure]
    divergences: list[Failure]
    stats: dict[str, float | None]
    extent: Extent
    matches: list[Match]
    strength: Strength | None
    doubts: list[str]
    is_excused: bool  # The first of the doubts stands in the place of failures.

    @property
    def verdict(self) -> Verdict:
        if self.failures:
            return "fail"
        return "inconclusive" if self.doubts else "pass"

    @property
    def metrics(self) -> list[Metric]:
        values = [(name, self.stats[name]) for name in LIMITS]
        limits = {name: limit for name, limit in self.rule.limits.items() if math.isfinite(limit)}
        if self.strength and self.strength.limit is not None:
            values.insert(0, ("noise_ratio", self.strength.noise_ratio))
            limits["noise_ratio"] = self.strength.limit
        return [Metric(n, v, limits.get(n)) for n, v in values if v is not None]

    @property
    def leading_causes(self) -> list[str]:
        causes = Counter(failure.cause for failure in self.failures if failure.cause)
        return [cause for cause, _ in causes.most_common(_LEADING_CAUSES)]

    @property
    def leading_failures(self) -> list[Failure]:
        """The first few of each kind."""
        kinds = [list(group) for _, group in itertools.groupby(self.failures, lambda f: f.kind)]
        in_turns = [f for turn in itertools.zip_longest(*kinds) for f in turn if f is not None]
        chosen = set(map(id, in_turns[: max(_LEADING_FAILURES, len(kinds))]))
        return [failure for failure in self.failures if id(failure) in chosen]


def judge(
    scope: Scope, rule: Rule, is_excused: Callable[[Failure], bool] = lambda _: False
) -> Findings:
    def failures_of(measured: Measurement) -> Iterator[Failure]:
        return _distinct(itertools.filterfalse(is_excused, rule.failures(measured)))

    measured, excuses = measure(scope, rule.method(scope)), []
    failures = sorted(failures_of(measured), key=lambda failure: KINDS.index(failure.kind))
    for method, doubt in rule.alternatives(measured, failures) if failures else ():
        if not any(failures_of(measure(scope, method))):
            failures, excuses = [], [doubt]
            break
    if failures and rule.follows_golden:
        failures = with_causes(failures, measured, rule)
    divergences = list(rule.divergences(measured))
    extent = _extent(measured, divergences)
    stats, strength = measured.stats(), rule.strength(measured)
    doubts = []
    if not failures:
        doubts = [*excuses, *rule.doubts(measured), *(strength.doubts if strength else ())]
    found = failures, divergences, stats, extent, measured.matches, strength, doubts
    return Findings(rule, *found, is_excused=bool(excuses))


def _distinct(failures: Iterable[Failure]) -> Iterator[Failure]:
    """Of several failures of one kind at one step, the first says enough."""
    seen = set()
    for failure in failures:
        place = failure.kind, failure.request, failure.beam, failure.step
        if failure.step is None or place not in seen:
            seen.add(place)
            yield failure


def _unlikely_from(measured: Measurement) -> int | None:
    """Added tokens come last, and a port that loses them is right wherever they are unlikely."""
    if measured.noise is None:
        return None
    rows = measured.noise.new.rows
    first = int(rows.tokens[:, :BEST_ENTRIES].max(initial=0)) + 1
    return first if first < rows.shape[1] else None


def _extent(measured: Measurement, divergences: list[Failure]) -> Extent:
    scope = measured.scope
    counts = {
        "log_probs": measured.log_prob_errors.size,
        "top_log_probs": sum(match.top is not None for match in measured.matches),
        "logits": len(measured.generated_fit.slopes),
        "context_logits": len(measured.context_fit.slopes),
    }
    held = {name for match in measured.matches for name in scope.run[match.key].fields}
    is_implied = "top_log_probs" not in held  # Logits give log-probs that the run does not hold.
    summed = (match for match in measured.matches if match.cum_log_prob is not None)
    sums = [m.golden_cum_log_prob is not None or len(m.own_log_probs) > 0 for m in summed]
    aligned = (match.aligned for match in measured.matches)
    held_up_to = max((scope.first_position(a) + len(a.golden_tokens) for a in aligned), default=0)
    return Extent(
        min(measured.compared_tokens, scope.golden_tokens),
        scope.golden_tokens,
        measured.coverage,
        fields=[name for name in FIELDS if counts[name] and (name in held or is_implied)],
        uncompared_fields=[name for name in FIELDS if name in held and not counts[name]]
        + ["cum_log_prob"] * (bool(sums) and not any(sums)),
        has_only_tokens=not held and any(pair.golden_output.fields for pair in scope.pairs),
        flaky_outputs=sum(pair.key in scope.flaky for pair in scope.pairs),
        unjudged_beams=sum(d.step == 0 for d in divergences) * measured.method.nearest_beam,
        unjudged_choices=scope.golden.scored
        and measured.method.compares_values
        and not any(has_whole_rows(pair.golden_output) for pair in scope.pairs),
        is_self_comparison=scope.golden is scope.run,
        may_be_swapped=is_from_reference(scope.run) and not is_from_reference(scope.golden),
        has_copies=scope.beams > 1 and scope.is_greedy and scope.golden.scored,
        has_beams=scope.beams > 1,
        lacks_beams=scope.lacks_beams,
        has_unweighed_beams=scope.is_search
        and any(m.aligned.diverges and not m.margins for m in measured.matches),
        lacks_rows=measured.is_greedy and not any(m.shows_choices for m in measured.matches),
        has_draws=bool(measured.draws),
        has_blurred_draws=is_blurred(measured.draws or {}, measured.own_draws),
        is_bare_sample=measured.is_bare_sample,
        has_experts=bool(measured.noise and measured.noise.flip),
        passes_greedy=bool(measured.draws) and passes_greedy(measured.draws or {}),
        unseen_from=measured.reach if measured.reach < held_up_to else None,
        unlikely_from=_unlikely_from(measured),
        precisions=sorted(scope.precisions),
        loaded_in=scope.golden.meta.get("loaded_in"),
        has_unjudged_stops=scope.stops_for_other_reasons
        and any(match.aligned.diverges for match in measured.matches),
        missed_stops=list(missed_stops(measured)),
        missed_searches=list(missed_searches(measured)),
        passed_end=scope.golden.meta.get("passed_end"),
    )
