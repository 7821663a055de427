"""Finding allocations that are still held."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from tenspan._core.allocate import observers
from tenspan._core.device import Device
from tenspan._core.failing import is_tenspans
from tenspan._core.storage import Storage
from tenspan.memory.sizes import in_units


class Allocation(NamedTuple):
    """`size` bytes on `device`, asked for at `lineno` of `filename`."""

    size: int
    device: Device
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {in_units(self.size)} on {self.device}"


class AllocationLog:
    """What `track_allocations` saw. It prints a line for each entry of `live`."""

    def __init__(self) -> None:
        self._lines: weakref.WeakKeyDictionary[Storage, tuple[str, int]]
        self._lines = weakref.WeakKeyDictionary()

    @property
    def live(self) -> list[Allocation]:
        """Each `Allocation` that a tensor, view or export still holds, oldest first."""
        return [
            Allocation(storage.resource.requested, storage.device, *line)
            for reference in self._lines.keyrefs()
            if (storage := reference()) is not None and (line := self._lines.get(storage))
        ]

    def __str__(self) -> str:
        return "\n".join(map(str, self.live)) or "no tracked allocation is still held"

    def _add(self, storage: Storage) -> None:
        self._lines[storage] = _users_line()


def _users_line() -> tuple[str, int]:
    frame = inspect.currentframe()
    while frame is not None and is_tenspans(frame):
        frame = frame.f_back
    return ("<unknown>", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


@contextlib.contextmanager
def track_allocations() -> Iterator[AllocationLog]:
    """Notes every allocation that any thread makes inside `with track_allocations() as log:`.

    `log.live` then lists those that are still held, each with its size and source line.
    """
    log = AllocationLog()
    observers.append(log._add)
    try:
        yield log
    finally:
        observers.remove(log._add)
