"""Draws saved results as `chart.svg` beside the first file. A file's name names its machine."""

import sys
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks import results

MARKERS = "oDs^"
LINE_INCHES = 0.2
MAX_LISTED = 5


def lines_of(machines: dict[str, results.Sections]):
    """Each line's target, and its ratios by machine. Many jobs with a target of 1 share one."""
    lines = defaultdict(lambda: defaultdict(list))
    for heading, rows in results.side_by_side(machines).items():
        firsts = [next(iter(row.values())) for row in rows]
        keeping_up = sum(first.target_ratio == 1 for first in firsts)
        for first, row in zip(firsts, rows, strict=True):
            if first.ratio is None:
                continue
            label = first.job
            if first.target_ratio == 1 and keeping_up > MAX_LISTED:
                label = f"{keeping_up} jobs that must keep up"
            elif sum(first.job == other.job for other in firsts) > 1:
                label = f"{first.job}, against {first.peer}"
            for machine, result in row.items():
                lines[heading, label, first.target_ratio][machine].append(result.ratio)
    return lines


def draw(machines: dict[str, results.Sections], path: Path) -> None:
    lines = lines_of(machines)
    places, labels = {}, []
    for line in lines:
        heading, label, _ = line
        if heading not in labels:
            labels.append(heading)
        places[line] = len(labels)
        labels.append(label)

    figure = Figure((9, LINE_INCHES * len(labels) + 1), layout="constrained")
    axes = figure.subplots()
    targets = [target for *_, target in lines]
    axes.scatter(targets, places.values(), 130, "black", marker="|", label="target", zorder=3)
    for machine, marker in zip(machines, MARKERS, strict=False):
        dots = [(ratio, places[line]) for line in lines for ratio in lines[line][machine]]
        axes.scatter(*zip(*dots, strict=True), 22, marker=marker, label=machine, alpha=0.75)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(labels), -1))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(labels)), [label.replace("`", "") for label in labels], fontsize=8)
    for place, text in enumerate(axes.get_yticklabels()):
        text.set_fontweight("normal" if place in places.values() else "bold")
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
