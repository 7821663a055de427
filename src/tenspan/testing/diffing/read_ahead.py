"""Reading a file's small tensors several at a time. One alone is too little for the threads."""

from tenspan._core.allocate import empty
from tenspan._core.blob import from_blob
from tenspan._core.dtype import uint8
from tenspan._core.handle import Handle
from tenspan._core.threads import get_num_threads
from tenspan.io.entry import Entry, byte_count
from tenspan.io.opened import OpenFile

LARGEST_TENSOR, LARGEST_WINDOW = 1 << 20, 4 << 20
WINDOW_A_THREAD = 1 << 20  # more would leave the caches before it is used


class ReadAhead:
    """A window on one file, which grows for as long as tensors are taken in their stored order."""

    def __init__(self) -> None:
        self._file: OpenFile | None = None
        self._run_start = self._run_stop = 0  # of the latest tensors that follow each other
        self._window_start = 0
        self._window: Handle = empty(0, uint8)

    def view(self, entry: Entry, may_read: bool) -> Handle | None:
        """None unless the tensor is small, and stored just as it lies in memory."""
        start, dtype = entry.plain_offset(), entry.dtype
        if start is None or dtype is None:
            return None
        stop = start + byte_count(entry.shape, dtype.bits)
        if not start < stop <= start + LARGEST_TENSOR:
            return None
        if entry.file is not self._file or not self._run_start <= start <= self._run_stop:
            self._run_start = start
        self._run_stop = stop
        is_near = self._window_start <= start and stop <= self._window_start + self._window.size
        if entry.file is not self._file or not is_near:
            if not may_read:
                return None
            most = min(LARGEST_WINDOW, WINDOW_A_THREAD * get_num_threads())
            ahead = min(2 * (stop - self._run_start), most, entry.file.size - start)
            window = empty(max(ahead, stop - start), uint8, capacity=LARGEST_WINDOW)
            entry.file.read_into(start, window)
            self._file, self._window_start, self._window = entry.file, start, window
        address = self._window.ptr + start - self._window_start
        t: Handle = from_blob(address, entry.shape, dtype, owner=self._window)
        return t
