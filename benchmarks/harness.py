"""Timing a job and its peer in turns."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass, field

ROUNDS = 7
ROUND_SECONDS = 0.05


@dataclass
class Race:
    """tenspan against one peer, on the same data.

    A side is a function, or a statement over `names` where a function call would weigh on it.
    `check` tells whether tenspan's side gave the right result.
    """

    job: str
    ours: Callable[[], object] | str
    peer_name: str
    peer: Callable[[], object] | str
    target: float  # the peer's time over ours
    check: Callable[[object], object]
    nbytes: int = 0  # moved by one call, for a rate
    names: dict[str, object] = field(default_factory=dict)

    def run(self) -> str:
        result = eval(self.ours, self.names) if isinstance(self.ours, str) else self.ours()
        if not self.check(result):
            raise AssertionError(f"{self.job}: tenspan's result is wrong")
        del result
        ours, peer = best_times(self.ours, self.peer, names=self.names)
        ratio = peer / ours
        return (
            f"{self.job:<46} {self._cost(ours):>11}  {self.peer_name:<26} {self._cost(peer):>11}"
            f"  {ratio:6.2f}×  target {self.target:g}×{_verdict(ratio >= self.target)}"
        )

    def _cost(self, seconds: float) -> str:
        if self.nbytes:
            return f"{self.nbytes / seconds / 1e9:,.1f} GB/s"
        return f"{seconds * 1e9:,.0f} ns" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


@dataclass
class Ceiling:
    """A figure that must stay under a limit, such as scratch memory."""

    job: str
    measure: Callable[[], float]
    limit: float
    unit: str

    def run(self) -> str:
        value = self.measure()
        figure = f"{value:,.1f} {self.unit}"
        return (
            f"{self.job:<46} {figure:>11}  at most {self.limit:g} {self.unit}"
            f"{_verdict(value <= self.limit)}"
        )


def _verdict(met: bool) -> str:
    return "" if met else "  SHORT"


def best_times(*sides: Callable[[], object] | str, names: dict | None = None) -> list[float]:
    """Seconds a call for each side: the best of several rounds, taken in turns."""
    timers = [timeit.Timer(side, globals=names) for side in sides]
    calls = []
    for timer in timers:
        timer.timeit(1)  # compiles and warms up
        count = 1
        while (took := timer.timeit(count)) < ROUND_SECONDS / 10:
            count *= 10
        calls.append(max(1, round(count * ROUND_SECONDS / took)))
    rounds = [
        [timer.timeit(count) / count for timer, count in zip(timers, calls, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]
