"""NumPy's `.npz`: a zip of `.npy` members. Metadata is JSON in the zip's comment."""

import contextlib
import functools
import json
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from tenspan._core.dtype import DType
from tenspan.io import npy
from tenspan.io.entry import Contents, Entry, Reader, about, reader_at
from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import ALLOW_PICKLE, refuse_known_contents
from tenspan.io.writing import Outgoing
from tenspan.memory.sizes import in_units

# A compressed member may expand to this size, or this many times, whichever is more.
ANY_RATIO_BYTES = 1 << 30
MAX_RATIO = 100
MAX_DIRECTORY_BYTES = 100_000_000
MAX_COMMENT_BYTES = 0xFFFF

_BEST_DEFLATE_RATIO = 1032
_INFLATE_BYTES = 1 << 20
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_MACOS_NOTES = "__MACOSX/"
_ENCRYPTED = 1
_MEMBER_MAGIC = b"PK\x03\x04"
_END_MAGIC = b"PK\x05\x06"
_END_RECORD = struct.Struct("<10xH10x")  # the number of members
_END64_MAGIC = b"PK\x06\x06"
_END64_RECORD = struct.Struct("<4s28xQ36x")  # the same for zip64, with the locator after it
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field


class _Cursor(threading.local):
    """What `zipfile` reads from, with a position for each thread.

    Forked children would share the descriptor's, and some versions of `zipfile` race on theirs.
    """

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._position = 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            size = self._file.size - self._position
        if size > MAX_DIRECTORY_BYTES:  # nothing else is read in one go
            raise zipfile.BadZipFile(
                f"its directory claims {size} bytes, over the limit of {MAX_DIRECTORY_BYTES}"
            )
        data = self._file.read(self._position, size)
        self._position += len(data)
        return data


@contextlib.contextmanager
def _zip_errors(file: OpenFile, name: str | None) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        NotImplementedError,
        OSError,
        UnicodeError,
    ) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the system failed, and the archive may be sound
        file.require_unchanged()
        detail = quoted(str(error)) if str(error) else "it ends early"
        cause = f"the zip archive is truncated or damaged ({detail})"
        raise file.bad(about(name, f"{cause}; {GET_IT_AGAIN}")) from error


def is_npz(file: OpenFile) -> bool:
    return file.read(0, 4) in (_MEMBER_MAGIC, _END_MAGIC)


def open_npz(file: OpenFile, dtype: DType | None) -> Contents:
    if not is_npz(file):
        refuse_known_contents(file)
    with _zip_errors(file, None):
        archive = zipfile.ZipFile(_Cursor(file))
        # The cursor needs no lock, and one that is held at a fork would stay held in the child.
        vars(archive)["_lock"] = contextlib.nullcontext()
        _require_all_members(file, archive)
    contents = Contents({}, _metadata(archive.comment))
    describe = functools.cache(functools.partial(_entry, file, archive, dtype))
    for member in archive.infolist():
        if member.filename.endswith("/data.pkl"):
            raise file.bad(f"it is a pickle from torch.save: {ALLOW_PICKLE}")
        if (name := _tensor_name(file, archive, member)) is None:
            continue
        if name in contents.entries:
            raise file.bad(f"it holds two tensors named {quoted(name)}")
        _check_member(file, name, member)
        contents.entries[name] = functools.partial(describe, name, member)
    if archive.infolist() and not contents.entries:
        raise file.bad("it is a zip archive with no .npy file in it")
    return contents


def _require_all_members(file: OpenFile, archive: zipfile.ZipFile) -> None:
    """A damaged directory can hide a tensor, which `zipfile` does not notice."""
    start = max(file.size - MAX_COMMENT_BYTES - _END_RECORD.size, 0)
    tail = file.read(start, file.size)
    end = tail.rfind(_END_MAGIC)
    (count,) = _END_RECORD.unpack_from(tail, end)
    members = archive.infolist()
    listed = len(members) & 0xFFFF  # writers without zip64 let the count wrap
    before = file.read(start + end - _END64_RECORD.size, _END64_RECORD.size)
    if before.startswith(_END64_MAGIC):
        listed, count = len(members), _END64_RECORD.unpack(before)[1]
    if count != listed:
        raise zipfile.BadZipFile(f"its directory lists {len(members)} of its {count} members")
    if not members and file.read(0, 4) != _END_MAGIC:
        raise zipfile.BadZipFile("its directory lists none of its members")


