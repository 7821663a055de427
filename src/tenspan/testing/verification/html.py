"""Findings as one HTML page of bounded size, with the failures first."""

import bisect
import html
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from tenspan.testing.pages import render
from tenspan.testing.text import printable
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measurement import Match
from tenspan.testing.verification.rules import StepError
from tenspan.testing.verification.text import Text, share

# A step's colour changes at these shares of its limit. Above the last, it fails.
_SHADES = (0.1, 0.3, 0.6, 1.0)
_OVER = len(_SHADES)

# The parts of the page may take this many bytes, which keeps the whole under 5 MB.
_FAILURE_BYTES, _PLACE_BYTES, _DIVERGENCE_BYTES, _OUTPUT_BYTES = 1e6, 1.4e6, 0.2e6, 2.2e6
_ROW_MARKUP, _CELL_MARKUP, _LINE_MARKUP = 100, 80, 300  # Bytes, at most.
# The outputs share this many tokens. One that is longer than its share is shown in excerpts.
_ALL_CELLS, _MIN_CELLS, _MAX_EXCERPTS = 12_000, 160, 4
_MAX_LABEL, _MAX_SENTENCE = 60, 400  # Characters.

_Item = TypeVar("_Item")


class Row(NamedTuple):
    place: str
    anchor: int | None
    kind: str
    finding: str


class Cell(NamedTuple):
    text: str
    style: str
    note: str = ""
    instead_of: str | None = None  # The token that the golden has or prefers.


class Line(NamedTuple):
    """One output."""

    title: str
    failed: bool
    prompt: list[Cell]
    steps: list[Cell]
    golden_rest: list[Cell]  # The golden's tokens from where the two part.


def page(text: Text) -> str:
    found = text.findings
    by_output: dict[object, list[Failure]] = defaultdict(list)
    for failure in found.failures:
        by_output[failure.request, failure.beam].append(failure)

    def has_failed(match: Match) -> bool:
        return match.key in by_output or (match.key[0], None) in by_output

    matches = sorted(found.matches, key=lambda match: not has_failed(match))
    failed = sum(map(has_failed, matches))
    lines = _within(_OUTPUT_BYTES, _lines(text, matches, by_output, failed))
    anchors: dict[object, int] = {m.key: number for number, m in enumerate(matches[: len(lines)])}

    def rows(budget: float, failures: list[Failure]) -> list[Row]:
        made = (
            Row(
                _clip(text.place(f)),
                anchors.get((f.request, f.beam)),
                f.kind,
                _clip(text.finding(f)),
            )
            for f in failures
        )
        return _within(budget, ((row, _size(_ROW_MARKUP, row.place, row.finding)) for row in made))

    leading = found.leading_failures
    chosen = set(map(id, leading))
    ordered = [*leading, *(failure for failure in found.failures if id(failure) not in chosen)]
    failures = rows(_FAILURE_BYTES, ordered)
    # The failures that have no room for a sentence are still named by kind and place.
    rest = ((f.kind, _clip(text.place(f))) for f in ordered[len(failures) :])
    places = _within(_PLACE_BYTES, ((each, _size(2, each[1])) for each in rest))
    return render(
        "verify.html",
        verdict=found.verdict,
        summary=list(text.summary()),
        headline=text.headline(),
        causes=[_clip(cause) for cause in found.leading_causes],
        extent=text.extent(),
        notes=list(text.notes()),
        failures=failures[: len(leading)],
        more_failures=failures[len(leading) :],
        places=[
            (kind, "; ".join(place for _, place in group))
            for kind, group in itertools.groupby(places, lambda each: each[0])
        ],
        unlisted_failures=len(ordered) - len(failures) - len(places),
        divergences=rows(_DIVERGENCE_BYTES, found.divergences),
        divergence_count=len(found.divergences),
        metrics=[(*metric, share(metric)) for metric in found.metrics],
        shades=_SHADES,
        lines=lines,
        hidden_outputs=len(matches) - len(lines),
        hidden_failed=max(failed - len(lines), 0),
    )


def _lines(
    text: Text, matches: list[Match], by_output: dict[object, list[Failure]], failed: int
) -> Iterator[tuple[Line, int]]:
    """Each output with its size. The first `failed` of them have failed."""
    room, requests = max(_ALL_CELLS // max(len(matches), 1), _MIN_CELLS), set()
    for number, match in enumerate(matches):
        # A request's prompt is shown once, and again only where it has errors to show.
        has_prompt = match.key[0] not in requests or bool(match.context)
        requests.add(match.key[0])
        failures = by_output.get(match.key, [])
        while True:
            line = _line(text, match, failures, number < failed, has_prompt, room)
            cells = [*line.prompt, *line.steps, *line.golden_rest]
            size = _size(_LINE_MARKUP, line.title)
            size += sum(_size(_CELL_MARKUP, c.text, c.note, c.instead_of or "") for c in cells)
            if size <= _OUTPUT_BYTES or room <= _MIN_CELLS:
                break
            room //= 2
        yield line, size


def _line(
    text: Text, match: Match, failures: list[Failure], failed: bool, has_prompt: bool, room: int
) -> Line:
    aligned = match.aligned
    failed_at = {f.step: f for f in reversed(failures) if f.step is not None}
    whole = range(-len(aligned.prompt) * has_prompt, len(aligned.tokens))
    centres = [*sorted(failed_at), *[aligned.shared] * aligned.diverges, 0]
    steps = _excerpts(whole, centres[:_MAX_EXCERPTS], room)
    errors: dict[int, list[StepError]] = defaultdict(list)
    for error in text.findings.rule.step_errors(match, steps):
        errors[error.step].append(error)

    def label(token: int) -> str:
        return _clip(text.decoded(token) or str(token), _MAX_LABEL)

    def cell(step: int) -> Cell:
        token = aligned.prompt[step] if step < 0 else aligned.tokens[step]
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
        instead_of = None if other is None else label(other)
        return Cell(label(token), style, _clip("; ".join(notes)), instead_of)

    def cells(start: int, stop: int) -> Iterator[Cell]:
        previous = start - 1
        for step in [*(step for step in steps if start <= step < stop), stop]:
            yield from _gap(step - previous - 1)
            if (previous := step) < stop:
                yield cell(step)

    rest = aligned.golden_tokens[aligned.shared :]
    return Line(
        _clip(text.place(Failure("token", *match.key))),
        failed,
        list(cells(whole.start, 0)),
        list(cells(0, whole.stop)),
        [*(Cell(label(token), "unseen") for token in rest[:room]), *_gap(len(rest) - room)],
    )


def _excerpts(whole: range, centres: list[int], room: int) -> list[int]:
    """All the steps if there is room, or else those around `centres`."""
    if len(whole) <= room:
        return list(whole)
    width = room // len(centres)
    starts = (min(max(c - width // 2, whole.start), whole.stop - width) for c in centres)
    return sorted({step for start in starts for step in range(start, start + width)})


def _gap(count: int) -> list[Cell]:
    return [Cell(f"… {count:,} tokens …", "gap")] if count > 0 else []


def _within(budget: float, sized: Iterable[tuple[_Item, int]]) -> list[_Item]:
    """The first items, as long as their sizes add up to no more than `budget`."""
    items = []
    for item, size in sized:
        if (budget := budget - size) < 0:
            break
        items.append(item)
    return items


def _size(markup: int, *texts: str) -> int:
    return markup + len(html.escape(printable("".join(texts))).encode())


def _clip(text: str, most: int = _MAX_SENTENCE) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _shade(share: float) -> int:
    return _OVER if math.isnan(share) else bisect.bisect_left(_SHADES, share)
