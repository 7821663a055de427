"""What the rows measured, and the JSON file that keeps it."""

import dataclasses
import json
from collections import Counter, defaultdict
from pathlib import Path


@dataclasses.dataclass
class Result:
    job: str
    value: str
    target: str = ""  # This is the floor of a ratio, or the ceiling of another metric.
    met: bool = True
    peer: str = ""
    peer_value: str = ""
    ratio: float | None = None  # This is the peer's time over tenspan's.
    floor: float | None = None
    share: float | None = None  # This is tenspan's rate over the hardware's limit.
    featured: bool = False
    headline: str = ""

    @property
    def falls_short(self) -> bool:
        """Whether it misses its target, or is slower than its peer."""
        return not self.met or (self.ratio is not None and self.ratio < 1)

    def __str__(self) -> str:
        line = f"{self.job:<52} {self.value:>11}"
        if self.ratio is not None:
            line += f"  {self.peer:<26} {self.peer_value:>11}  {self.ratio:6.2f}×"
        if self.target:
            line += f"  target {self.target}"
        if self.share is not None:
            line += f"  {self.share:.0%} of the limit"
        return line if self.met else f"{line}  MISSED"


@dataclasses.dataclass
class Machine:
    """One machine's results. `sections` has each module's rows under its heading."""

    description: str
    sections: dict[str, list[Result]]


# One row's result on each machine that ran it, by the machine's name.
Line = dict[str, Result]


def load(path: Path) -> Machine:
    stored = json.loads(path.read_text("utf-8"))
    sections = {name: [Result(**row) for row in rows] for name, rows in stored["sections"].items()}
    return Machine(stored["description"], sections)


def update(path: Path, measured: Machine) -> None:
    """Replaces the measured sections in the file, and keeps its others."""
    sections = (load(path).sections if path.exists() else {}) | measured.sections
    merged = dataclasses.asdict(Machine(measured.description, sections))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(merged, indent=1), "utf-8")


def by_machine(files: list[Path]) -> dict[str, Machine]:
    """A file's name, without its suffix, names its machine."""
    return {file.stem: load(file) for file in files}


def side_by_side(machines: dict[str, Machine]) -> dict[str, list[Line]]:
    """Each section's rows, with the machines' results for one row joined."""
    sections = defaultdict(lambda: defaultdict(dict))
    for name, machine in machines.items():
        for heading, rows in machine.sections.items():
            seen = Counter()  # A job can have several peers.
            for row in rows:
                seen[row.job] += 1
                sections[heading][row.job, seen[row.job]][name] = row
    return {heading: list(rows.values()) for heading, rows in sections.items()}


def first(line: Line) -> Result:
    return next(iter(line.values()))
