"""llama.cpp's GGUF, whose header the `gguf` package parses and whose blocks it dequantises."""

import functools
import math
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenspan._core.dtype import as_dtype, float32
from tenspan.io.entry import Contents, Entry, Reader, about, checked_shape, reader_of
from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import refuse_known_contents

# A longer array in the metadata is a tokenizer's, and is left out.
MAX_ARRAY_LENGTH = 1024

_PIECE_ELEMENTS = 1 << 18
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_PLAIN = {"BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind, widths in (("F", "float", (16, 32, 64)), ("I", "int", (8, 16, 32, 64)))
    for bits in widths
}


@dataclass(frozen=True)
class Stored:
    """One tensor of a GGUF file. Its shape is NumPy's, which is the reverse of ggml's."""

    file: OpenFile
    name: str
    shape: tuple[int, ...]
    type: Any  # a `gguf.GGMLQuantizationType`
    offset: int
    nbytes: int
    swapped: bool

    def entry(self) -> Entry:
        if plain := _PLAIN.get(self.type.name):
            dtype = as_dtype(plain)
            swapped = self.swapped and dtype.bits > 8
            return Entry(self.file, self.shape, dtype, self.offset, self.name, swapped=swapped)
        if obstacle := self._obstacle():
            return Entry(self.file, self.shape, None, None, self.name, obstacle)
        return Entry(self.file, self.shape, float32, None, self.name, start_reading=self._reader)

    def _obstacle(self) -> str | None:
        import gguf

        if self.swapped:
            return f"its {self.type.name} blocks have the other byte order; use gguf-convert-endian"
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[self.type][1], np.uint8), self.type)
        except NotImplementedError:
            return f"the gguf package cannot dequantise {self.type.name}; try a later release"
        return None

    def _reader(self) -> Reader:
        import gguf

        elements, width = gguf.GGML_QUANT_SIZES[self.type]
        step = _PIECE_ELEMENTS // elements * width

        def piece(start: int) -> np.ndarray:
            blocks = np.empty(min(step, self.nbytes - start), np.uint8)
            self.file.read_into(self.offset + start, blocks.data)
            with np.errstate(all="ignore"):  # A damaged scale gives NaN, which checks report.
                return np.ascontiguousarray(gguf.dequantize(blocks, self.type), np.float32)

        return reader_of(map(piece, range(0, self.nbytes, step)))


def is_gguf(file: OpenFile) -> bool:
    return file.read(0, 4) == b"GGUF"


def open_gguf(file: OpenFile) -> Contents:
    tensors, metadata = read_headers(file)
    return Contents({name: stored.entry for name, stored in tensors.items()}, metadata)


def read_headers(file: OpenFile) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors and the metadata. Any part of a split model stands for all of them."""
    tensors, metadata = _read_header(file)
    if metadata.get("split.count") in (None, 0, 1):
        return tensors, metadata
    if not (part := _PART.search(file.path.name)):
        raise file.bad("it is one part of a model; name the parts like x-00001-of-00002.gguf")
    tensors, metadata = {}, {}
    for number in range(1, int(part[2]) + 1):
        path = file.path.with_name(_PART.sub(f"-{number:05}-of-{part[2]}", file.path.name))
        if not path.is_file():
            raise file.bad(f"its part {quoted(path.name)} is missing; put it in the same folder")
        more_tensors, more_metadata = _read_header(OpenFile(path))
        if repeated := tensors.keys() & more_tensors.keys():
            raise file.bad(f"two of its parts hold {quoted(min(repeated))}")
        tensors, metadata = tensors | more_tensors, more_metadata | metadata
    return tensors, metadata


def _read_header(file: OpenFile) -> tuple[dict[str, Stored], dict[str, Any]]:
    if not is_gguf(file):
        refuse_known_contents(file)
        raise file.bad(f"it does not begin as a GGUF file does; {GET_IT_AGAIN}")
    try:
        reader_class = _reader_class()
    except ImportError as error:
        raise file.bad("it is a GGUF file, which needs: pip install 'tenspan[gguf]'") from error
    try:
        with np.errstate(all="raise"):
            reader = reader_class(file.reopenable)
        metadata = {
            key: field.contents()
            for key, field in reader.fields.items()
            if field.data and not key.startswith("GGUF.")
        }
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise file.bad(
            f"the GGUF file is truncated, damaged or newer than the gguf package "
            f"({quoted(str(error))}); {GET_IT_AGAIN}"
        ) from error
    swapped = reader.endianess.name.lower() != sys.byteorder
    tensors = {}
    for t in reader.tensors:
        shape = checked_shape(t.shape.tolist()[::-1], file, t.name)
        if math.prod(shape) != t.n_elements:  # The package's product wraps around.
            raise file.bad(about(t.name, f"the shape {shape} is larger than the file"))
        tensors[t.name] = Stored(
            file, t.name, shape, t.tensor_type, t.data_offset, t.n_bytes, swapped
        )
    return tensors, metadata


@functools.cache
def _reader_class() -> Any:
    import gguf

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        """Steps over long arrays, for each of whose items the package would keep two arrays.

        That takes seconds for a vocabulary, and never ends if a damaged length is huge.
        """

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, kind)
            item = gguf.GGUFValueType(self._get(start, np.uint32)[0])
            length, end = int(self._get(start + 4, np.uint64)[0]), start + 12
            if length <= MAX_ARRAY_LENGTH:
                return super()._get_field_parts(start, kind)
            if item != gguf.GGUFValueType.STRING:
                end += length * np.dtype(self.gguf_scalar_to_np[item]).itemsize
            else:
                data, order = memoryview(self.data), self.endianess.name.lower()
                while length and end <= len(data):
                    end, length = end + 8 + int.from_bytes(data[end : end + 8], order), length - 1
            if end > len(self.data):
                raise ValueError("an array runs past the end")
            return end - start, [], [], [gguf.GGUFValueType.ARRAY, item]

    return Reader
