"""Rewrites the performance page's tables, its chart and the README's table from saved results."""

import argparse
from pathlib import Path

from benchmarks import chart, results, tables

ROOT = Path(__file__).parent.parent
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
START, END = "<!-- benchmarks.publish writes from here -->\n", "\n<!-- to here. -->\n"


def with_generated(path: Path, generated: str) -> str:
    before, rest = path.read_text("utf-8").split(START)
    _, after = rest.split(END)
    return "".join([before, START, generated, END, after])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="results, each named for its machine")
    machines = results.by_machine(parser.parse_args().files)
    texts = {
        PAGE: with_generated(PAGE, tables.page(machines)),
        README: with_generated(README, f"\n{tables.headlines(machines)}"),
    }
    chart.draw(machines, PAGE.with_suffix(".svg"))
    for path, text in texts.items():
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
