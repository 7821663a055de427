"""Files for tests, made without tenspan."""

import json

import numpy as np
import pytest
import safetensors.numpy

NUMPY_DTYPES = [
    "bool",
    *[f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)],
    *["float16", "float32", "float64", "complex64", "complex128"],
]
NARROW = [
    *["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"],
    *["float8_e8m0fnu", "int4", "uint4", "float4_e2m1fn"],
]
MATRIX = np.arange(24, dtype="float32").reshape(4, 6)
SAVERS = {
    "stored.npz": lambda path, arrays: np.savez(path, **arrays),
    "compressed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
}
each_container = pytest.mark.parametrize("name", SAVERS)


def noise(shape, dtype):
    values = np.random.default_rng(0).uniform(0, 7, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j / values
    return (values > 3 if dtype == "bool" else values).astype(dtype)


def assert_same(actual, expected):
    """The same shape, type and bits."""
    array = actual if isinstance(actual, np.ndarray) else actual.to_numpy(copy=True)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    is_same = array.tobytes() == expected.tobytes()
    assert is_same, f"{array} is not {expected}"


def npy_bytes(descr, shape, data):
    """A version 1 file, padded to 16 bytes as TensorRT-LLM's C++ does."""
    header = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}"
    header += " " * (-(len(header) + 11) % 16) + "\n"
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + data


def safetensors_bytes(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_checkpoint(folder):
    """Two shards and their index. Gives the index's path, and the arrays in its order."""
    arrays = {name: np.full((2, 3), n, "float32") for n, name in enumerate("cba")}
    homes = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(arrays)}
    for home in set(homes.values()):
        shard = {name: arrays[name] for name in arrays if homes[name] == home}
        safetensors.numpy.save_file(shard, folder / home, {"format": "pt"})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 72}, "weight_map": homes}))
    return index, arrays
