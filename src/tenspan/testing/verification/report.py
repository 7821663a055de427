"""What `verify` found."""

import dataclasses
import itertools
from collections import Counter
from typing import Any, NamedTuple

from tenspan.ops.comparison.result import strict_json
from tenspan.testing.runs.output import FIELDS
from tenspan.testing.text import printable
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.judging import Verdict
from tenspan.testing.verification.policy import LIMITS, Policy
from tenspan.testing.verification.wording import Decoder, Wording, counted

_LISTED_FAILURES, _LISTED_DIVERGENCES, _LISTED_CAUSES = 8, 3, 3

# What explains other failures comes before them.
_KINDS = (
    *("missing", "unexpected", "prompt", "shape", "stream", "token", "sampler", "length"),
    *("scale", "logits", "log_probs", "context_logits", "coverage"),
)


class Figure(NamedTuple):
    name: str
    value: float
    limit: float | None

    @property
    def share(self) -> str:
        if not self.limit:
            return ""
        ratio = self.value / self.limit
        return f"{ratio:.0%}" if ratio <= 1 else f"{ratio:,.{int(ratio < 10)}f}×"


class Report:
    """Truthy when the run passes. Printing it shows the failures and their likely cause.

    `failures` and `divergences`, those that `policy` tolerated, are lists of `Failure`. `coverage`
    is the share of the golden's tokens that were compared. `stats` has the run's value under each
    limit's name, `top1_agreement`, `kl_p50`, `kl_p90`, `kl_p99` and `sampling_sigmas`, with None
    where nothing was compared.
    """

    __module__ = "tenspan.testing"

    policy: Policy
    failures: list[Failure]
    divergences: list[Failure]
    coverage: float
    stats: dict[str, float | None]

    def __init__(
        self,
        verdict: Verdict,
        failures: list[Failure],
        stats: dict[str, float | None],
        decode: Decoder | None,
    ) -> None:
        self.policy = verdict.policy
        self.failures = sorted(failures, key=lambda failure: _KINDS.index(failure.kind))
        self.divergences = verdict.divergences
        self.coverage = verdict.coverage
        self.stats = stats
        self._matches = verdict.matches
        self._wording = Wording(decode, verdict.scope.beams > 1)
        self._extent = _extent(verdict)

    @property
    def ok(self) -> bool:
        """Whether the run passed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def check(self) -> None:
        """Raises `AssertionError`, with the printed report, unless the run passes."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """`ok`, `failures`, `divergences`, `coverage` and `stats`. NaN and infinity become None."""
        entries = {
            "ok": self.ok,
            "failures": [dataclasses.asdict(failure) for failure in self.failures],
            "divergences": [dataclasses.asdict(failure) for failure in self.divergences],
            "coverage": self.coverage,
            "stats": self.stats,
        }
        return dict(strict_json(entries))

    def to_html(self) -> str:
        """One self-contained page that shows every step, coloured by its error."""
        from tenspan.testing.verification.page import page_of

        return page_of(self)

    def __str__(self) -> str:
        words = self._wording
        lines = [self._headline, *(f"likely cause: {cause}" for cause in self._causes)]
        lines += [
            f"  {words.place(failure)}: {failure.kind}: {words.finding(failure)}"
            for failure in self._first_failures
        ]
        lines += _more(len(self.failures) - len(self._first_failures))
        lines.append(self._extent)
        if self.ok and self.policy.name != "differs":
            listed = self.divergences[:_LISTED_DIVERGENCES]
            lines += [f"  {words.place(found)}: {words.finding(found)}" for found in listed]
            lines += _more(len(self.divergences) - len(listed))
        if self.policy._is_preset:
            lines += [
                f"  {f.name:<14} {f.value:<9.3g} limit {f.limit:<8.3g} {f.share}".rstrip()
                for f in self._figures
            ]
        elif self._figures:
            lines.append("  " + ", ".join(f"{f.name} {f.value:.3g}" for f in self._figures))
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    @property
    def _headline(self) -> str:
        if self.ok:
            return f"PASS under {self.policy}"
        kinds = Counter(failure.kind for failure in self.failures)
        return f"FAIL under {self.policy}: {', '.join(f'{n} {kind}' for kind, n in kinds.items())}"

    @property
    def _causes(self) -> list[str]:
        causes = Counter(failure.cause for failure in self.failures if failure.cause)
        return [cause for cause, _ in causes.most_common(_LISTED_CAUSES)]

    @property
    def _first_failures(self) -> list[Failure]:
        """The first few of each kind."""
        kinds = [list(group) for _, group in itertools.groupby(self.failures, lambda f: f.kind)]
        in_turns = [f for turn in itertools.zip_longest(*kinds) for f in turn if f is not None]
        chosen = set(map(id, in_turns[: max(_LISTED_FAILURES, len(kinds))]))
        return [failure for failure in self.failures if id(failure) in chosen]

    @property
    def _figures(self) -> list[Figure]:
        values = [(name, self.stats[name]) for name in LIMITS]
        return [
            Figure(n, value, getattr(self.policy, n)) for n, value in values if value is not None
        ]


def _more(count: int) -> list[str]:
    return [f"  and {count:,} more"] if count else []


def _extent(verdict: Verdict) -> str:
    """How much was compared, so that a pass claims no more than that."""
    scope, matches = verdict.scope, verdict.matches
    counts = {
        "log_probs": verdict.totals.log_prob_errors.count,
        "logits": verdict.totals.generated.rows,
        "context_logits": verdict.totals.context.rows,
    }
    compared = {name for name, count in counts.items() if count}
    held = {name for match in matches for name in scope.run[match.key]._fields}
    line = (
        f"compared {verdict.compared_tokens:,} of {counted(verdict.golden_tokens, 'token')} "
        f"({verdict.coverage:.0%}) in {counted(len(matches), 'output')}"
    )
    if compared:
        line += f", with {', '.join(name for name in FIELDS if name in compared)}"
    if held - compared:
        line += f"; not compared: {', '.join(name for name in FIELDS if name in held - compared)}"
    if skipped := sum(key in scope.flaky for key, *_ in scope.paired()) if scope.flaky else 0:
        line += f"; {counted(skipped, 'flaky output')} skipped"
    if verdict.divergences:
        line += f"; {counted(len(verdict.divergences), 'divergence')} tolerated"
    unjudged = sum(found.step == 0 for found in verdict.divergences)
    if unjudged and scope.is_search and verdict.policy._is_preset:
        line += f", {unjudged:,} at step 0, where only score(model, run) can judge a beam"
    return line
