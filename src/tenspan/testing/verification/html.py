"""Findings as one HTML page."""

import bisect
import math
from collections import defaultdict
from typing import NamedTuple

from tenspan.testing.pages import render
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measurement import Match
from tenspan.testing.verification.rules import StepError
from tenspan.testing.verification.text import Text, share

# A step's colour changes at these shares of its limit. Above the last, it fails.
_SHADES = (0.1, 0.3, 0.6, 1.0)
_OVER = len(_SHADES)


class Cell(NamedTuple):
    text: str
    style: str
    note: str
    instead_of: str | None  # The token that the golden has or prefers.


class Line(NamedTuple):
    """One output."""

    title: str
    failed: bool
    prompt: list[Cell]
    steps: list[Cell]
    golden_rest: list[str]  # The golden's tokens from where the two part.


def page(text: Text) -> str:
    found = text.findings
    by_output: dict[object, list[Failure]] = defaultdict(list)
    for failure in found.failures:
        by_output[failure.request, failure.beam].append(failure)
    anchors: dict[object, int] = {match.key: number for number, match in enumerate(found.matches)}

    def rows(failures: list[Failure]) -> list[tuple[str, int | None, str, str]]:
        return [
            (text.place(f), anchors.get((f.request, f.beam)), f.kind, text.finding(f))
            for f in failures
        ]

    first = found.leading_failures
    shown = set(map(id, first))
    return render(
        "verify.html",
        ok=not found.failures,
        headline=text.headline(),
        causes=found.leading_causes,
        extent=text.extent(),
        failures=rows(first),
        more_failures=rows([failure for failure in found.failures if id(failure) not in shown]),
        divergences=rows(found.divergences),
        metrics=[(*metric, share(metric)) for metric in found.metrics],
        shades=_SHADES,
        lines=[_line(text, match, by_output[match.key]) for match in found.matches],
    )


def _line(text: Text, match: Match, failures: list[Failure]) -> Line:
    aligned = match.aligned
    failed_at = {failure.step: failure for failure in reversed(failures)}
    errors: dict[int, list[StepError]] = defaultdict(list)
    for error in text.findings.rule.step_errors(match):
        errors[error.step].append(error)

    def label(token: int) -> str:
        return text.decoded(token) or str(token)

    def cell(step: int, token: int) -> Cell:
        notes = [f"step {step}: {text.token(token)}", *(e.description for e in errors[step])]
        style = f"shade{max((_shade(error.share) for error in errors[step]), default=0)}"
        if failure := failed_at.get(step):
            style = f"shade{_OVER}"
            notes.append(f"{failure.kind}: {text.finding(failure)}")
        elif not errors[step] and not 0 <= step < aligned.compared:
            style = "unseen"
            notes.append("not compared")
        other = match.margins[step].best if step in match.margins else None
        if step == aligned.shared and aligned.diverges:
            other = aligned.golden_tokens[step]
        return Cell(label(token), style, "; ".join(notes), None if other is None else label(other))

    return Line(
        text.place(Failure("token", *match.key)),
        bool(failures),
        [cell(*each) for each in enumerate(aligned.prompt, -len(aligned.prompt))],
        [cell(*each) for each in enumerate(aligned.tokens)],
        [label(token) for token in aligned.golden_tokens[aligned.shared :]],
    )


def _shade(share: float) -> int:
    return _OVER if math.isnan(share) else bisect.bisect_left(_SHADES, share)
