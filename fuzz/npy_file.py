"""`.npy` against NumPy. A line of text is the header; bytes that begin as a file are the file."""

import io
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

import tenspan as ts
from fuzz.oracle import assert_same, by_peer, or_refusal, written

UNTYPED = ("bfloat16", "float8_e5m2", "int4")


def as_text(array: np.ndarray) -> bytes:
    """Without the header's length, which would be wrong after most changes."""
    header, _, values = written(np.save, array)[10:].partition(b"\n")
    return header.rstrip() + b"\n" + values


def as_file(data: bytes) -> bytes:
    if data.startswith(b"\x93"):
        return data
    return b"\x93NUMPY\x01\x00" + (data.find(b"\n") + 1).to_bytes(2, "little") + data


def seeds() -> Iterator[bytes]:
    values = np.arange(6).reshape(2, 3)
    for dtype in ("<f4", ">i2", ">c8", "?", ml_dtypes.bfloat16, ml_dtypes.int4):
        yield from (as_text(array.astype(dtype)) for array in (values, values.T, values[:0]))
    yield b"{'descr': 'x', 'fortran_order': False, 'shape': (2L,)}\n\x80\x3f\x00\x40"
    for version in (1, 2, 3):
        yield written(np.lib.format.write_array, values, (version, 0))


def check(data: bytes, folder: Path) -> bool:
    (path := folder / "a.npy").write_bytes(data := as_file(data))
    t = or_refusal(folder, ts.load, path)
    if isinstance(t, ts.Tensor):
        expected = by_peer(np.load, io.BytesIO(data))
        assert expected is not None, "NumPy refuses this file"
        assert_same(t, expected)
        try:
            assert_same(ts.load(path, mmap=True), expected)
        except BufferError:
            assert not expected.dtype.isnative or t.dtype.bits < 8
        return True
    return t is None and sum(_check_untyped(path, data, dtype) for dtype in UNTYPED) > 0


def _check_untyped(path: Path, data: bytes, dtype: str) -> bool:
    if (t := or_refusal(path.parent, ts.load, path, dtype=dtype)) is None:
        return False
    assert t.dtype.name == dtype
    expected = by_peer(np.load, io.BytesIO(data))  # NumPy reads V1 and V2, but not f1 or x
    if expected is not None and b">" not in data[: data.find(b"\n")]:
        assert np.array_equal(
            t.to_numpy(copy=True).astype("f4"), expected.view(dtype).astype("f4"), equal_nan=True
        )
    return True
