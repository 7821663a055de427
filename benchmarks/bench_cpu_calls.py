"""CPU, per call, shape (8, 16, 32)"""

import ctypes

import numpy as np
import torch
import tvm_ffi

import tenspan as ts
from benchmarks.harness import Race, featured


def rows():
    shape = (8, 16, 32)
    array = np.random.default_rng(0).random(shape, "float32")
    address, strided = array.ctypes.data, array[1:, ::2].T
    names = {
        "ts": ts,
        "np": np,
        "torch": torch,
        "tvm_ffi": tvm_ffi,
        "shape": shape,
        "a": array,
        "s": strided,
        "p": address,
        "x": torch.from_numpy(array),
        "t": ts.asarray(array),
        "Floats": ctypes.c_float * array.size,
    }

    def race(job, ours, peer_name, peer, floor, expected=array):
        def shares(result):
            seen = np.from_dlpack(result)
            return (seen.ctypes.data, seen.shape) == (expected.ctypes.data, expected.shape)

        return Race(job, ours, peer_name, peer, floor, shares, names=names)

    wrap = "np.frombuffer(Floats.from_address(p), np.float32).reshape(shape)"
    for row in [
        race("from_blob", "ts.from_blob(p, shape, ts.float32)", "np.frombuffer", wrap, 4),
        race("asarray(torch tensor)", "ts.asarray(x)", "tvm_ffi", "tvm_ffi.from_dlpack(x)", 1),
        race("asarray(ndarray)", "ts.asarray(a)", "tvm_ffi", "tvm_ffi.from_dlpack(a)", 2),
        race("to_torch()", "t.to_torch()", "torch.from_dlpack", "torch.from_dlpack(a)", 2),
        race("to_numpy()", "t.to_numpy()", "torch.Tensor.numpy", "x.numpy()", 3),
        race("t[1:3]", "t[1:3]", "NumPy", "a[1:3]", 1, array[1:3]),
        Race(
            "empty",
            "ts.empty(shape, ts.float32)",
            "np.empty",
            "np.empty(shape, np.float32)",
            1.5,
            lambda t: t.shape == shape,
            names=names,
        ),
    ]:
        yield featured(row)
    yield race("to_torch()", "t.to_torch()", "torch.from_numpy", "torch.from_numpy(a)", None)
    owned = "ts.from_blob(p, shape, dtype='float32', owner=a)"
    yield race("from_blob, with an owner", owned, "np.frombuffer", wrap, None)
    job = "asarray(strided ndarray)"
    yield race(job, "ts.asarray(s)", "tvm_ffi", "tvm_ffi.from_dlpack(s)", None, strided)
    yield race("t[1, ::2]", "t[1, ::2]", "NumPy", "a[1, ::2]", 1, array[1, ::2])
