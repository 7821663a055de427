"""The kinds of row that a benchmark can have, and timing a job and its peer in turns."""

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.results import Result

ROUNDS = 7
ROUND_SECONDS = 0.03
# A slow peer gets fewer rounds, once a row has taken this long.
MIN_ROUNDS, ROW_SECONDS = 3, 2.0
# Larger data falls out of the caches, so linear time is allowed this much more.
GROWTH_ALLOWANCE = 1.5
# This is the floor for copies, casts and comparisons of large inputs of any layout.
LARGE_INPUT_FLOOR = 0.9

Side = Callable[[], object] | str


@dataclass(kw_only=True)
class Row:
    """The performance page shows a row if it is featured, or if it falls short."""

    featured: bool = False
    headline: str = ""  # This is its name in the README's table, if it is to be there.


def featured(row: Row, headline: str = "") -> Row:
    return replace(row, featured=True, headline=headline)


@dataclass
class Race(Row):
    """tenspan against one peer, on the same data.

    A side is a function. Where the cost of calling one would show, it is a statement that uses
    `names`. `check` tells whether tenspan's side gave the right result.
    """

    job: str
    ours: Side
    peer_name: str
    peer: Side
    floor: float | None  # The peer's time over ours must be at least this.
    check: Callable[[object], object]
    nbytes: int = 0  # If one call's bytes are given, the result is a rate.
    names: dict[str, object] = field(default_factory=dict)
    limit: Callable[[], float] | None = None  # This is the hardware's rate, from `limits.py`.

    def run(self) -> Result:
        result = eval(self.ours, self.names) if isinstance(self.ours, str) else self.ours()
        _require(self.check(result), self.job)
        del result
        return self._result(*best_times(self.ours, self.peer, names=self.names))

    def _result(self, ours: float, peer: float) -> Result:
        return Result(
            self.job,
            self._cost(ours),
            target="" if self.floor is None else f"≥ {self.floor:g}×",
            met=self.floor is None or peer / ours >= self.floor,
            peer=self.peer_name,
            peer_value=self._cost(peer),
            ratio=peer / ours,
            floor=self.floor,
            share=self.nbytes / ours / self.limit() if self.limit else None,
        )

    def _cost(self, seconds: float) -> str:
        if self.nbytes:
            rate = self.nbytes / seconds / 1e9
            return f"{rate:,.{0 if rate >= 10 else 1}f} GB/s"
        if seconds < 1e-6:
            return f"{seconds * 1e9:.0f} ns"
        return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


class SelfTimedRace(Race):
    """Each side returns its own best time, since some of what it does must not count."""

    def run(self) -> Result:
        ours, peer = self.ours(), self.peer()
        _require(self.check(None), self.job)
        return self._result(ours, peer)


@dataclass
class Growth(Row):
    """One job on two sizes of data, `factor` apart."""

    job: str
    small: Callable[[], object]
    large: Callable[[], object]
    check: Callable[[object], object]  # It gets the large job's result.
    factor: float = 10

    def run(self) -> Result:
        _require(self.check(self.large()), self.job)
        small, large = best_times(self.small, self.large)
        limit = self.factor * GROWTH_ALLOWANCE
        return Result(
            self.job, f"{large / small:.1f}× the time", f"≤ {limit:g}×", large / small <= limit
        )


@dataclass
class Ceiling(Row):
    """A metric that must stay under a limit, such as scratch memory."""

    job: str
    measure: Callable[[], float]
    limit: float
    unit: str
    digits: int = 1

    def run(self) -> Result:
        value = self.measure()
        return Result(
            self.job,
            f"{value:,.{self.digits}f} {self.unit}",
            f"≤ {self.limit:g}",
            value <= self.limit,
        )


@dataclass
class Metric(Row):
    """A metric with no floor."""

    job: str
    measure: Callable[[], float]
    unit: str
    digits: int = 1

    def run(self) -> Result:
        return Result(self.job, f"{self.measure():,.{self.digits}f} {self.unit}")


def _require(is_right: object, job: str) -> None:
    if not is_right:
        raise AssertionError(f"{job}: tenspan's result is wrong")


def best_times(*sides: Side, names: dict | None = None) -> list[float]:
    """The seconds per call of each side: the best of several rounds, taken in turns."""
    timers = [timeit.Timer(side, globals=names) for side in sides]
    calls = [_calls_per_round(timer) for timer in timers]
    rounds = []
    deadline = timeit.default_timer() + ROW_SECONDS
    while len(rounds) < (ROUNDS if timeit.default_timer() < deadline else MIN_ROUNDS):
        rounds.append(list(map(_round, timers, calls)))
    return [min(times) for times in zip(*rounds, strict=True)]


def _round(timer: timeit.Timer, calls: int) -> float:
    _settle()
    return timer.timeit(calls) / calls


def _settle() -> None:
    """Waits for the other side's worker threads, which spin for a while after their last job."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _calls_per_round(timer: timeit.Timer) -> int:
    _settle()
    timer.timeit(1)  # compiles and warms up
    count = 1
    while (took := timer.timeit(count)) < ROUND_SECONDS / 10:
        count *= 10
    return max(1, round(count * ROUND_SECONDS / took))
