"""What every target demands: the values that the format's own reader gives, or a clear refusal."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tenspan as ts

LONGEST_MESSAGE = 1000


def or_refusal(folder: Path, read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """What tenspan reads, or None after a `FormatError` that names a file and can be printed."""
    try:
        return read(*arguments, **options)
    except ts.FormatError as error:
        message = str(error)
        assert message.startswith(str(folder)), message
        assert message.isprintable(), ascii(message)
        assert len(message) < LONGEST_MESSAGE, message
        return None


def by_peer(read: Callable[..., Any], *arguments: Any) -> Any:
    """What another library reads, or None, however it refuses."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(*arguments)
    except Exception:
        return None


def assert_same(t: ts.Tensor, expected: np.ndarray) -> None:
    """The same shape, type and bits, in whichever byte order."""
    native = expected.astype(expected.dtype.newbyteorder("="))
    found = t.to_numpy(copy=True)
    assert (found.shape, found.dtype) == (native.shape, native.dtype), (found, native)
    if found.dtype == bool:  # any byte but 0 is true
        assert np.array_equal(found.view("u1") != 0, native.view("u1") != 0)
    else:
        assert found.tobytes() == native.tobytes(), (found, native)


def may_be_a_container(data: bytes) -> bool:
    """Whether tenspan could take it for .npy, .npz or .safetensors, whatever the file's name."""
    return data.startswith((b"\x93NUMPY", b"PK")) or data[8:].lstrip().startswith(b"{")


def written(write: Callable[..., object], *arguments: Any, **options: Any) -> bytes:
    out = io.BytesIO()
    write(out, *arguments, **options)
    return out.getvalue()
