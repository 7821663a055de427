"""A report as one HTML page."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tenspan.testing.pages import render
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.match import Match, RowErrors
from tenspan.testing.verification.report import Report

# The shares of its limit at which a step's colour changes. Above the last, it fails.
_SHADES = (0.1, 0.3, 0.6, 1.0)
_OVER = len(_SHADES)


class Cell(NamedTuple):
    text: str
    style: str
    note: str
    instead_of: str | None = None  # the token that the golden has


class Line(NamedTuple):
    """One output."""

    title: str
    failed: bool
    prompt: list[Cell]
    steps: list[Cell]
    golden_rest: list[str]  # the golden's tokens from where the two part


def page_of(report: Report) -> str:
    by_output: dict[object, list[Failure]] = defaultdict(list)
    for failure in report.failures:
        by_output[failure.request, failure.beam].append(failure)
    anchors: dict[object, int] = {match.key: number for number, match in enumerate(report._matches)}
    words = report._wording

    def rows(failures: list[Failure]) -> list[tuple[str, int | None, str, str]]:
        return [
            (words.place(f), anchors.get((f.request, f.beam)), f.kind, words.finding(f))
            for f in failures
        ]

    first = report._first_failures
    shown = set(map(id, first))
    return render(
        "verify.html",
        ok=report.ok,
        headline=report._headline,
        causes=report._causes,
        extent=report._extent,
        failures=rows(first),
        more_failures=rows([failure for failure in report.failures if id(failure) not in shown]),
        divergences=rows(report.divergences),
        figures=report._figures,
        shades=_SHADES,
        lines=[_Painter(report, match, by_output[match.key]).line() for match in report._matches],
    )


class _Painter:
    def __init__(self, report: Report, match: Match, failures: list[Failure]) -> None:
        self._policy, self._words, self._match = report.policy, report._wording, match
        self._failures = failures
        self._allowed = self._policy._allowed_log_prob_errors(match.golden_log_probs, match.factors)
        self._failed_at = {f.step: f for f in reversed(failures) if f.step is not None}

    def line(self) -> Line:
        match = self._match
        return Line(
            self._words.place(Failure("", *match.key)),
            bool(self._failures),
            [
                self._cell(step, token)
                for step, token in enumerate(match.prompt, -len(match.prompt))
            ],
            [self._cell(step, token) for step, token in enumerate(match.tokens)],
            [self._text(token) for token in match.golden_tokens[match.shared :]],
        )

    def _text(self, token: int) -> str:
        return self._words.text([token]) or str(token)

    def _cell(self, step: int, token: int) -> Cell:
        match = self._match
        errors = list(self._errors(step))
        notes = [f"step {step}: {self._words.token(token)}", *(note for note, _ in errors)]
        shade = max((_shade(share) for _, share in errors), default=0)
        is_compared = bool(errors) or 0 <= step < match.compared
        if failure := self._failed_at.get(step):
            shade, is_compared = _OVER, True
            notes.append(f"{failure.kind}: {self._words.finding(failure)}")
        if not is_compared:
            notes.append("not compared")
        other = match.margins[step][0] if step in match.margins else None
        if step == match.shared and match.diverges:
            other = match.golden_tokens[step]
        style = f"shade{shade}" if is_compared else "unseen"
        return Cell(
            self._text(token), style, "; ".join(notes), None if other is None else self._text(other)
        )

    def _errors(self, step: int) -> Iterator[tuple[str, float]]:
        """Each error of a step in words, and as a share of its limit."""
        match, policy = self._match, self._policy
        for rows in match.row_errors:
            if 0 <= step - rows.first_step < len(rows.kl):
                yield self._row_error(rows, step - rows.first_step)
        if 0 <= step < len(match.log_probs):
            actual, expected = float(match.log_probs[step]), float(match.golden_log_probs[step])
            allowed = self._allowed[step]
            error = 0 if actual == expected else abs(actual - expected)
            yield f"log-prob {actual:.5g}, the golden's {expected:.5g}", _share(error, allowed)
        if step in match.margins and policy._is_preset:
            margin = match.margins[step][1]
            share = _share(margin, policy._limit("margin") * match.factors[step])
            # Only some margins are judged: a beam's, for one, is not.
            yield f"margin {margin:.3g}", min(share, 1)

    def _row_error(self, rows: RowErrors, row: int) -> tuple[str, float]:
        note = f"KL {rows.kl[row]:.3g}"
        if self._policy._is_preset:
            return note, _share(rows.kl[row], self._policy._limit("max_kl"))
        count = 0 if rows.mismatches is None else rows.mismatches[row]
        return f"{note}, {count} logits outside the tolerance", math.inf if count else 0


def _share(error: float, allowed: float) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.divide(error, allowed)) if error else 0.0


def _shade(share: float) -> int:
    return _OVER if math.isnan(share) else bisect.bisect_left(_SHADES, share)
