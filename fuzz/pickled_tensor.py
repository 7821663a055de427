"""The arguments in a pickled tensor, as a line of JSON and then the elements.

The pickle itself is never changed, as loading one can run anything.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tenspan as ts
from fuzz.oracle import assert_same, by_peer

_rebuild = ts.zeros(1).__reduce__()[0]


def seeds() -> Iterator[bytes]:
    for dtype in ("float32", "bool", "bfloat16", "int4", "complex64"):
        for shape in ((), (3,), (1, 2, 1, 2), (0, 2)):
            raw, *described, _, layout = ts.full(shape, 1, dtype).__reduce__()[1]
            yield json.dumps([*described, layout]).encode() + b"\n" + raw


def check(data: bytes, folder: Path) -> bool:
    line, _, raw = data.partition(b"\n")
    described = by_peer(json.loads, line)
    if not isinstance(described, list) or len(described) != 3:
        return False
    shape, dtype, layout = described
    try:
        t = _rebuild(raw, shape, dtype, "cpu", layout)
    except (ValueError, TypeError, ts.OutOfMemoryError):
        return False
    assert t.nbytes == len(raw)
    if t.dtype.bits >= 8 and t.size:
        assert_same(t, np.frombuffer(raw, t.to_numpy().dtype).reshape(t.shape))
    return True
