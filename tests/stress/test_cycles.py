"""Each hand-off, over and over: 2,000 times, or a million with `--hypothesis-profile long`."""

import array
import ctypes
import functools
import gc
import os
import pickle
import sys
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.common import assert_refused, needs
from tests.support.long_runs import is_long
from tests.support.memory import libc
from tests.support.sharing import Worker

SHORT_RUN = 2_000


class MallocStatistics(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


libc.mallinfo2.restype = MallocStatistics


class Subclass(np.ndarray):
    pass


class OldProducer:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self):
        return self.source.__dlpack__()


def sizes():
    """In bytes. A leak adds at least 16 a cycle to one of them."""
    counts = libc.mallinfo2().counts
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[0])
    return {
        "Python's heap": sys.getallocatedblocks() * 16,
        "malloc's heap": counts[4] + counts[7],  # mapped and in use
        "address space": pages * 16,  # a leaked mapping is at least a page
    }


def counts(watched):
    exact = [len(os.listdir("/proc/self/fd")), ts.memory_stats("cpu").used]
    return exact + [sys.getrefcount(thing) for thing in watched]


def are_steady(before, after):
    """Objects kept for reuse hold a few references; a leak would add one a cycle."""
    return before[:2] == after[:2] and np.abs(np.subtract(after, before)).max() < 150


def assert_flat(cycle, turns, watched):
    for _ in range(50):
        cycle()
    for _ in range(3):  # a leak shows in every round; a cache that fills, or another thread, in one
        gc.collect(1)
        ts.trim()
        sizes_before, counts_before = sizes(), counts(watched)
        for _ in range(turns):
            cycle()
        gc.collect(1)
        ts.trim()
        growth = {name: size - sizes_before[name] for name, size in sizes().items()}
        if max(growth.values()) < 4 * turns and are_steady(counts_before, counts(watched)):
            return
    pytest.fail(f"{turns} cycles left {growth}, and took {counts_before} to {counts(watched)}")


@pytest.fixture
def turns(pytestconfig, no_gc):
    return 1_000_000 if is_long(pytestconfig) else SHORT_RUN


def things_on(device):
    """The cycles make views and imports of their own, so a leaked storage holds one of these."""
    t = ts.zeros((4, 16), device=device)
    a = np.zeros((4, 16), "float32")
    return SimpleNamespace(
        t=t,
        storage=t._storage,
        a=a,
        x=t.copy().to_torch(),
        subclass=a.view(Subclass),
        narrow=a.astype(ml_dtypes.bfloat16),
        swapped=a.astype(">f4"),
        buffer=array.array("f", range(8)),
        interface=SimpleNamespace(__array_interface__=a.__array_interface__),
        deleter=lambda address: None,
        types=ts.Tensor,
        dtype=t.dtype,
        numpy_dtype=a.dtype,
        device=t.device,
    )


def blob(s, **options):
    return ts.from_blob(s.t.ptr, 4, "float32", owner=s.a, deleter=s.deleter, **options)


def regrown(t):
    t.resize(4096)
    t.release()
    t.resize(16)


CYCLES = {
    "in: numpy": lambda s: ts.asarray(s.a),
    "in: numpy subclass": lambda s: ts.asarray(s.subclass),
    "in: ml_dtypes": lambda s: ts.asarray(s.narrow),
    "in: torch": lambda s: ts.asarray(s.x),
    "in: torch view": lambda s: ts.TorchView(s.x).resize((4, 16)),
    "in: buffer": lambda s: ts.asarray(s.buffer),
    "in: array interface": lambda s: ts.asarray(s.interface),
    "in: capsule": lambda s: ts.asarray(s.a.__dlpack__(max_version=(1, 0))),
    "in: old producer": lambda s: ts.asarray(OldProducer(s.a)),
    "in: list": lambda s: ts.asarray([1.5, 2]),
    "in: pointer": blob,
    "in: pointer with a C deleter": lambda s: ts.from_blob(
        libc.malloc(64), 16, "float32", deleter=libc.free
    ),
    "out: numpy": lambda s: s.t[1].to_numpy(),
    "out: ml_dtypes": lambda s: s.t.view("bfloat16").to_numpy(),
    "out: __array__": lambda s: s.t.__array__(),
    "out: numpy by dlpack": lambda s: np.from_dlpack(s.t[1]),
    "out: numpy's constructor": lambda s: np.ndarray(4, "float32", buffer=s.t[1]),
    "out: buffer": lambda s: memoryview(s.t[1]),
    "out: torch": lambda s: s.t[1].to_torch(),
    "out: torch by dlpack": lambda s: torch.from_dlpack(s.t[1]),
    "out: unused capsule": lambda s: s.t[1].__dlpack__(max_version=(1, 0)),
    "out: unused legacy capsule": lambda s: s.t[1].__dlpack__(),
    "out: copied capsule": lambda s: s.t[1].__dlpack__(copy=True),
    "out: address": lambda s: ts.data_ptr(s.t[1], "float32"),
    "out: pickle": lambda s: pickle.loads(pickle.dumps(s.t)),
    "round trip": lambda s: ts.asarray(ts.asarray(blob(s).to_torch()).to_numpy()),
    "many axes": lambda s: s.t.reshape((1,) * 12 + (-1,)).to_numpy(),
    "growth": lambda s: regrown(ts.empty(4)),
    "growth in place": lambda s: regrown(ts.empty(4, max_size=4096)),
    "refused: swapped bytes": lambda s: assert_refused(BufferError, ts.asarray, s.swapped),
    "refused: a copy": lambda s: assert_refused(BufferError, ts.asarray, s.a, "int8", copy=False),
    "refused: lazy sign": lambda s: assert_refused(BufferError, ts.asarray, s.x._neg_view()),
    "refused: no array": lambda s: assert_refused(TypeError, ts.asarray, s.deleter),
    "refused: pointer": lambda s: assert_refused(ValueError, blob, s, layout="?"),
    "refused: torch": lambda s: assert_refused(BufferError, s.t[::-1].to_torch),
    "refused: read-only torch": lambda s: assert_refused(BufferError, s.t.as_readonly().to_torch),
    "refused: capsule": lambda s: assert_refused(BufferError, s.t[::-1].__dlpack__),
    "refused: legacy capsule": lambda s: assert_refused(BufferError, s.t.as_readonly().__dlpack__),
    "refused: numpy": lambda s: assert_refused(BufferError, s.t.view("int4").to_numpy),
    "refused: buffer": lambda s: assert_refused(BufferError, np.frombuffer, s.t[::2]),
    "refused: address": lambda s: assert_refused(ValueError, ts.data_ptr, s.t[::2]),
    "refused: growth": lambda s: assert_refused(ts.CapacityError, s.t[1].resize, 99),
}


