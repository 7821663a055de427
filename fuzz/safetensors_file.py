"""`.safetensors` against its library. Text that begins with a brace is a header, up to a NUL."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

import tenspan as ts
from fuzz.oracle import by_peer, or_refusal


def seeds() -> Iterator[bytes]:
    arrays = {"a": np.arange(6, dtype="f4").reshape(2, 3), "é": np.ones((), "?"), "c": np.ones(0)}
    yield (whole := safetensors.numpy.save(arrays, {"format": "pt"}))
    end = 8 + int.from_bytes(whole[:8], "little")
    yield whole[8:end] + b"\0" + whole[end:]
    for dtype, length in ((b"BF16", 2), (b"F8_E4M3", 4), (b"F4", 8)):
        yield b'{"x":{"dtype":"%b","shape":[%d],"data_offsets":[0,4]}}\0abcd' % (dtype, length)


def check(data: bytes, folder: Path) -> bool:
    if data.startswith(b"{"):
        header, _, values = data.partition(b"\0")
        data = len(header).to_bytes(8, "little") + header + values
    (path := folder / "a.safetensors").write_bytes(data)
    tensors = or_refusal(folder, ts.load, path, mmap=len(data) % 2 == 0)
    if not isinstance(tensors, ts.TensorFile) or data.startswith(b"PK"):
        return False
    listed = by_peer(safetensors.deserialize, data)
    assert listed is not None, "safetensors refuses this file"
    assert set(tensors) == {name for name, _ in listed}
    assert tensors.metadata == (safetensors.safe_open(path, "numpy").metadata() or {})
    found = {name: or_refusal(folder, tensors.__getitem__, name) for name in tensors}
    for name, expected in listed:
        if (t := found[name]) is not None:
            assert list(t.shape) == expected["shape"]
            assert bytes(t.flatten().view("uint8")) == expected["data"]
    return None not in found.values()
