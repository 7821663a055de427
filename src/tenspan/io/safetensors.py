"""`.safetensors`: a JSON header, then every tensor's bytes.

The safetensors library judges whether a file is valid. Its writer is not used, because it sorts the
names and needs every tensor in contiguous host memory at once.
"""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from typing import IO, Any

from safetensors import SafetensorError, safe_open

from tenspan._core.dtype import as_dtype
from tenspan._core.geometry import MAX_AXES
from tenspan.io.entry import Contents, Entry, about, byte_count, checked_shape
from tenspan.io.json_objects import MAX_JSON_BYTES, parse_object
from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import refuse_known_contents
from tenspan.io.writing import Writable

_METADATA = "__metadata__"
# The library, which sorts the names, pads a header with fewer spaces than these.
_KEPT_ORDER = b" " * 8
# A dump of token ids can begin like a length and a brace, but a zero byte follows.
_JSON_OBJECT = re.compile(rb'\s*\{\s*["}](?!\0)')
_DTYPES = {
    code: as_dtype(name)
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F4": "float4_e2m1fn",
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def is_safetensors(file: OpenFile) -> bool:
    head = file.read(0, 256)
    if not _JSON_OBJECT.match(head, 8):
        return False
    header_end = 7 + int.from_bytes(head[:8], "little")
    return file.read(header_end, 1) in (b"}", b" ", b"\n", b"\r", b"\t")


def open_safetensors(file: OpenFile) -> Contents:
    if not is_safetensors(file):
        refuse_known_contents(file)
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_JSON_BYTES:
        raise file.bad(
            f"its header claims {length} bytes, over the limit of {MAX_JSON_BYTES}; "
            "it is damaged, or not a safetensors file"
        )
    start = 8 + length
    if start > file.size:
        raise file.bad(f"it is truncated inside its header, at byte {file.size}; {GET_IT_AGAIN}")
    text = file.read(8, length)
    header = parse_object(file, text, "header")
    metadata = header.pop(_METADATA, None) or {}
    try:
        _validate(file)
    except SafetensorError as error:
        cause = _wrong_size(header, start, file) or f"it is not valid: {quoted(str(error))}"
        raise file.bad(cause) from error
    contents = Contents({}, metadata, writer_may_sort=not text.endswith(_KEPT_ORDER))
    for name, fields in header.items():
        contents.entries[name] = functools.partial(_entry, file, name, fields, start)
    return contents


def _validate(file: OpenFile) -> None:
    by_descriptor = f"/proc/self/fd/{file.descriptor}"  # the path may name another file by now
    try:
        safe_open(by_descriptor, "numpy", backend="pread")
    except FileNotFoundError:
        # The library gives this error whatever kept it from opening the file. Find the real one.
        try:
            os.close(os.open(by_descriptor, os.O_RDONLY))
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                error.filename = str(file.path)
            raise error from None
        raise


def _wrong_size(header: dict[str, Any], start: int, file: OpenFile) -> str | None:
    """The sizes that the library's messages leave out, if the header is sound enough to tell."""
    with contextlib.suppress(TypeError, KeyError, ValueError):
        end = start
        for name, fields in header.items():
            first, last = map(int.__index__, fields["data_offsets"])
            shape = tuple(map(int.__index__, fields["shape"][: MAX_AXES + 1]))
            dtype = _DTYPES[fields["dtype"]]
            if (needed := byte_count(shape, dtype.bits)) != last - first:
                cause = f"shape {quoted(shape)} of {dtype} takes {quoted(needed)} bytes"
                return about(name, f"{cause}, but the header gives it {quoted(last - first)}")
            end = max(end, start + last)
        if end > file.size:
            sizes = f"it has {file.size} of its {quoted(end)} bytes"
            return f"it is truncated: {sizes}; {GET_IT_AGAIN}"
        if end < file.size:
            return f"{file.size - end} bytes follow its last tensor; {GET_IT_AGAIN}"
    return None


def _entry(file: OpenFile, name: str, fields: Any, start: int) -> Entry:
    if not isinstance(fields, dict):
        raise file.bad(about(name, "the header does not describe it by a JSON object"))
    shape, dtype = checked_shape(fields["shape"], file, name), _DTYPES.get(str(fields["dtype"]))
    obstacle = (
        "" if dtype else f"it holds {quoted(fields['dtype'])}, which tenspan has no dtype for"
    )
    return Entry(file, shape, dtype, start + fields["data_offsets"][0], name, obstacle)


def write_safetensors(
    out: IO[bytes], tensors: Mapping[str, Writable], metadata: dict[str, str]
) -> None:
    """The header keeps the mapping's order. The data goes widest first, which aligns all of it."""
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    header |= {name: _describe(name, tensor) for name, tensor in tensors.items()}
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].dtype.bits)
    end = 0
    for name, tensor in widest_first:
        start, end = end, end + byte_count(tensor.shape, tensor.dtype.bits)
        header[name]["data_offsets"] = [start, end]
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode() + _KEPT_ORDER
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"the names and metadata take {len(text)} bytes, over safetensors' limit of "
            f"{MAX_JSON_BYTES}; split them among files"
        )
    out.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in widest_first:
        tensor.write(out)


def _describe(name: str, tensor: Writable) -> dict[str, Any]:
    dtype = tensor.dtype
    if name == _METADATA:
        raise ValueError(f"safetensors keeps the name {_METADATA!r} for itself; choose another")
    if dtype not in _CODES:
        remedy = ".npz" if dtype._in_numpy else "astype('int8'), or view('uint8') to keep it packed"
        raise TypeError(about(name, f"safetensors cannot name {dtype}; use {remedy}"))
    if math.prod(tensor.shape) * dtype.bits % 8:
        cause = f"safetensors holds only an even number of {dtype}, not shape {tensor.shape}"
        raise ValueError(about(name, f"{cause}; pad it, or use astype('float8_e4m3fn')"))
    return {"dtype": _CODES[dtype], "shape": tensor.shape}
