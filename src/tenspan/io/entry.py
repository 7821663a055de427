"""What a header says of its tensors, whatever the format."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenspan._core.dtype import DType
from tenspan.io.header_checks import shape_fault
from tenspan.io.opened import OpenFile, quoted

# Fills a buffer with a tensor's next bytes.
Reader = Callable[[memoryview], None]


@dataclass(slots=True)
class Entry:
    file: OpenFile
    shape: tuple[int, ...]
    dtype: DType | None  # None if the file leaves it untyped, or tenspan has no such type
    offset: int | None  # of the first element in the file; None if compressed
    name: str | None = None  # None if the file holds nothing else
    obstacle: str = ""  # why there is no dtype, and the remedy
    swapped: bool = False
    fortran_order: bool = False
    unpacked: bool = False  # each 4-bit element has a byte to itself
    start_reading: Callable[[], Reader] | None = None  # where more than copying is needed

    def plain_offset(self) -> int | None:
        """None unless the elements are stored just as they lie in memory."""
        needs_work = self.swapped or self.fortran_order or self.unpacked or self.start_reading
        return None if needs_work else self.offset

    def reader(self) -> Reader:
        if self.start_reading:
            return self.start_reading()
        assert self.offset is not None
        return reader_at(self.file, self.offset)

    def required_dtype(self) -> DType:
        if self.dtype is None:
            raise self.file.bad(about(self.name, self.obstacle))
        return self.dtype


class Contents(NamedTuple):
    """What a format finds in a file. An entry may read its own header when it is asked for."""

    entries: dict[str, Callable[[], Entry]]
    metadata: dict[str, Any]
    writer_may_sort: bool = False  # if so, names in alphabetical order say nothing of the saved one
    # This opens the tensors that a checkpoint's shards hold although its index omits them.
    unlisted: Callable[[], dict[str, Callable[[], Entry]]] = dict
    order_is_guessed: bool = False  # if so, nothing recorded the order of the names


def reader_at(file: OpenFile, position: int) -> Reader:
    def read(buffer: memoryview) -> None:
        nonlocal position
        file.read_into(position, buffer)
        position += len(buffer)

    return read


def reader_of(pieces: Iterable[Any]) -> Reader:
    """Reads the bytes of contiguous arrays, one after another, and takes each when it is needed."""
    remaining, unread = iter(pieces), memoryview(b"")

    def read(buffer: memoryview) -> None:
        nonlocal unread
        while buffer:
            unread = unread or memoryview(next(remaining)).cast("B")
            count = min(len(buffer), len(unread))
            buffer[:count] = unread[:count]
            buffer, unread = buffer[count:], unread[count:]

    return read


def about(name: str | None, cause: str) -> str:
    return cause if name is None else f"tensor {quoted(name)}: {cause}"


def checked_shape(shape: Any, file: OpenFile, name: str | None) -> tuple[int, ...]:
    if cause := shape_fault(shape):
        raise file.bad(about(name, f"the shape {quoted(shape)} {cause}"))
    return tuple(shape)


def byte_count(shape: tuple[int, ...], bits: int) -> int:
    return (math.prod(shape) * bits + 7) // 8
