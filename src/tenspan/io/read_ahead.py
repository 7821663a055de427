"""Keeping a disk busy while one batch of reads ends and the next is planned."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator

from tenspan.io.slices import Range

DISK_RATE = 8e9  # Fewer bytes a second than this did not come from the page cache.
WINDOW_BYTES = 256 << 20
HINT_BYTES = 1 << 20  # Linux cuts a hint to the length of the disk's longest request.
LONGEST_GAP = 64 << 10  # A disk reads through such a gap sooner than it serves another request.
SHORTEST_RUN = 256  # Hints for shorter ones would cost as much as the reads, even from the cache.


class ReadAhead:
    """Asks the system for `ranges` before they are read, in their order, unless they are cached."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self._hints = (hint for each in ranges for hint in _hints(each))
        self._lead = 0  # So many more of the ranges' bytes have been passed here than read.
        self._start = 0.0
        self.slow_batches = 0  # So many in a row have just been read at a disk's rate.

    @contextlib.contextmanager
    def reading(self, nbytes: int) -> Iterator[None]:
        """It goes around the reading of each batch, whose speed tells where the next one lies."""
        self._start = time.perf_counter()
        while self.slow_batches and self._lead < WINDOW_BYTES and (hint := next(self._hints, None)):
            descriptor, offset, length, wanted = hint
            self._lead += wanted
            if self._lead > 0 and length:
                os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
        yield
        self._lead -= nbytes
        is_slow = nbytes < DISK_RATE * (time.perf_counter() - self._start)
        self.slow_batches = self.slow_batches + 1 if is_slow else 0

    def untimed(self, work: Callable[[], None]) -> None:
        """Does work beside a batch, such as waiting for a stream, that says nothing of the file."""
        start = time.perf_counter()
        work()
        self._start += time.perf_counter() - start


def _hints(each: Range) -> Iterator[tuple[int, int, int, int]]:
    """Each has a descriptor, an offset, a length, and how many of those bytes are wanted."""
    descriptor, first, run, count, stride, _ = each
    if run < SHORTEST_RUN:
        yield descriptor, first, 0, run * count
        return
    together = max(HINT_BYTES // stride, 1) if stride - run <= LONGEST_GAP else 1
    for number in range(0, count, together):
        runs, offset = min(together, count - number), first + number * stride
        if runs > 1:
            yield descriptor, offset, (runs - 1) * stride + run, runs * run
        else:
            for start in range(0, run, HINT_BYTES):
                length = min(run - start, HINT_BYTES)
                yield descriptor, offset + start, length, length
