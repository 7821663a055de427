"""Draws saved results as `chart.svg` beside the first file. A file's name names its machine."""

import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.results import first

MARKERS = "oDs^"
LINE_INCHES = 0.2


def draw(machines: dict[str, results.Machine], path: Path) -> None:
    """Draws the races that are featured or fall short, under their sections' headings."""
    labels, lines = [], {}
    for heading, section in results.side_by_side(machines).items():
        races = [line for line in section if first(line).ratio is not None]
        shown = [line for line in races if any(r.featured or r.falls_short for r in line.values())]
        if shown:
            labels.append(heading)
        for line in shown:
            lines[len(labels)] = line
            labels.append(first(line).job)

    figure = Figure((9, LINE_INCHES * len(labels) + 1), layout="constrained")
    axes = figure.subplots()
    floors = {place: first(line).floor for place, line in lines.items() if first(line).floor}
    axes.scatter(floors.values(), floors.keys(), 130, "black", marker="|", label="target", zorder=3)
    for name, marker in zip(machines, MARKERS, strict=False):
        dots = {place: line[name].ratio for place, line in lines.items() if name in line}
        axes.scatter(dots.values(), dots.keys(), 22, marker=marker, label=name, alpha=0.75)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(labels), -1))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(labels)), [label.replace("`", "") for label in labels], fontsize=8)
    for place, text in enumerate(axes.get_yticklabels()):
        text.set_fontweight("normal" if place in lines else "bold")
    axes.tick_params(axis="y", length=0)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=len(machines) + 1, frameon=False)
    # Text stays text, and the same results give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tenspan"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    files = [Path(name) for name in sys.argv[1:]]
    chart = files[0].with_name("chart.svg")
    draw(results.by_machine(files), chart)
    print(f"\nThe chart is in {chart}")