def _tensor_name(file: OpenFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> str | None:
    """None for a member that is no array. As in NumPy, an array need not have the suffix."""
    name = member.filename
    if name.startswith(_MACOS_NOTES):
        return None
    if name.lower().endswith(".npy"):
        return name[: -len(".npy")]
    if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
        return name  # it may be an array, so it is refused and not left out
    # Opening compares the name with the member's own copy, so damage to it hides no tensor.
    with _zip_errors(file, None), archive.open(member) as source:
        is_array = source.read(len(npy.NPY_MAGIC)) == npy.NPY_MAGIC
    return name if is_array else None


def _metadata(comment: bytes) -> dict[str, Any]:
    """Other tools leave comments of their own, which are not metadata."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(comment), dict):
            return found
    return {}


def _check_member(file: OpenFile, name: str, member: zipfile.ZipInfo) -> None:
    packed, size = member.compress_size, member.file_size
    is_stored = member.compress_type == zipfile.ZIP_STORED
    if member.flag_bits & _ENCRYPTED:
        cause = "it is encrypted; unzip it first"
    elif member.compress_type not in _METHODS:
        cause = f"it uses zip method {member.compress_type}, not deflate; unzip it first"
    elif member.header_offset + packed > file.size:
        cause = f"it claims {packed} bytes, which run past the end of the file; {GET_IT_AGAIN}"
    elif size > max(ANY_RATIO_BYTES, MAX_RATIO * packed):
        cause = (
            f"it would expand from {packed} bytes to {in_units(size)}, over the limit of "
            f"{ANY_RATIO_BYTES >> 30} GiB or {MAX_RATIO} times; if you trust it, unzip it first"
        )
    elif size != packed if is_stored else size > _BEST_DEFLATE_RATIO * packed:
        cause = f"the directory claims {size} bytes, which its {packed} cannot hold; {GET_IT_AGAIN}"
    else:
        return
    raise file.bad(about(name, cause))


def _entry(
    file: OpenFile,
    archive: zipfile.ZipFile,
    dtype: DType | None,
    name: str,
    member: zipfile.ZipInfo,
) -> Entry:
    file.require_unchanged()
    with _zip_errors(file, name), archive.open(member) as source:
        head = bytearray()

        def read(offset: int, count: int) -> bytes:
            head.extend(source.read(max(offset + count - len(head), 0)))
            return bytes(head[offset : offset + count])

        entry = npy.parse(file, name, read, member.file_size, dtype)
        # The local header's extra field is not as long as the directory's.
        lengths = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
    if member.compress_type == zipfile.ZIP_DEFLATED:
        inflate = functools.partial(_inflating_reader, file, name, archive, member, len(head))
        entry.offset, entry.start_reading = None, inflate
        return entry
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if start + member.file_size > file.size:
        raise file.bad(about(name, f"it runs past the end of the file; {GET_IT_AGAIN}"))
    entry.offset = offset = start + len(head)
    entry.start_reading = functools.partial(_checking_reader, file, name, offset, member, head)
    return entry


def _checking_reader(
    file: OpenFile, name: str, offset: int, member: zipfile.ZipInfo, header: bytearray
) -> Reader:
    """Reads a stored member straight into place, where `zipfile` would copy it twice."""
    read_unchecked = reader_at(file, offset)
    checksum, left = zlib.crc32(header), member.file_size - len(header)

    def read(buffer: memoryview) -> None:
        nonlocal checksum, left
        read_unchecked(buffer)
        checksum, left = zlib.crc32(buffer, checksum), left - len(buffer)
        if left == 0 and checksum != member.CRC:
            raise file.bad(about(name, f"it is damaged (bad CRC-32); {GET_IT_AGAIN}"))

    return read


def _inflating_reader(
    file: OpenFile, name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo, skip: int
) -> Reader:
    with _zip_errors(file, name):
        source = archive.open(member)
        source.read(skip)

    def read(buffer: memoryview) -> None:
        with _zip_errors(file, name):
            for start in range(0, len(buffer), _INFLATE_BYTES):
                part = buffer[start : start + _INFLATE_BYTES]
                if len(data := source.read(len(part))) < len(part):
                    raise EOFError
                part[:] = data
        file.require_unchanged()

    return read


def write_npz(out: IO[bytes], tensors: Mapping[str, Outgoing], metadata: dict[str, str]) -> None:
    comment = json.dumps(metadata).encode() if metadata else b""
    if len(comment) > MAX_COMMENT_BYTES:
        raise ValueError(
            f"the metadata takes {len(comment)} bytes, and .npz has room for "
            f"{MAX_COMMENT_BYTES}; use .safetensors"
        )
    for name, tensor in tensors.items():
        npy.require_nameable(tensor.dtype, name)
        if "\0" in name or name.startswith(_MACOS_NOTES) or len(f"{name}.npy".encode()) > 0xFFFF:
            raise ValueError(f"a zip member cannot be named {quoted(name)}; use .safetensors")
        if f"{name}.npy" in tensors:
            raise ValueError(
                f"NumPy would read {quoted(name)} for {quoted(f'{name}.npy')}; use .safetensors"
            )
    with zipfile.ZipFile(out, "w") as archive:
        archive.comment = comment
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_npy(member, tensor)
