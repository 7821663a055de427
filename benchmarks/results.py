"""What a row measured, and keeping that between runs."""

import dataclasses
import json
from collections import Counter, defaultdict
from pathlib import Path


@dataclasses.dataclass
class Result:
    job: str
    figure: str
    target: str = ""
    met: bool = True
    peer: str = ""
    peer_figure: str = ""
    ratio: float | None = None
    target_ratio: float | None = None
    share: float | None = None  # of the physical limit

    def __str__(self) -> str:
        line = f"{self.job:<52} {self.figure:>11}"
        if self.ratio is not None:
            line += f"  {self.peer:<26} {self.peer_figure:>11}  {self.ratio:6.2f}×"
        if self.target:
            line += f"  target {self.target}"
        if self.share is not None:
            line += f"  {self.share:.0%} of the limit"
        return line if self.met else f"{line}  SHORT"


# Each section's rows, under its heading.
Sections = dict[str, list[Result]]


def load(path: Path) -> Sections:
    stored = json.loads(path.read_text())
    return {heading: [Result(**row) for row in rows] for heading, rows in stored.items()}


def update(path: Path, sections: Sections) -> None:
    """Replaces these sections in the file, and keeps its others."""
    merged = (load(path) if path.exists() else {}) | sections
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(merged, default=dataclasses.asdict, indent=1))


def by_machine(files: list[Path]) -> dict[str, Sections]:
    return {file.stem: load(file) for file in files}


def side_by_side(machines: dict[str, Sections]) -> dict[str, list[dict[str, Result]]]:
    """Each section's rows, each with its result on every machine that ran it."""
    sections = defaultdict(lambda: defaultdict(dict))
    for machine, measured in machines.items():
        for heading, rows in measured.items():
            seen = Counter()  # a job can have several peers
            for row in rows:
                seen[row.job] += 1
                sections[heading][row.job, seen[row.job]][machine] = row
    return {heading: list(rows.values()) for heading, rows in sections.items()}
