"""Keeping the model's outputs between passes, without keeping them in memory."""

import tempfile
from typing import Any, Self

import torch

IN_MEMORY_BYTES = 16 << 20


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 (see __exit__)
        self._entries: dict[str, tuple[int, Any, Any]] = {}
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def add(self, name: str, t: Any) -> None:
        self._entries[name] = self._end, t.shape, t.dtype
        data = _bytes_of(t.contiguous())
        if self._end + data.nbytes > IN_MEMORY_BYTES:
            self._file.rollover()  # Otherwise the tensor would be copied into memory first.
        self._file.seek(self._end)
        self._end += self._file.write(data)

    def read(self, name: str) -> Any:
        start, shape, dtype = self._entries[name]
        t = torch.empty(shape, dtype=dtype)
        self._file.seek(start)
        self._file.readinto(_bytes_of(t))
        return t


def _bytes_of(t: Any) -> Any:
    return t.reshape(-1).view(torch.uint8).numpy()
