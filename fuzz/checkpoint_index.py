"""A sharded checkpoint's index against json and safetensors, beside fixed shards."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

import tenspan as ts
from fuzz.oracle import assert_same, by_peer, may_be_a_container, or_refusal

# Each holds its own number under every name, which shows where a tensor came from.
_SHARDS = ("1.safetensors", "2.safetensors", "sub/3.safetensors", "../outside.safetensors")


def seeds() -> Iterator[bytes]:
    homes = dict(zip("cab", _SHARDS, strict=False))
    yield json.dumps({"metadata": {"total_size": 24}, "weight_map": homes}, indent=1).encode()
    yield json.dumps({"weight_map": {"a": _SHARDS[0]}, "note": _SHARDS[-1]}).encode()


@functools.cache
def _model_in(folder: Path) -> Path:
    (folder / "model/sub").mkdir(parents=True)
    for number, name in enumerate(_SHARDS):
        arrays = {tensor: np.full(2, number, "f4") for tensor in "abc"}
        safetensors.numpy.save_file(arrays, folder / "model" / name)
    return folder / "model"


def _could_leave(value: object) -> bool:
    """Whether any string, as a path from the model, could lead out of the folder above it."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), list | tuple):
            pending += value
        elif isinstance(value, str) and (value.startswith("/") or value.count("..") > 1):
            return True
    return False


def check(data: bytes, folder: Path) -> bool:
    if _could_leave(by_peer(functools.partial(json.loads, object_pairs_hook=list), data)):
        return False
    model = _model_in(folder)
    (model / "model.safetensors.index.json").write_bytes(data)
    tensors = or_refusal(folder, ts.load, model)
    index = by_peer(json.loads, data)
    if tensors is None or index is None:
        assert tensors is None or may_be_a_container(data)
        return False
    assert list(tensors) == list(index["weight_map"])
    for name, home in index["weight_map"].items():
        assert (model / home).resolve().is_relative_to(model.resolve())
        assert_same(tensors[name], safetensors.numpy.load_file(model / home)[name])
    return True
