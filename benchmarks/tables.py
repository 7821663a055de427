"""Saved results as the Markdown of the performance page and of the README."""

import re

from benchmarks.results import Line, Machine, Result, first, side_by_side

TIE = 0.9, 1.1  # Ratios move by this much between runs.
EMPHASIS = re.compile(r"\*|\b_")  # Markdown would take these for emphasis.


def page(machines: dict[str, Machine]) -> str:
    """The featured rows by section, and then every row that falls short on any machine."""
    sections = side_by_side(machines)
    described = [[name, machine.description] for name, machine in machines.items()]
    parts = {"Machines": _table(["Name", "Hardware and versions"], described)}
    for heading, lines in sections.items():
        if featured := [_cells(line, machines) for line in lines if first(line).featured]:
            parts[heading] = _table(["Job", "Peer", "Target", *machines], featured)
    short = [
        [heading, *_cells(line, machines)]
        for heading, lines in sections.items()
        for line in lines
        if any(result.falls_short for result in line.values())
    ]
    parts["Where tenspan falls short"] = (
        "These are all the rows that are slower than their peer or miss their target.\n\n"
        + _table(["Section", "Job", "Peer", "Target", *machines], short)
        if short
        else "No row is slower than its peer or misses its target."
    )
    return "".join(f"\n## {heading}\n\n{text}\n" for heading, text in parts.items())


def headlines(machines: dict[str, Machine]) -> str:
    lines = [line for lines in side_by_side(machines).values() for line in lines]
    rows = [
        [first(line).headline, _peers(line), *(_verdict(line.get(name)) for name in machines)]
        for line in lines
        if first(line).headline
    ]
    return _table(["Job", "Against", *(f"Speed-up on {name}" for name in machines)], rows) + "\n"


def _cells(line: Line, machines: dict[str, Machine]) -> list[str]:
    results = (_cell(line.get(name)) for name in machines)
    return [_escaped(first(line).job), _peers(line), first(line).target, *results]


def _peers(line: Line) -> str:
    return _escaped("; ".join(dict.fromkeys(result.peer for result in line.values())))


def _escaped(text: str) -> str:
    return EMPHASIS.sub(r"\\\g<0>", text)


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    text = result.value if result.ratio is None else f"{_ratio(result)} ({result.value})"
    return text if result.met else f"**{text}**"


def _verdict(result: Result | None) -> str:
    is_tie = result is not None and TIE[0] <= result.ratio <= TIE[1]
    return f"a tie ({_ratio(result)})" if is_tie else _ratio(result)


def _ratio(result: Result | None) -> str:
    return "" if result is None else f"{result.ratio:.{2 if result.ratio < 10 else 0}f}×"


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Columns with nothing under their header are left out."""
    used = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(line)} |" for line in zip(*used, strict=True))
    return "\n".join([head, "|---" * len(used) + "|", *body])
