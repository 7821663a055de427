"""`load` and `save`: checking their arguments, whatever the file's format.

The formats are imported on first use, since their libraries would slow `import tenspan`.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from tenspan._core.device import as_device
from tenspan._core.dtype import DType, as_dtype
from tenspan._core.errors import FormatError
from tenspan.interop.intake import operand
from tenspan.io.atomic import replacing
from tenspan.io.entry import Contents, Entry
from tenspan.io.mapping import TensorFile
from tenspan.io.opened import bad_file
from tenspan.io.raw import as_shape
from tenspan.io.reading import map_tensor, read_tensor
from tenspan.io.writing import Outgoing
from tenspan.tensor import Tensor


def load(
    path: str | os.PathLike[str],
    *,
    device: object = "cpu",
    dtype: object = None,
    shape: object = None,
    mmap: bool = False,
    stream: object = None,
    allow_pickle: bool = False,
) -> Any:
    """A `Tensor` from `.npy` or a raw dump, or a lazy `TensorFile` from `.npz`, `.safetensors`,
    GGUF, a checkpoint's folder or index, or a folder of `.npy` or `.pt` files.

    `dtype` names the type of bytes that the file leaves untyped, and `shape` is a raw dump's.
    Tensors are read straight to `device`; `mmap=True` maps the file instead, read-only, on the CPU.
    `allow_pickle=True` opens what `torch.save` wrote, through torch's `weights_only` loader.
    Nothing else is unpickled, and a bad file is a `FormatError`.
    """
    path = Path(os.fsdecode(path))
    fetch = _fetcher(device, mmap, stream)
    element = None if dtype is None else as_dtype(dtype)
    lengths = None if shape is None else as_shape(shape)
    found = _open(path, element, lengths, allow_pickle)
    if isinstance(found, Contents):
        if lengths is not None:
            raise ValueError(f"{path} gives each tensor its shape; shape= is for raw dumps")
        if element is not None:
            _require_use_of(element, path, found, allow_pickle)
        return TensorFile(path, found, fetch, as_device(device), stream)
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


def _require_use_of(dtype: DType, path: Path, found: Contents, allow_pickle: bool) -> None:
    """Integers beside weights of `dtype` are no sign that the caller expects a cast."""
    named = _dtypes_in(found)
    stored = set(named.values())
    alike = {each for each in stored - {dtype} if each._category == dtype._category}
    if not (others := alike if dtype in stored else stored):
        return
    plain = cast("Contents", _open(path, None, None, allow_pickle))
    if _dtypes_in(plain) == named:
        raise bad_file(
            path,
            f"it holds {min(map(str, others))}, not {dtype}; dtype= only names untyped bytes, so "
            "load it without, and cast with read(name, dtype=...) or read_into()",
        )


def _dtypes_in(found: Contents) -> dict[str, DType]:
    dtypes = {}
    for name, entry in found.entries.items():
        with contextlib.suppress(FormatError):  # A bad member is an error only when it is used.
            dtypes[name] = entry().required_dtype()
    return dtypes


def load_named(
    path: str | os.PathLike[str],
    *,
    dtype: object = None,
    shape: object = None,
    allow_pickle: bool = False,
) -> TensorFile:
    """Any file as a lazy mapping, in which a lone tensor takes the file's stem as its name.

    `dtype` and `shape` apply only where the file leaves them open.
    """
    path = Path(os.fsdecode(path))
    element = None if dtype is None else as_dtype(dtype)
    found = _open(path, element, None if shape is None else as_shape(shape), allow_pickle)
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


def _open(
    path: Path, dtype: DType | None, shape: tuple[int, ...] | None, allow_pickle: bool
) -> Entry | Contents:
    from tenspan.io import formats

    return formats.open_file(path, dtype, shape, allow_pickle)


def save(
    path: str | os.PathLike[str],
    tensor_or_mapping: object,
    *,
    metadata: Mapping[str, str] | None = None,
    stream: object = None,
) -> None:
    """Writes a tensor as `.npy` or a raw dump (`.bin`, `.raw`), or a mapping of names to tensors as
    `.safetensors` or `.npz`, in its order.

    Tensors may have any strides and devices. If it fails or is killed, the old file stays whole.
    `metadata` maps strings to strings; by default, a mapping from `load` keeps its own.
    """
    from tenspan.io import formats

    path = Path(os.fsdecode(path))
    arguments: tuple[object, ...]
    write: Callable[..., None]
    if isinstance(tensor_or_mapping, Mapping):
        write = formats.mapping_writer(path)
        tensors = {
            name: _named_outgoing(tensor_or_mapping, name, stream) for name in tensor_or_mapping
        }
        arguments = tensors, _checked_metadata(metadata, tensor_or_mapping)
    else:
        write = formats.tensor_writer(path)
        if metadata:
            raise ValueError(
                f"{path.suffix} has no room for metadata; use {formats.MAPPING_FORMAT}"
            )
        arguments = (_outgoing(tensor_or_mapping, stream),)
    with replacing(path) as temporary, temporary.open("wb") as out:
        write(out, *arguments)


def _checked_metadata(metadata: object, values: Mapping[Any, object]) -> dict[str, str]:
    if metadata is None:
        own = values.metadata if isinstance(values, TensorFile) else {}
        return {key: text for key, text in own.items() if isinstance(text, str)}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must map strings to strings, not be a {type(metadata).__name__}")
    for key, text in metadata.items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise TypeError(
                f"metadata must map strings to strings, not {key!r} to a {type(text).__name__}; "
                "use str() or json.dumps()"
            )
    return dict(metadata)


def _named_outgoing(values: Mapping[Any, object], name: object, stream: object) -> Outgoing:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if isinstance(values, TensorFile):  # one tensor at a time, however large the file
        entry = values._entry(name)
        return Outgoing(entry.shape, entry.required_dtype(), lambda: values[name], stream)
    try:
        return _outgoing(values[name], stream)
    except TypeError as error:
        raise TypeError(f"cannot save {name!r}: {error}") from error


def _outgoing(value: object, stream: object) -> Outgoing:
    t = operand(value, stream)
    return Outgoing(t.shape, t.dtype, lambda: t, stream)
