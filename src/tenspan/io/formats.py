"""The table of file formats. A new format is a module beside this one and a row in `FORMATS`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tenspan._core.dtype import DType
from tenspan.io import folder, gguf, npy, npz, raw, safetensors, sharded, torch_save
from tenspan.io.entry import Contents, Entry
from tenspan.io.opened import OpenFile
from tenspan.io.recognise import NAME_THE_TYPE, refuse_known_contents
from tenspan.io.writing import Outgoing

TensorWriter = Callable[[IO[bytes], Outgoing], None]
MappingWriter = Callable[[IO[bytes], Mapping[str, Outgoing], dict[str, str]], None]


@dataclass(frozen=True)
class Format:
    """One row of the table. A format that `save` can write has one of the two writers."""

    suffix: str
    # Reads the header. The dtype is the caller's name for bytes that the file leaves untyped.
    open: Callable[[OpenFile, DType | None], Entry | Contents]
    # Whether a file's first bytes are this format's. Without it, only the suffix selects the row.
    recognises: Callable[[OpenFile], bool] | None = None
    write_tensor: TensorWriter | None = None
    write_mapping: MappingWriter | None = None


FORMATS = (
    Format(".npy", npy.open_npy, npy.is_npy, write_tensor=npy.write_npy),
    Format(".npz", npz.open_npz, npz.is_npz, write_mapping=npz.write_npz),
    Format(
        ".safetensors",
        lambda file, _: safetensors.open_safetensors(file),
        safetensors.is_safetensors,
        write_mapping=safetensors.write_safetensors,
    ),
    Format(".gguf", lambda file, _: gguf.open_gguf(file), gguf.is_gguf),
    Format(".json", lambda file, _: sharded.open_sharded(file)),
)
_BY_SUFFIX = {row.suffix: row for row in FORMATS}


def _either(suffixes: Iterable[str]) -> str:
    *others, last = suffixes
    return f"{', '.join(others)} or {last}" if others else last


# The formats that are recognised by their contents, and their lists for messages.
SUFFIXES = tuple(row.suffix for row in FORMATS if row.recognises)
ANY_FORMAT = _either(SUFFIXES)
_TENSOR_FORMAT = _either(row.suffix for row in FORMATS if row.write_tensor)
MAPPING_FORMAT = _either(row.suffix for row in FORMATS if row.write_mapping)


def open_file(
    path: Path, dtype: DType | None, shape: tuple[int, ...] | None, allow_pickle: bool = False
) -> Entry | Contents:
    """Chooses the format by the contents, then by the suffix. What remains is a raw dump."""
    if path.is_dir() and (files := folder.dump_files(path)):
        return folder.open_folder(files, dtype, allow_pickle)
    file = OpenFile(sharded.checkpoint_in(path, allow_pickle) if path.is_dir() else path)
    suffix = file.path.suffix.lower()
    # The table's rows refuse a pickle, so nothing but these lines can open one.
    if allow_pickle and torch_save.is_torch_save(file):
        return torch_save.open_torch_save(file)
    if allow_pickle and file.path.name.endswith(".index.json"):
        return sharded.open_sharded(file, allow_pickle)
    chosen = _BY_SUFFIX.get(suffix)
    # A raw dump can begin with any bytes, so a shape that accounts for all of them is trusted.
    if suffix in SUFFIXES or not raw.fits_exactly(file, dtype, shape):
        chosen = next((row for row in FORMATS if row.recognises and row.recognises(file)), chosen)
    if chosen is not None:
        return chosen.open(file, dtype)
    if dtype is None:
        refuse_known_contents(file)
        raise file.bad(f"it is not {ANY_FORMAT}; if it is a raw dump, {NAME_THE_TYPE}")
    return raw.open_raw(file, dtype, shape)


def tensor_writer(path: Path) -> TensorWriter:
    suffix = _saved_suffix(path)
    write = raw.write_raw if suffix in raw.SUFFIXES else _BY_SUFFIX[suffix].write_tensor
    if write is None:
        raise TypeError(
            f"{suffix} holds named tensors; pass {{'name': tensor}}, or use {_TENSOR_FORMAT}"
        )
    return write


def mapping_writer(path: Path) -> MappingWriter:
    suffix = _saved_suffix(path)
    write = None if suffix in raw.SUFFIXES else _BY_SUFFIX[suffix].write_mapping
    if write is None:
        raise TypeError(f"{suffix} holds one tensor; save a mapping as {MAPPING_FORMAT}")
    return write


def _saved_suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    row = _BY_SUFFIX.get(suffix)
    if suffix in raw.SUFFIXES or (row and (row.write_tensor or row.write_mapping)):
        return suffix
    raise ValueError(
        f"cannot tell a format from the name {str(path)!r}; end it in {MAPPING_FORMAT} for a "
        f"mapping, {_TENSOR_FORMAT} for one tensor, or {_either(raw.SUFFIXES)} for its bare bytes"
    )
