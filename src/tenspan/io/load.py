"""The entry points for loading. The work is imported on first use, to keep start-up quick."""

import os
from typing import Any

from tenspan.io.mapping import TensorFile


def load(
    path: str | os.PathLike[str],
    *,
    device: object = "cpu",
    dtype: object = None,
    shape: object = None,
    mmap: bool = False,
    stream: object = None,
) -> Any:
    """A `Tensor` from `.npy` or a raw dump, or a lazy `TensorFile` from `.npz`, `.safetensors` or
    a checkpoint's folder or index.

    `dtype` names the type of bytes that the file leaves untyped, and `shape` is a raw dump's.
    Tensors are read straight to `device`; `mmap=True` maps the file instead, read-only, on the CPU.
    Nothing is unpickled, and a bad file is a `FormatError`.
    """
    from tenspan.io.loading import load_file

    return load_file(os.fsdecode(path), device, dtype, shape, mmap, stream)


def load_named(
    path: str | os.PathLike[str], *, dtype: object = None, shape: object = None
) -> TensorFile:
    """Any file as a lazy mapping, in which a lone tensor takes the file's stem as its name.

    `dtype` and `shape` apply only where the file leaves them open.
    """
    from tenspan.io.loading import load_as_mapping

    return load_as_mapping(os.fsdecode(path), dtype, shape)
