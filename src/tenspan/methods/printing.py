"""A tensor's elements as text."""

import itertools
import math
from typing import TextIO

import numpy as np

from tenspan._core.errors import DeviceError
from tenspan._core.handle import Handle
from tenspan.interop.values import on_host
from tenspan.ops.pieces import pieces

_AXIS_LETTERS = "ijklmnopqrstuvwxyz"
_DUMP_ELEMENTS = 1 << 20


def summary(t: Handle, class_name: str) -> str:
    """NumPy's look, by its print options, from only the elements that it shows."""
    options = np.get_printoptions()
    prefix = f"tenspan.{class_name}("
    facts = f"shape={t.shape}, dtype={t.dtype}, device={t.device}"
    try:
        t._storage.validate()
    except DeviceError:
        return f"{prefix}<asleep>, {facts})"
    if t.size > options["threshold"]:
        shown, threshold = _edges(t, options["edgeitems"] + 1), 0
    else:
        shown, threshold = on_host(t), t.size
    body = np.array2string(shown, separator=", ", prefix=prefix, threshold=threshold)
    return f"{prefix}{body}, {facts})"


def _edges(t: Handle, edge: int) -> np.ndarray:
    """The first and last `edge` entries of each axis, in one transfer."""
    shape, strides = [], []
    for length, stride in zip(t.shape, t.strides, strict=True):
        if length > 2 * edge:
            shape += [2, edge]
            strides += [(length - edge) * stride, stride]
        elif length > 1:
            shape.append(length)
            strides.append(stride)
    corners = on_host(t._restride(shape, strides))
    return corners.reshape([min(length, 2 * edge) for length in t.shape])


def dump(t: Handle, file: TextIO | None) -> None:
    print(f"shape: {t.shape}", file=file)
    *leading, width = t.shape or (1,)
    if t.size == 0:
        return
    names = [*_AXIS_LETTERS, *(f"i{axis}" for axis in range(len(_AXIS_LETTERS), len(leading)))]
    indices = itertools.product(*map(range, leading))
    for _, key in pieces(t.shape, max(_DUMP_ELEMENTS, width)):
        piece = on_host(t._select(key))
        for row in piece.reshape(math.prod(piece.shape[:-1]), width):
            label = " ".join(f"{name}={i}" for name, i in zip(names, next(indices), strict=False))
            print(f"{label}{': ' if label else ''}({', '.join(map(str, row))})", file=file)