@pytest.mark.parametrize("name", CYCLES)
def test_a_hand_off_leaves_nothing(name, turns):
    things = things_on("cpu")
    assert_flat(functools.partial(CYCLES[name], things), turns, vars(things).values())


def through_onnx_runtime(ort, t):
    return ort.OrtValue.from_dlpack(t.__dlpack__())


THERE = {
    "pyarrow": lambda pa, t: pa.Array.from_buffers(pa.float32(), 16, [None, pa.py_buffer(t)]),
    "onnxruntime": through_onnx_runtime,
    "cffi": lambda cffi, t: _ffi(cffi).buffer(_ffi(cffi).from_buffer(t)),
    "tvm_ffi": lambda tvm_ffi, t: tvm_ffi.from_dlpack(t),
    "jax": lambda jax, t: t.to_jax(),
}


@functools.cache
def _ffi(cffi):
    return cffi.FFI()


@pytest.mark.heavy
@pytest.mark.parametrize("name", THERE)
def test_a_round_trip_through_a_framework_leaves_nothing(name, turns, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, things = needs(name), things_on("cpu")
    assert_flat(lambda: ts.asarray(THERE[name](module, things.t[0])), turns, vars(things).values())


@pytest.mark.heavy
def test_paddle_hand_offs_leave_nothing(turns):
    things = things_on("cpu")
    watched, x = vars(things).values(), needs("paddle").zeros([4])
    assert_flat(lambda: ts.asarray(x), turns, [x, *watched])
    # Paddle's from_dlpack leaks two small objects a call, whoever the producer is.
    before = counts(watched)
    for _ in range(turns):
        things.t[0].to_paddle()
    assert are_steady(before, counts(watched))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def sharing_turns(place, turns):
    """The driver takes far longer to map memory than the system does."""
    if turns == SHORT_RUN:
        return turns // 10
    return turns if place == "cpu" else turns // 100


def test_offers_of_new_memory_leave_nothing(place, sharing_turns):
    def cycle():
        handle = ts.share(ts.empty(4, device=place, shared=True))
        ts.attach(handle)
        listeners = [each for each in threading.enumerate() if each.name == "tenspan-share"]
        ts.unshare(handle)
        # A joined thread takes a moment to leave the system. If the next one starts before that,
        # malloc makes it an arena, which is no leak but would count as one.
        for ended in (each for each in listeners if not each.is_alive()):
            while os.path.exists(f"/proc/self/task/{ended.native_id}"):
                os.sched_yield()

    assert_flat(cycle, sharing_turns, [ts.Tensor])


@pytest.fixture
def other():
    worker = Worker()
    yield worker
    worker.kill()


def test_attaching_to_another_process_leaves_nothing_in_either(place, sharing_turns, other):
    handle = other(f"ts.share(ts.empty(4, device={place!r}, shared=True))")
    descriptors = "len(os.listdir('/proc/self/fd'))"
    ts.attach(handle)
    before = other(f"{descriptors}, sys.getallocatedblocks()")
    assert_flat(lambda: ts.attach(handle), sharing_turns, [ts.Tensor])
    after = other(f"{descriptors}, sys.getallocatedblocks()")
    assert after[0] <= before[0] + 2  # it may still be closing the last connection
    assert after[1] < before[1] + 150


def described(t):
    return SimpleNamespace(__cuda_array_interface__=t.__cuda_array_interface__, keeps=t)


GPU_CYCLES = {
    "torch": lambda s: ts.asarray(s.t[1].to_torch()),
    "cupy": lambda s: ts.asarray(s.t[1].to_cupy()),
    "capsule": lambda s: ts.asarray(s.t[1].__dlpack__(max_version=(1, 0))),
    "cuda array interface": lambda s: ts.asarray(described(s.t[1])),
    "pointer": blob,
    "copy": lambda s: s.t.to("pinned"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CYCLES)
def test_a_gpu_hand_off_leaves_nothing(name, turns):
    if name == "cupy":
        needs("cupy")
    things = things_on("cuda")
    assert_flat(functools.partial(GPU_CYCLES[name], things), turns, vars(things).values())


@pytest.mark.parametrize(
    "leak", [lambda: libc.malloc(1), lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(object()))]
)
def test_the_smallest_leak_would_show(leak, no_gc):
    with pytest.raises(pytest.fail.Exception, match="cycles left"):
        assert_flat(leak, 2_000, [])
