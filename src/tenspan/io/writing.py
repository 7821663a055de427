"""Turning any tensor into the row-major bytes that every format stores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Protocol

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan.io.reading import HOST_KINDS, as_bytes
from tenspan.ops.copy import converted, copy_into
from tenspan.ops.direct import is_whole_bytes
from tenspan.ops.pieces import pieces

PIECE_BYTES = 32 << 20


def _write_bytes(raw: memoryview, out: IO[bytes]) -> None:
    """In pieces, so that Ctrl-C can interrupt it."""
    for start in range(0, len(raw), PIECE_BYTES):
        out.write(raw[start : start + PIECE_BYTES])


class Writable(Protocol):
    """What a format needs of a tensor to save: its description, and then its row-major bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    def write(self, out: IO[bytes]) -> None: ...


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A tensor to save. Headers are written from this, and a lazy one is fetched only later."""

    shape: tuple[int, ...]
    dtype: DType
    fetch: Callable[[], Handle]
    stream: object

    def write(self, out: IO[bytes]) -> None:
        t = self.fetch()
        if t.size == 0:
            return
        if t.device.kind in HOST_KINDS and is_whole_bytes(t):
            _write_bytes(memoryview(as_bytes(t).as_readonly()), out)
        elif t.dtype.bits == 4:  # a piece could end inside a byte, so it is packed whole
            packed = memoryview(as_bytes(converted(t, "cpu", stream=self.stream)))
            if t.size % 2:
                packed[-1] &= 0x0F
            _write_bytes(packed, out)
        else:
            self._write_in_pieces(t, out)

    def _write_in_pieces(self, t: Handle, out: IO[bytes]) -> None:
        piece_size = min(PIECE_BYTES * 8 // t.dtype.bits, t.size)
        buffer = empty(piece_size, t.dtype)
        for _, key in pieces(t.shape, piece_size):
            piece = t._select(key)
            stage = buffer[: piece.size]
            copy_into(stage.reshape(piece.shape), piece, stream=self.stream)
            out.write(memoryview(as_bytes(stage)))
