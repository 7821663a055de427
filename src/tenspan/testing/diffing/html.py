"""A diff as an HTML page. This module lays out its two charts."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tenspan.testing.diffing import text
from tenspan.testing.diffing.findings import Findings, TensorDiff, focus
from tenspan.testing.diffing.limits import percent
from tenspan.testing.pages import render

# Each shade after the first begins at this multiple of the limit on a row.
SHADES = (1 / 16, 1 / 4, 1 / 2, 1, 2, 4, 16)
CHART_WIDTH, CHART_HEIGHT = 1000, 220
MAX_DECADES = 12
MAX_LABEL = 48  # A longer name loses its start on the chart's axis.
MAP_REACH = 8  # The heat map opens with this many tensors on each side of a faulty one.
MAX_CELLS = 128  # With more tokens than this, neighbours share a cell of the heat map.


class Stretch(NamedTuple):
    """Neighbouring tokens of one shade."""

    share: float  # This is its share of the strip's width.
    shade: int
    title: str


class Point(NamedTuple):
    x: float
    y: float
    tensor: TensorDiff


class Growth(NamedTuple):
    """Each tensor's rel L2 and its limit, on a logarithmic axis."""

    points: list[Point]
    limit_steps: list[tuple[float, float]]
    levels: list[tuple[float, str]]
    names: list[Point]


def page(diff: Findings) -> str:
    measured = [tensor for tensor in diff.tensors if tensor.token_errors is not None]
    # Elementwise tolerances set no limit on a row, so there the worst of all sets the scale.
    rows = [tensor.worst_row for tensor in measured if tensor.worst_row]
    unit = max(filter(math.isfinite, rows), default=1.0) / SHADES[-1]
    has_limits = all(tensor.limits for tensor in measured)
    lengths = collections.Counter(len(_token_errors(tensor)) for tensor in measured)
    tokens = lengths.most_common(1)[0][0] if lengths else 0
    strips = {
        id(t): (
            t,
            list(_stretches(t, t.limits.worst_row if t.limits and t.limits.worst_row else unit)),
        )
        for t in measured
    }
    near = [diff.tensors[place] for place in text.near_faults(diff, MAP_REACH)]
    is_long = not diff.ok and len(measured) > len(near) + MAP_REACH
    return render(
        "diff.html",
        diff=diff,
        main=focus(diff),
        has_few_faults=len(diff.bad) <= text.MAX_FAULTS,
        text=text,
        labels=text.columns(diff),
        percent=percent,
        strips=[strips[id(tensor)] for tensor in measured],
        near_strips=[strips[id(t)] for t in near if id(t) in strips] if is_long else [],
        legend=[f"{shade:g}×" if has_limits else percent(shade * unit) for shade in SHADES],
        has_limits=has_limits,
        tokens=tokens,
        token_ticks=range(0, tokens, math.ceil(tokens / 16) or 1),
        has_other_lengths=len(lengths) > 1,
        growth=_growth(measured),
        max_label=MAX_LABEL,
        margin=max(5 * min(max((len(t.name) for t in measured), default=0), MAX_LABEL), 70),
        width=CHART_WIDTH,
        height=CHART_HEIGHT,
    )


def _token_errors(tensor: TensorDiff) -> np.ndarray:
    assert tensor.token_errors is not None
    return tensor.token_errors


def _stretches(tensor: TensorDiff, limit: float) -> Iterator[Stretch]:
    tokens = len(_token_errors(tensor))
    cells = min(tokens, MAX_CELLS)
    edges = [math.ceil(cell * tokens / cells) for cell in range(cells + 1)]
    errors = np.maximum.reduceat(_token_errors(tensor), edges[:-1])
    shades = np.searchsorted(np.multiply(SHADES, limit), errors).tolist()
    for shade, group in itertools.groupby(range(cells), shades.__getitem__):
        run = list(group)
        start, stop = edges[run[0]], edges[run[-1] + 1]
        place = f"token {start}:" if stop - start == 1 else f"tokens {start} to {stop - 1}: up to"
        yield Stretch((stop - start) / tokens, shade, f"{place} {percent(errors[run].max())}")


def _growth(tensors: Sequence[TensorDiff]) -> Growth | None:
    errors = [math.inf if t.nonfinite_mismatches else t.rel_l2 or 0.0 for t in tensors]
    allowed = [tensor.limits.rel_l2 for tensor in tensors if tensor.limits]
    decades = [math.log10(value) for value in (*errors, *allowed) if 0 < value < math.inf]
    if not decades:
        return None
    top = min(math.floor(max(decades)) + 1, MAX_DECADES)
    bottom = min(max(math.floor(min(decades)), top - MAX_DECADES), top - 1)
    bottom -= 0 in errors  # a line of their own
    step = CHART_WIDTH / len(tensors)

    def y_of(value: float) -> float:
        decade = bottom if value == 0 else math.log10(value) if value < math.inf else top
        return round(CHART_HEIGHT * (top - min(max(decade, bottom), top)) / (top - bottom), 1)

    points = [
        Point(round((number + 0.5) * step, 1), y_of(error), tensor)
        for number, (error, tensor) in enumerate(zip(errors, tensors, strict=True))
    ]
    limit_steps = [
        (round((number + side) * step, 1), y_of(limit))
        for number, limit in enumerate(allowed)
        for side in (0, 1)
    ]
    levels = [(y_of(10.0**decade), percent(10.0**decade)) for decade in range(bottom, top + 1)]
    if 0 in errors:
        levels[0] = (CHART_HEIGHT, "0")
    return Growth(points, limit_steps, levels, points[:: math.ceil(len(points) / 24)])
