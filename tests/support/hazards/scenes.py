"""Tensors on each kind of storage, and the calls to make on them."""

import os
import pickle
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch

import tenspan as ts

# Past malloc's per-thread cache, which MALLOC_PERTURB_ does not poison.
VALUES = np.arange(32 * 32, dtype="float32").reshape(32, 32)
_folder = tempfile.TemporaryDirectory()
FOLDER = Path(_folder.name)


class Scene:
    """`t` holds `VALUES`. Its memory is poisoned when it is released."""

    def __init__(self):
        self.pool = ts.Pool("cpu", cache_limit=0)
        self.spare = VALUES.copy()
        self.address, self.owner = self.spare.ctypes.data, weakref.ref(self.spare)
        self.t, self.lent, self.returns = None, False, []

    def allocated(self, **options):
        self.t = ts.empty(VALUES.shape, pool=self.pool, **options).copy_from(VALUES)

    def cached(self):
        self.pool = ts.Pool("cpu")
        others = [ts.empty(size, pool=self.pool) for size in (300, 300, 999, VALUES.size)]
        del others
        self.allocated()

    def growing(self):
        self.allocated(max_size=1 << 20)

    def shared(self):
        self.allocated(shared=True)

    def wrapped(self):
        owner, self.spare, deleter = self.spare, None, self.returns.append
        self.t = ts.from_blob(self.address, (32, 32), "float32", owner=owner, deleter=deleter)
        self.lent = True

    def from_numpy(self):
        self.t = ts.asarray(VALUES.copy())

    def from_capsule(self):
        self.wrapped()
        self.t = ts.asarray(self.t.__dlpack__())

    def from_buffer(self):
        self.wrapped()
        self.t = ts.asarray(memoryview(self.t))

    def from_torch(self):
        self.t = ts.asarray(torch.tensor(VALUES))

    def torch_view(self):
        self.t = ts.TorchView(torch.tensor(VALUES))


OWN = (Scene.allocated, Scene.cached, Scene.growing, Scene.shared, Scene.wrapped)
IMPORTED = (Scene.from_numpy, Scene.from_capsule, Scene.from_buffer, Scene.from_torch)


class Index:
    """Reading it runs Python code in the middle of a compiled call."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def stock_pairs():
    """CPython crashes in `iter(d.items())` if it cannot allocate a pair, so leave it some to reuse.

    NumPy's writer of headers makes that call, as does any Python code that walks a file's names.
    """
    list(enumerate(range(16)))


def saved(suffix):
    def call(t):
        stock_pairs()
        path = FOLDER / f"saved.{suffix}"
        ts.save(path, t if suffix == "npy" else {"t": t})
        return path

    return call


def loaded(suffix, **options):
    path = FOLDER / f"loaded.{suffix}"
    ts.save(path, VALUES if suffix == "npy" else {"t": VALUES})

    def call(t):
        stock_pairs()
        return ts.load(path, **options) if suffix == "npy" else ts.load(path, **options)["t"]

    return call


def gathered(t):
    blocks = np.zeros((2, 32), "float32")
    ts.copy_blocks(blocks, t, [1, 0], [3, 4])
    return blocks


# Each reads `t` once, so another thread's change comes wholly before it or wholly after.
VIEWS = {
    "index": lambda t: t[Index(1) : Index(9), ..., None],
    "slice": lambda t: t.slice((Index(1), Index(2)), Index(3)),
    "reshape": lambda t: t.reshape((1,) * 8 + (Index(-1),)),
    "permute": lambda t: t.permute(Index(1), Index(0)),
    "unsqueeze": lambda t: t.unsqueeze(Index(0)),
    "broadcast": lambda t: t.broadcast_to((Index(2), 32, 32)),
    "view": lambda t: t.view(np.dtype("int32")),
    "iterate": lambda t: next(iter(t), None),
}
EXPORTS = {
    "to_numpy": lambda t: t.to_numpy(),
    "array": lambda t: t.__array__(),
    "buffer": memoryview,
    "capsule": lambda t: t.__dlpack__(max_version=(1, 0)),
    "legacy capsule": lambda t: t.__dlpack__(),
    "asarray": ts.asarray,
}
TORCH_EXPORTS = {
    "to_torch": lambda t: t.to_torch(),
    "copy to torch": lambda t: t.to_torch(copy=True),
}
WORK = {
    "copy": lambda t: t.copy(),
    "astype": lambda t: t.astype("bfloat16"),
    "to": lambda t: t.to("cpu", "int32"),
    "copy to numpy": lambda t: t.to_numpy(copy=True),
    "copy from": lambda t: ts.empty((32, 32), "int16").copy_from(t),
    "pow": lambda t: t**2,
    "compare": lambda t: ts.compare(t, VALUES).ok,
    "compare_logits": lambda t: ts.compare_logits(t, VALUES).ok,
    "copy_blocks": gathered,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
}
FILES = {
    **{f"save {suffix}": saved(suffix) for suffix in ("npy", "npz", "safetensors")},
    **{f"load {suffix}": loaded(suffix) for suffix in ("npy", "npz", "safetensors")},
    "map": loaded("safetensors", mmap=True),
}
CHANGES = {
    "fill": lambda t: t.fill(7),
    "write": lambda t: t.copy_from(VALUES[::-1]),
    "shrink": lambda t: t.resize((1,) * 8 + (Index(5),)),
    "grow": lambda t: t.resize((Index(1 << 14), 32)),
    "release": lambda t: t.release(),
}


def plain(value):
    """Something comparable with ==, for any call's result."""
    if isinstance(value, Path):
        file = ts.load(value)
        return plain(file if isinstance(file, ts.Tensor) else file["t"])
    if isinstance(value, BaseException):
        return type(value)
    if value is None or isinstance(value, bool | float | str):
        return value
    t = ts.asarray(value)
    # What a tensor has gained by growing is not initialised.
    return t.shape, t.dtype, t.contiguous().flatten()[: VALUES.size].to_numpy().tobytes()


def resources():
    """What a leak would change."""
    with open("/proc/self/maps") as maps:
        ours = [line for line in maps if "memfd:tenspan" in line or FOLDER.name in line]
    return {
        "used": ts.memory_stats("cpu").used,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": len(ours),
        "partial files": len(list(FOLDER.glob(".*"))),
    }
