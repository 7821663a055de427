"""Raw dumps against `numpy.frombuffer`. Five bytes choose the type and shape of the rest."""

from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

import tenspan as ts
from fuzz.oracle import assert_same, by_peer, may_be_a_container, or_refusal

_DTYPES = ("uint8", "bool", "int16", ml_dtypes.bfloat16, "float32", "int64", "complex128")
_LENGTHS = (-1, 0, 1, 2, 3, 4, 8, 2**31, 2**62, 2**70)


def seeds() -> Iterator[bytes]:
    for dtype in range(len(_DTYPES)):
        yield bytes([dtype, 2, 0, 4, 0, *range(48)])
        yield bytes([dtype, 4, 0, 0, 0, *range(48)])
    yield bytes([0, 1, 5, 0, 0]) + b"GGUF"


def check(data: bytes, folder: Path) -> bool:
    (choice, rank, *lengths), data = data[:5].ljust(5, b"\0"), data[5:]
    dtype = np.dtype(_DTYPES[choice % len(_DTYPES)])
    shape = [_LENGTHS[n % len(_LENGTHS)] for n in lengths[:rank]] if rank < 4 else None
    if shape and shape.count(-1) > 1:
        return False
    if may_be_a_container(data):  # these have targets of their own
        return False
    (path := folder / "a.bin").write_bytes(data)
    t = or_refusal(folder, ts.load, path, dtype=dtype, shape=shape, mmap=choice >= 128)
    if t is None:
        return False
    expected = by_peer(lambda: np.frombuffer(data, dtype).reshape(-1 if shape is None else shape))
    assert expected is not None, "NumPy refuses this shape"
    assert_same(t, expected)
    return True
