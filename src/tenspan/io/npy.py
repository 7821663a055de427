"""NumPy's `.npy`. NumPy's own header reader refuses what ml_dtypes and TensorRT-LLM write."""

import ast
import functools
import math
import re
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from tenspan._core.dtype import DType, from_numpy_dtype
from tenspan.io.entry import Entry, about, byte_count, checked_shape
from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import NAME_THE_TYPE, NEVER_UNPICKLED, refuse_known_contents
from tenspan.io.writing import Outgoing

NPY_MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 16

_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"
# ml_dtypes writes V1, V2 and f1; TensorRT-LLM's C++ writes x, which does not even give a width.
_UNTYPED = re.compile(r"[<>|=]?(?:V([1-9]\d{0,8})|f(1)|x)")
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")


class _BadHeader(Exception):
    """The cause alone: `parse` knows the file and the tensor."""


def is_npy(file: OpenFile) -> bool:
    return file.read(0, len(NPY_MAGIC)) == NPY_MAGIC


def open_npy(file: OpenFile, dtype: DType | None) -> Entry:
    if not is_npy(file):
        refuse_known_contents(file)
    return parse(file, None, file.read, file.size, dtype)


def parse(
    file: OpenFile,
    name: str | None,
    read: Callable[[int, int], bytes],
    size: int,
    dtype: DType | None,
) -> Entry:
    """The array in the `size` bytes that `read(offset, count)` gives. Its offset is among them."""
    try:
        header, offset = _read_header(read)
        shape = checked_shape(header["shape"], file, name)
        descr, available = header["descr"], size - offset
        fortran_order = header["fortran_order"] and sum(length > 1 for length in shape) > 1
        if isinstance(descr, str) and (untyped := _UNTYPED.fullmatch(descr)):
            width = int(untyped[1] or untyped[2] or 0)
            bits = 8 * width or _bits_from_size(shape, available, dtype, fortran_order)
            dtype, obstacle = _name_untyped(descr, bits, dtype)
            swapped = bits > 8 and descr.startswith(_FOREIGN_ORDER)
        else:
            bits, dtype, obstacle = _read_type(descr)
            swapped = bits > 8 and not np.dtype(descr).isnative
        if bits:
            _check_size(shape, bits, available)
    except _BadHeader as cause:
        raise file.bad(about(name, str(cause))) from None
    return Entry(
        file,
        shape,
        dtype,
        offset,
        name,
        obstacle,
        swapped=swapped,
        fortran_order=fortran_order,
        unpacked=dtype is not None and dtype.bits < bits,
    )


def _read_header(read: Callable[[int, int], bytes]) -> tuple[dict[str, Any], int]:
    lead = read(0, 12)
    if not NPY_MAGIC.startswith(lead[:6]):
        raise _BadHeader(f"it does not begin as a .npy file does, but with {lead!r}")
    if len(lead) < 12:
        raise _BadHeader(f"it is truncated inside its header; {GET_IT_AGAIN}")
    if lead[6] not in (1, 2, 3) or lead[7] != 0:
        raise _BadHeader(f"it is .npy version {lead[6]}.{lead[7]}; tenspan reads 1.0, 2.0 and 3.0")
    start = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:start], "little")
    if length > MAX_HEADER_BYTES:
        raise _BadHeader(f"its header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}")
    raw = read(start, length)
    if len(raw) < length:
        raise _BadHeader(f"it is truncated inside its header; {GET_IT_AGAIN}")
    return _parse_header(raw, is_utf8=lead[6] == 3), start + length


@functools.lru_cache(32)  # the members of an archive have few shapes between them
def _parse_header(raw: bytes, is_utf8: bool) -> dict[str, Any]:
    try:
        text = raw.decode() if is_utf8 else _PYTHON_2_LONG.sub("", raw.decode("latin-1"))
        header = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        header = None
    if (
        not isinstance(header, dict)
        or header.keys() != {"descr", "fortran_order", "shape"}
        or not isinstance(header["fortran_order"], bool)
        or not isinstance(header["shape"], tuple)
    ):
        raise _BadHeader(
            f"its header is not a dict of descr, fortran_order and shape: {quoted(raw.rstrip())}"
        )
    return header


def _read_type(descr: object) -> tuple[int, DType | None, str]:
    """The bits of an element (0 if unknown), its dtype, and why there is none."""
    if isinstance(descr, list):
        return 0, None, "it holds records, which no tensor can; save each field as its own array"
    try:
        stored = np.dtype(descr) if isinstance(descr, str) else None
    except (TypeError, ValueError, SyntaxError, Warning):  # where warnings are errors
        stored = None
    if stored is None:
        raise _BadHeader(f"its header names the unknown type {quoted(descr)}")
    if stored.hasobject:
        return 0, None, f"it holds pickled Python objects: {NEVER_UNPICKLED}"
    if dtype := from_numpy_dtype(stored.newbyteorder("=")):
        return max(dtype.bits, 8), dtype, ""
    holds = f"it holds NumPy's {quoted(str(stored))}"
    return 0, None, f"{holds}, which tenspan has no dtype for; use numpy.load"


def _bits_from_size(
    shape: tuple[int, ...], available: int, dtype: DType | None, fortran_order: bool
) -> int:
    if dtype and byte_count(shape, dtype.bits) == available:
        return 0 if dtype.bits == 4 and fortran_order else dtype.bits
    return 8 * available // max(math.prod(shape), 1)


def _name_untyped(descr: str, bits: int, dtype: DType | None) -> tuple[DType | None, str]:
    if dtype and bits in (dtype.bits, max(dtype.bits, 8)):
        return dtype, ""
    stored = f"it holds untyped {bits}-bit elements ({descr!r})"
    if dtype:
        return None, f"{stored}, but {dtype} has {dtype.bits} bits"
    return None, f"{stored}, as NumPy saves bfloat16 and float8; {NAME_THE_TYPE}"


def _check_size(shape: tuple[int, ...], bits: int, available: int) -> None:
    needed = byte_count(shape, bits)
    sizes = f"shape {shape} of {bits}-bit elements takes {needed} bytes, and {available} follow"
    if available < needed:
        raise _BadHeader(f"it is truncated, or its header is wrong: {sizes}; {GET_IT_AGAIN}")
    if available > needed:
        raise _BadHeader(f"its header is wrong, or more was appended to the array: {sizes}")


def require_nameable(dtype: DType, name: str | None) -> None:
    if not dtype._in_numpy:
        is_integer = dtype._category != "float"
        remedy = "astype('int8')" if is_integer else ".safetensors, or astype('float32')"
        raise TypeError(about(name, f"NumPy's formats cannot name {dtype}; use {remedy}"))


def write_npy(out: IO[bytes], tensor: Outgoing) -> None:
    require_nameable(tensor.dtype, None)
    write_header(out, tensor.dtype._numpy, tensor.shape)
    tensor.write(out)


def write_header(out: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(out, header)
