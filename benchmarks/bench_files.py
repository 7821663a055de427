"""Loading files from the page cache"""

import os
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Race

# A decoder layer's weights, in bytes: tiny norms among matrices of several sizes. 128 MiB in all.
LAYER = [8 << 10, 8 << 10, (24 << 20) - (16 << 10), 8 << 20, 48 << 20, 48 << 20]
TINY = 1000 * [4000]


def weights(sizes):
    """Windows on one array, which is quicker to make than an array for each."""
    values = np.random.default_rng(0).random(max(sizes) // 4 + len(sizes), np.float32)
    return {f"w{n}": values[n : n + size // 4] for n, size in enumerate(sizes)}


def matches(arrays):
    return lambda loaded: (
        loaded.keys() == arrays.keys()
        and all(np.array_equal(loaded[name].to_numpy(copy=True), arrays[name]) for name in arrays)
    )


def total_bytes(arrays):
    return sum(array.nbytes for array in arrays.values())


def load_fresh(path):
    """Into new pages, as the peers do: memory cached by the round before would flatter tenspan."""
    ts.trim("cpu")
    loaded = ts.load(path)
    return {"w0": loaded} if isinstance(loaded, ts.Tensor) else dict(loaded)


def cpu_rows(folder):
    layers, whole, tiny = weights(2 * LAYER), weights([256 << 20]), weights(TINY)
    safetensors.numpy.save_file(layers, folder / "a.safetensors")
    np.savez(folder / "a.npz", **layers)
    np.save(folder / "a.npy", whole["w0"])
    safetensors.numpy.save_file(tiny, folder / "tiny.safetensors")
    os.sync()  # write-back would compete with the rounds
    peers = {
        ".safetensors": ("safetensors.numpy", safetensors.numpy.load_file),
        ".npz": ("np.load", lambda path: dict(np.load(path))),
        ".npy": ("np.load", np.load),
    }
    for name, arrays, size in [
        ("a.safetensors", layers, "256 MiB"),
        ("a.npz", layers, "256 MiB"),
        ("a.npy", whole, "256 MiB"),
        ("tiny.safetensors", tiny, "1,000 tensors of 4 kB"),
    ]:
        path = folder / name
        peer_name, peer = peers[path.suffix]
        yield Race(
            f"{path.suffix} to CPU, {size}",
            lambda path=path: load_fresh(path),
            peer_name,
            lambda path=path, peer=peer: peer(path),
            floor=None,
            check=matches(arrays),
            nbytes=total_bytes(arrays),
            limit=lambda: limits.HOST_COPY() / 2,  # That limit counts each byte twice.
            featured=arrays is not tiny,
        )


def rows():
    with tempfile.TemporaryDirectory() as name:
        yield from cpu_rows(Path(name))
