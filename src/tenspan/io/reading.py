"""Turning an entry of a file into a tensor, on any device."""

import numpy as np

from tenspan._core.allocate import empty
from tenspan._core.blob import from_blob
from tenspan._core.device import Device
from tenspan._core.dtype import uint8
from tenspan._core.errors import CopyRefusedError
from tenspan._core.handle import Handle
from tenspan._core.ordering import stream_for
from tenspan._core.stream import StreamRef
from tenspan.interop.intake import operand
from tenspan.io.entry import Entry, Reader, about
from tenspan.io.opened import OpenFile
from tenspan.ops.copy import copy_into
from tenspan.ops.direct import is_whole_bytes
from tenspan.ops.pieces import pieces
from tenspan.ops.transfer import staging
from tenspan.tensor import Tensor

# The kinds of memory that system calls can read and write.
HOST_KINDS = ("cpu", "pinned")


def as_bytes(t: Handle) -> Handle:
    """The bytes of a contiguous tensor, with the spare half of the last if it has one."""
    return t._restride((t.nbytes * 8 // t.dtype.bits,), (1,)).view(uint8)


def read_tensor(device: Device, stream: object, entry: Entry) -> Tensor:
    """A new contiguous tensor. On a GPU, its last pieces may still be on their way."""
    t: Tensor = empty(entry.shape, entry.required_dtype(), device=device, stream=stream)
    if t.size == 0:
        return t
    if entry.fortran_order:
        _read_in_pieces(_reversed_axes(t), entry, stream)
    elif entry.unpacked:
        _read_in_pieces(t, entry, stream)
    elif device.kind in HOST_KINDS:
        _read_whole(t, entry)
    elif t.nbytes <= staging.PIECE_BYTES:
        target = t if is_whole_bytes(t) else as_bytes(t)
        queue = stream_for(stream, t)
        stage = staging.lone_stage(target, target.dtype, queue)
        _read_whole(stage, entry, uncached=True)
        copy_into(target, stage, False, queue)
    elif (offset := entry.plain_offset()) is not None:
        _upload_bytes(as_bytes(t), entry.file, offset, stream_for(stream, t))
    else:
        _read_in_pieces(as_bytes(t), entry, stream)
    return t


def map_tensor(entry: Entry) -> Tensor:
    """A read-only tensor on the file's own pages."""
    dtype = entry.required_dtype()
    if entry.offset is None:
        raise _cannot_map(entry, "it is compressed or must be decoded")
    if entry.swapped:
        raise _cannot_map(entry, "its bytes are swapped")
    if entry.unpacked:
        raise _cannot_map(entry, f"it gives each {dtype} a byte, where tenspan packs two")
    if 0 in entry.shape:
        return empty(entry.shape, dtype).as_readonly()
    entry.file.require_unchanged()  # touching a page past a new end would kill the process
    pages = operand(entry.file.mapped)
    shape = entry.shape[::-1] if entry.fortran_order else entry.shape
    t: Tensor = from_blob(pages.ptr + entry.offset, shape, dtype, owner=pages, readonly=True)
    return _reversed_axes(t) if entry.fortran_order else t


def _cannot_map(entry: Entry, obstacle: str) -> CopyRefusedError:
    cause = about(entry.name, f"it cannot be mapped, as {obstacle}; leave out mmap=True to read it")
    return CopyRefusedError(f"{entry.file.path}: {cause}")


def _reversed_axes(t: Tensor) -> Tensor:
    return t.permute(tuple(reversed(range(t.ndim))))


def _read_whole(target: Handle, entry: Entry, uncached: bool = False) -> None:
    if (offset := entry.plain_offset()) is not None:
        entry.file.read_into(offset, target, uncached)
    else:
        _read_native(as_bytes(target), entry, entry.reader())


def _read_native(raw: Handle, entry: Entry, read: Reader) -> None:
    buffer = memoryview(raw)
    read(buffer)
    if entry.swapped:
        dtype = entry.required_dtype()
        width = dtype.bits // (16 if dtype._category == "complex" else 8)
        np.frombuffer(buffer, f"u{width}").byteswap(inplace=True)


def _upload_bytes(raw: Handle, file: OpenFile, offset: int, stream: StreamRef) -> None:
    """Bytes that the CPU need not look at, so the last ones can go past its caches."""
    ring = staging.UploadRing(raw.size, stream)
    for start, key in pieces(raw.shape, ring.piece_bytes):
        piece = raw._select(key)
        stage = ring.next(piece.shape, uint8)
        file.read_into(offset + start, stage, ring.ends_soon(raw.size - start))
        copy_into(piece, stage, False, stream)


def _read_in_pieces(target: Handle, entry: Entry, stream: object) -> None:
    """Fills `target` in row-major order. One piece is uploaded while the next is read."""
    width = max(target.dtype.bits // 8, 1)
    read, ring = entry.reader(), None
    if target.device.kind not in HOST_KINDS:
        ring = staging.UploadRing(target.size * width, stream_for(stream, target))
    piece_bytes = ring.piece_bytes if ring else staging.PIECE_BYTES
    for _, key in pieces(target.shape, piece_bytes // width):
        piece = target._select(key)
        shape = (piece.size * width,)
        stage = ring.next(shape, uint8) if ring else empty(shape, uint8)
        _read_native(stage, entry, read)
        elements: Handle
        if entry.unpacked:
            elements = operand(np.frombuffer(memoryview(stage), target.dtype._numpy))
        else:
            elements = stage.view(target.dtype)
        copy_into(piece, elements.reshape(piece.shape), stream=stream)
        del stage, elements  # so that the next piece can have the same memory
