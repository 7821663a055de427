"""Where in a dump the port's value for one of the model's outputs is."""

from typing import Any, NamedTuple

import torch

from tenspan.interop.intake import asarray, operand
from tenspan.testing.diffing.dump import Dump

Columns = tuple[int, int] | None  # A start and a stop on the last axis, or else all of it.

_IN_TORCH = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
)
_WIDE = {"float": "float32", "int": "int64", "uint": "int64"}


class Source(NamedTuple):
    """A tensor of the dump, some `columns` of a fused one, or an update plus its `residual`."""

    name: str
    columns: Columns = None
    residual: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,) if self.residual is None else (self.name, self.residual)

    @property
    def label(self) -> str:
        cut = "" if self.columns is None else "[{}:{}]".format(*self.columns)
        return " + ".join(self.names) + cut

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return whole if self.columns is None else (*whole[:-1], self.columns[1] - self.columns[0])

    def read(self, dump: Dump) -> Any:
        value = as_torch(dump.read(self.name))
        if self.residual is not None:
            return value.float() + as_torch(dump.read(self.residual)).float().view_as(value)
        return value if self.columns is None else value[..., slice(*self.columns)]


class Point(NamedTuple):
    """An output of one of the model's modules, or some `columns` of a fused one."""

    name: str
    columns: Columns = None


Pairs = dict[Point, Source]


def as_torch(value: object) -> Any:
    """A copy on the host, in a dtype that torch can compute with."""
    dtype = operand(value).dtype
    wide = dtype.name if dtype.name in _IN_TORCH else _WIDE.get(dtype._category, dtype.name)
    return torch.from_dlpack(asarray(value, wide, device="cpu", copy=True))
