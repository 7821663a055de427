"""`.npz` against NumPy and zipfile. What does not begin as a zip becomes a member of sound ones."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import tenspan as ts
from fuzz import npy_file
from fuzz.oracle import assert_same, by_peer, or_refusal, written

_ARRAYS = {"a": np.arange(3, dtype="f4"), "é/b": np.eye(2, 3, dtype=">i2").T, "c": np.zeros(0)}


def seeds() -> Iterator[bytes]:
    for write in (np.savez, np.savez_compressed):
        yield written(write, **_ARRAYS)
        with mock.patch("zipfile.ZIP64_LIMIT", 1):  # the records of an archive of many GiB
            large = written(write, **_ARRAYS)
        yield large
    yield npy_file.as_text(_ARRAYS["a"])
    yield _zipped(npy_file.as_text(_ARRAYS["a"]))


def _zipped(member: bytes) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.comment = b'{"step": "1"}'
        archive.writestr("stored.npy", npy_file.as_file(member))
        archive.writestr("deflated", npy_file.as_file(member), zipfile.ZIP_DEFLATED)
    return out.getvalue()


def check(data: bytes, folder: Path) -> bool:
    data = data if data.startswith(b"PK") else _zipped(data)
    (path := folder / "a.npz").write_bytes(data)
    tensors = or_refusal(folder, ts.load, path)
    if not isinstance(tensors, ts.TensorFile):
        return False
    archive = by_peer(np.lib.npyio.NpzFile, io.BytesIO(data))
    assert archive is not None, "zipfile refuses this file"
    # NumPy keeps a suffix in capitals as part of the name.
    members = {re.sub(r"(?i)\.npy\Z", "", name): name for name in archive.zip.namelist()}
    expected = {name: by_peer(archive.__getitem__, member) for name, member in members.items()}
    arrays = {name for name, array in expected.items() if isinstance(array, np.ndarray)}
    assert {name for name in arrays if not name.startswith("__MACOSX/")} <= set(tensors)
    found = {name: or_refusal(folder, tensors.__getitem__, name) for name in tensors}
    for name, t in found.items():
        if t is not None:
            assert name in arrays, f"NumPy refuses {name!r}"
            assert_same(t, expected[name])
            _check_mapped(path, name, expected[name])
    return None not in found.values()


def _check_mapped(path: Path, name: str, expected: np.ndarray) -> None:
    try:
        t = ts.load(path, mmap=True)[name]
    except BufferError:  # compressed or swapped
        return
    assert_same(t, expected)
