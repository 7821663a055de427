"""The lazy mapping that `load` gives for a file of named tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tenspan._core.dtype import DType
from tenspan.io.entry import Contents
from tenspan.tensor import Tensor

if TYPE_CHECKING:
    from pathlib import Path

    from tenspan.io.entry import Entry


class TensorFile(Mapping[str, Tensor]):
    """Names to tensors, in the saved order. Each access reads a new tensor, and none is kept.

    The file stays open until `close()`, the end of a `with` block, or the mapping's collection.
    `metadata` is a dict of what the file stores beside its tensors.
    """

    __module__ = "tenspan"

    metadata: dict[str, Any]

    def __init__(self, path: Path, contents: Contents, fetch: Callable[[Entry], Tensor]) -> None:
        self.metadata = contents.metadata
        self._path = path
        self._entries = contents.entries
        self._writer_may_sort = contents.writer_may_sort
        self._order_is_guessed = contents.order_is_guessed
        self._open_unlisted = contents.unlisted
        self._fetch = fetch

    def __getitem__(self, name: str) -> Tensor:
        return self._fetch(self._entries[name]())

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<tenspan.TensorFile {str(self._path)!r}, {len(self)} tensors>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an open file cannot be pickled or copied; use its path, or dict() of it")

    def close(self) -> None:
        """Closes the file. Tensors already taken, mapped ones too, stay valid."""
        message = f"{self._path} was closed; load it again"

        def closed() -> NoReturn:
            raise ValueError(message)

        self._entries = dict.fromkeys(self._entries, closed)
        self._open_unlisted = closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _with_unlisted(self) -> TensorFile:
        """This file, followed by the tensors that only its index omits."""
        entries = self._entries | self._open_unlisted()
        contents = Contents(entries, self.metadata, self._writer_may_sort)
        return TensorFile(self._path, contents, self._fetch)

    def _entry(self, name: str) -> Entry:
        return self._entries[name]()

    def _describe(self, name: str) -> tuple[tuple[int, ...], DType | None]:
        """The shape and the dtype, if tenspan can tell it, without reading any element."""
        entry = self._entry(name)
        return entry.shape, entry.dtype
