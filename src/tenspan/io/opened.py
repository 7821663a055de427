"""A file held open, so that renaming, replacing or deleting it changes nothing."""

import io
import mmap
import os
import stat
from pathlib import Path

from tenspan._core.errors import FormatError
from tenspan.io.descriptor import Descriptor

GET_IT_AGAIN = "download or write it again"


def quoted(value: object) -> str:
    """Something that a file says, made safe and short enough for a message."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "(too long to print)"
    return text if len(text) <= 200 else f"{text[:200]}..."


def bad_file(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path}: {cause}")


class OpenFile(Descriptor):
    """Open while anything refers to it. Reads name their offset, so threads and forks can share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped: mmap.mmap | None = None
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for a writer
            raise self.bad("it is not a regular file; write the data to one first")
        # Unlike a bare descriptor, it closes even if Ctrl-C lands before the next line.
        self._file = io.FileIO(path)
        super().__init__(self._file.fileno())

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def bad(self, cause: str) -> FormatError:
        return bad_file(self.path, cause)

    @property
    def reopenable(self) -> str:
        """A path for a library to open, which leads to this file even if it was since replaced."""
        return f"/proc/self/fd/{self.descriptor}"

    def read(self, offset: int, count: int) -> bytes:
        """Fewer than `count` bytes where the file ends."""
        count = min(count, self.size - offset)
        return os.pread(self.descriptor, count, offset) if count > 0 and offset >= 0 else b""

    @property  # not cached_property, whose lock on Python 3.11 can stay held in a forked child
    def mapped(self) -> mmap.mmap:
        """All of the file, read-only. It outlives the descriptor."""
        if self._mapped is None:
            self._mapped = mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_READ)
        return self._mapped

    def _overwritten(self) -> FormatError:
        return self.bad("it was overwritten in place after it was opened; load it again")

    def _truncated(self, stop: int) -> FormatError:
        return self.bad(f"it is truncated before byte {stop}; {GET_IT_AGAIN}")
