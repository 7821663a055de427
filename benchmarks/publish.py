"""Rewrites the manual's tables and chart from saved results. A file's name names its machine."""

import re
import sys
from pathlib import Path

from benchmarks import chart, results

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
MARK = "<!-- benchmarks.publish writes the rest of this page. -->\n"
MARKUP = re.compile(r"\*|\b_")  # what Markdown would take for emphasis


def cell(result: results.Result | None) -> str:
    if result is None:
        return ""
    if result.ratio is None:
        return result.figure if result.met else f"**{result.figure}**"
    ratio = f"{result.ratio:.{2 if result.ratio < 10 else 0}f}×"
    share = "" if result.share is None else f", {result.share:.0%}"
    return f"{ratio if result.met else f'**{ratio}**'} ({result.figure}{share})"


def table(rows: list[dict[str, results.Result]]) -> str:
    machines = list(dict.fromkeys(machine for row in rows for machine in row))
    lines = [["Job", "Peer", "Target", *machines]]
    for row in rows:
        first = next(iter(row.values()))
        peers = "; ".join(dict.fromkeys(result.peer for result in row.values()))
        names = [MARKUP.sub(r"\\\g<0>", name) for name in (first.job, peers)]
        lines.append([*names, first.target, *(cell(row.get(m)) for m in machines)])
    used = [column for column in zip(*lines, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(line)} |" for line in zip(*used, strict=True))
    return "\n".join([head, "|---" * len(used) + "|", *body])


if __name__ == "__main__":
    machines = results.by_machine([Path(name) for name in sys.argv[1:]])
    sections = results.side_by_side(machines)
    written, _ = PAGE.read_text("utf-8").split(MARK)
    tables = [f"\n## {heading}\n\n{table(rows)}\n" for heading, rows in sections.items()]
    PAGE.write_text("".join([written, MARK, *tables]), "utf-8")
    chart.draw(machines, PAGE.with_suffix(".svg"))
