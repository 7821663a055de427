"""A GGUF file as a checkpoint."""

from dataclasses import replace
from pathlib import Path

from tenspan._core.device import as_device
from tenspan.io.gguf import read_headers
from tenspan.io.opened import OpenFile
from tenspan.io.reading import read_tensor
from tenspan.testing.conversion.rounding import GGML, Cast
from tenspan.testing.conversion.stored import BrokenWeightError, Checkpoint, Weight, as_float32


class Gguf(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.label = str(path)
        self._tensors, self._metadata = read_headers(OpenFile(path))
        self.names = self._tensors.keys()
        self.architecture = str(self._metadata.get("general.architecture"))

    def setting(self, key: str) -> int | None:
        value = self._metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else None

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def read(self, name: str, expert: int | None = None) -> Weight:
        """All the experts of a layer are one tensor, which may be too large to hold."""
        stored = self._tensors[name]
        if expert is not None:
            if len(stored.shape) < 3 or expert >= stored.shape[0]:
                raise BrokenWeightError(
                    f"{name} has the shape {stored.shape}, so no expert {expert}"
                )
            size = stored.nbytes // stored.shape[0]
            offset = stored.offset + expert * size
            stored = replace(stored, shape=stored.shape[1:], offset=offset, nbytes=size)
        t = read_tensor(as_device("cpu"), None, stored.entry())
        kind = stored.type.name
        if kind not in GGML and stored.entry().offset is None:
            raise ValueError(
                f"{self.label}: tenspan does not know how {kind} rounds; --exclude {name}"
            )
        return Weight(as_float32(t), GGML.get(kind) or Cast(t.dtype.name, t.dtype))
