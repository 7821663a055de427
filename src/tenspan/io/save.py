"""The entry point for saving. The work is imported on first use, to keep start-up quick."""

import os
from collections.abc import Mapping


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
    from tenspan.io.saving import save_file

    save_file(os.fsdecode(path), tensor_or_mapping, metadata, stream)
