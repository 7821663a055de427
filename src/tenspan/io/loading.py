"""Choosing the format of a file to load, and what to do with each tensor."""

import functools
from collections.abc import Callable
from pathlib import Path

from tenspan._core.device import as_device
from tenspan._core.dtype import DType, as_dtype
from tenspan.io.entry import Contents, Entry
from tenspan.io.mapping import TensorFile
from tenspan.io.npy import open_npy
from tenspan.io.opened import OpenFile
from tenspan.io.raw import as_shape, fits_exactly, open_raw
from tenspan.io.reading import map_tensor, read_tensor
from tenspan.io.recognise import format_of
from tenspan.tensor import Tensor


def load_file(
    name: str, device: object, dtype: object, shape: object, mmap: bool, stream: object
) -> Tensor | TensorFile:
    path = Path(name)
    fetch = _fetcher(device, mmap, stream)
    element = None if dtype is None else as_dtype(dtype)
    lengths = None if shape is None else as_shape(shape)
    found = _open(path, element, lengths)
    if isinstance(found, Contents):
        if lengths is not None:
            raise ValueError(f"{path} gives each tensor its shape; shape= is for raw dumps")
        return TensorFile(path, found, fetch)
    stored = found.required_dtype()
    if element not in (None, stored):
        raise found.file.bad(
            f"it holds {stored}, not {element}; dtype= only names untyped bytes, "
            "so load it without, then use astype() or view()"
        )
    if lengths is not None and not _matches(found.shape, lengths):
        raise found.file.bad(
            f"it has shape {found.shape}, not {lengths}; load it without, then use reshape()"
        )
    return fetch(found)


def load_as_mapping(name: str, dtype: object, shape: object) -> TensorFile:
    path = Path(name)
    element = None if dtype is None else as_dtype(dtype)
    found = _open(path, element, None if shape is None else as_shape(shape))
    contents = found if isinstance(found, Contents) else Contents({path.stem: lambda: found}, {})
    return TensorFile(path, contents, _fetcher("cpu", False, None))


def _fetcher(device: object, mmap: bool, stream: object) -> Callable[[Entry], Tensor]:
    where = as_device(device)
    if not mmap:
        return functools.partial(read_tensor, where, stream)
    if where.kind != "cpu":
        raise ValueError(f"a mapped file is cpu memory; leave out mmap=True to load to {where}")
    return map_tensor


def _matches(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        length in (-1, found) for found, length in zip(shape, wanted, strict=True)
    )


def _open(path: Path, dtype: DType | None, shape: tuple[int, ...] | None) -> Entry | Contents:
    # Imported late, so that a .npy does not pay for json, zipfile and safetensors.
    if path.is_dir():
        from tenspan.io.sharded import checkpoint_in

        path = checkpoint_in(path)
    file = OpenFile(path)
    kind = path.suffix.lower()
    if kind in (".npy", ".npz", ".safetensors") or not fits_exactly(file, dtype, shape):
        kind = format_of(file) or kind
    if kind == ".npy":
        return open_npy(file, dtype)
    if kind == ".npz":
        from tenspan.io.npz import open_npz

        return open_npz(file, dtype)
    if kind == ".safetensors":
        from tenspan.io.safetensors import open_safetensors

        return open_safetensors(file)
    if kind == ".json":
        from tenspan.io.sharded import open_sharded

        return open_sharded(file)
    return open_raw(file, dtype, shape)
