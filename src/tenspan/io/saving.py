"""Choosing the format of a file to save, and checking what goes into it."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from tenspan.interop.intake import operand
from tenspan.io.atomic import replacing
from tenspan.io.mapping import TensorFile
from tenspan.io.npy import write_npy
from tenspan.io.writing import Outgoing

_RAW = (".bin", ".raw")

_Writer = Callable[[IO[bytes]], None]


def save_file(name: str, tensor_or_mapping: object, metadata: object, stream: object) -> None:
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix in (".safetensors", ".npz"):
        write = _mapping_writer(suffix, tensor_or_mapping, metadata, stream)
    elif suffix in (".npy", *_RAW):
        write = _tensor_writer(suffix, tensor_or_mapping, metadata, stream)
    else:
        raise ValueError(
            f"cannot tell a format from the name {name!r}; end it in .safetensors or .npz for "
            "a mapping, .npy for one tensor, or .bin or .raw for its bare bytes"
        )
    with replacing(path) as temporary, temporary.open("wb") as out:
        write(out)


def _tensor_writer(suffix: str, value: object, metadata: object, stream: object) -> _Writer:
    if isinstance(value, Mapping):
        raise TypeError(f"{suffix} holds one tensor; save a mapping as .safetensors or .npz")
    if metadata:
        raise ValueError(f"{suffix} has no room for metadata; use .safetensors or .npz")
    tensor = _outgoing(value, stream)
    return tensor.write if suffix in _RAW else functools.partial(write_npy, tensor=tensor)


def _mapping_writer(suffix: str, values: object, metadata: object, stream: object) -> _Writer:
    if not isinstance(values, Mapping):
        raise TypeError(f"{suffix} holds named tensors; pass {{'name': tensor}}, or use .npy")
    if metadata is None:
        own = values.metadata if isinstance(values, TensorFile) else {}
        metadata = {key: text for key, text in own.items() if isinstance(text, str)}
    if suffix == ".npz":
        from tenspan.io.npz import write_npz as write
    else:
        from tenspan.io.safetensors import write_safetensors as write
    tensors = {name: _named_outgoing(values, name, stream) for name in values}
    return functools.partial(write, tensors=tensors, metadata=_checked_metadata(metadata))


def _checked_metadata(metadata: object) -> dict[str, str]:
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
