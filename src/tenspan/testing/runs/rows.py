"""A tensor that grows by rows, in time linear in their number."""

from typing import cast

from tenspan._core.allocate import empty
from tenspan._core.dtype import float64
from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access
from tenspan.ops.copy import copy_into
from tenspan.tensor import Tensor


class Rows:
    """The first `count` rows of `buffer`. It never changes, so a failed append loses nothing."""

    __slots__ = ("_buffer", "_count")

    def __init__(self, buffer: Handle, count: int | None = None) -> None:
        self._buffer = buffer
        self._count = len(buffer) if count is None else count

    def __len__(self) -> int:
        return self._count

    @property
    def tensor(self) -> Tensor:
        return cast("Tensor", self._buffer[: self._count])

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self._buffer.shape[1:]

    @classmethod
    def copy_of(cls, rows: Handle) -> "Rows":
        return cls(empty(rows.shape, rows.dtype, device=rows.device), 0).extended(rows)

    def extended(self, rows: Handle, expected_rows: int | None = None) -> "Rows":
        """These rows, then a copy of `rows`. Spare capacity stops at `expected_rows`."""
        buffer, count = self._buffer, self._count + len(rows)
        # float64 holds both of two dtypes exactly, whichever they are.
        dtype = buffer.dtype if rows.dtype is buffer.dtype else float64
        if count > len(buffer) or dtype is not buffer.dtype or buffer.readonly:
            capacity = max(count, 2 * self._count)
            if expected_rows is not None and count <= expected_rows:
                capacity = min(capacity, expected_rows)
            buffer = empty((capacity, *self.row_shape), dtype, device=buffer.device)
            copy_into(buffer[: self._count], self.tensor)
        copy_into(buffer[self._count : count], rows)
        # The engine may overwrite `rows` on a stream of its own as soon as this returns.
        host_access(buffer)
        return Rows(buffer, count)
