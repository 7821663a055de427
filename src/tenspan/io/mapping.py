"""The lazy mapping that `load` gives for a file of named tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType, as_dtype
from tenspan.io.entry import Contents
from tenspan.tensor import Tensor

if TYPE_CHECKING:
    from pathlib import Path

    from tenspan.io.entry import Entry


class TensorInfo(NamedTuple):
    """The `shape` and the `dtype` of a tensor in a file."""

    shape: tuple[int, ...]
    dtype: DType


class TensorFile(Mapping[str, Tensor]):
    """Names to tensors, in the saved order. Each access reads a new tensor, and none is kept.

    The file stays open until `close()`, the end of a `with` block, or the mapping's collection.
    `metadata` is a dict of what the file stores beside its tensors.
    """

    __module__ = "tenspan"

    metadata: dict[str, Any]

    def __init__(
        self,
        path: Path,
        contents: Contents,
        fetch: Callable[[Entry], Tensor],
        device: object = "cpu",
        stream: object = None,
    ) -> None:
        self.metadata = contents.metadata
        self._path = path
        self._entries = contents.entries
        self._writer_may_sort = contents.writer_may_sort
        self._order_is_guessed = contents.order_is_guessed
        self._open_unlisted = contents.unlisted
        self._fetch, self._device, self._stream = fetch, device, stream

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

    def info(self, name: str) -> TensorInfo:
        """The `shape` and the `dtype` of the tensor called `name`. It reads no element."""
        entry = self._entry(name)
        return TensorInfo(entry.shape, entry.required_dtype())

    def read(
        self,
        name: str,
        index: object = (),
        *,
        dtype: object = None,
        out: object = None,
        stream: object = None,
    ) -> Tensor:
        """Reads only `tensor[index]` of the tensor called `name`, and casts it to `dtype`.

        The result is on the mapping's device, or is a tensor on `out`, any writable array.
        """
        from tenspan.io import pipeline, slices, targets  # off the start-up path

        source = slices.sliced(self._entry(name), index)
        stream = self._stream if stream is None else stream
        if out is None:
            element = source.view.dtype if dtype is None else dtype
            target = empty(source.view.shape, element, device=self._device, stream=stream)
        else:
            target = cast("Tensor", targets.destination(name, out))
            if dtype is not None and as_dtype(dtype) is not target.dtype:
                raise ValueError(f"dtype={dtype} contradicts out, which is {target.dtype}; drop it")
        pipeline.run([targets.job(name, source, target)], stream)
        return out if isinstance(out, Tensor) else target

    def read_into(self, targets: Mapping[str, object], *, stream: object = None) -> None:
        """Reads each name of `targets` into its destination, and casts it to that one's dtype.

        A value is a writable array, as in a `state_dict()`, or else `(index, array)` for a slice.
        Every name, index and shape is checked before anything is written.
        """
        from tenspan.io import pipeline  # off the start-up path
        from tenspan.io.targets import jobs

        queue = self._stream if stream is None else stream
        pipeline.run(jobs(targets, self._entries, self._path), queue)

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
