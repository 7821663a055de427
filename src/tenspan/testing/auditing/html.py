"""The page of an audit: its findings, and a chart of the error at each position."""

import math
from typing import NamedTuple

import numpy as np

from tenspan.testing.auditing import text
from tenspan.testing.auditing.findings import Findings
from tenspan.testing.pages import render

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 320, 64, 16, 12, 40
_LEAST_RATIO, _MOST_RATIO = 1e-6, 1e9


class _Chart(NamedTuple):
    """In pixels. Both axes are logarithmic."""

    points: dict[str, list[tuple[float, float]]]  # By probe.
    columns: list[tuple[float, str]]
    rows: list[tuple[float, str]]
    level: float  # Where the error equals the twin's.
    marks: list[tuple[float, int]]  # The first wrong positions.
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT
    right: int = _WIDTH - _RIGHT
    top: int = _TOP
    bottom: int = _HEIGHT - _BOTTOM


def page(found: Findings) -> str:
    probes = found.outcomes.items()
    return render(
        "audit.html",
        verdict=found.verdict,
        headline=text.headline(found),
        summary=list(text.summary(found)),
        faults=found.faults,
        probes=[(name, o.status, text.ratio(o), text.detail(o)) for name, o in probes],
        quality=text.quality(found),
        remarks=[*text.blindness(found), *text.notes(found), text.extent(found)],
        chart=_chart(found),
    )


def _chart(found: Findings) -> _Chart | None:
    steps = {
        name: [
            (math.log2(max(first + step, 1)), math.log10(min(max(r, _LEAST_RATIO), _MOST_RATIO)))
            for first, ratios in outcome.errors
            for step, r in enumerate(ratios.tolist())
            if r > 0
        ]
        for name, outcome in found.outcomes.items()
    }
    if not (steps := {name: own for name, own in steps.items() if own}):
        return None
    everything = np.concatenate(list(steps.values()))
    first, lowest = map(int, np.floor(np.minimum(everything.min(0), (np.inf, -1))))
    last, highest = map(int, np.floor(np.maximum(everything.max(0), 0) + 1))

    def x(value: float) -> float:
        return round(_LEFT + (value - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (highest - value) / (highest - lowest) * (_HEIGHT - _TOP - _BOTTOM), 1)

    positions = [fault.position for fault in found.faults if fault.position]
    return _Chart(
        {name: [(x(across), y(up)) for across, up in own] for name, own in steps.items()},
        [(x(power), f"{2**power:,}") for power in range(first, last + 1)],
        [(y(power), f"{10.0**power:g}×") for power in range(lowest, highest + 1)],
        y(0),
        [(x(math.log2(position)), position) for position in positions],
    )
