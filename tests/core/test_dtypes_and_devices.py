import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.common import run_python

# Bits, and the code in ONNX's TensorProto.DataType.
DTYPES = {
    "float32": (32, 1), "uint8": (8, 2), "int8": (8, 3), "uint16": (16, 4), "int16": (16, 5),
    "int32": (32, 6), "int64": (64, 7), "bool": (8, 9), "float16": (16, 10), "float64": (64, 11),
    "uint32": (32, 12), "uint64": (64, 13), "complex64": (64, 14), "complex128": (128, 15),
    "bfloat16": (16, 16), "float8_e4m3fn": (8, 17), "float8_e4m3fnuz": (8, 18),
    "float8_e5m2": (8, 19), "float8_e5m2fnuz": (8, 20), "uint4": (4, 21), "int4": (4, 22),
    "float4_e2m1fn": (4, 23), "float8_e8m0fnu": (8, 24),
}  # fmt: skip


@pytest.mark.parametrize("name", DTYPES)
def test_every_spelling_of_a_dtype_means_the_same(name):
    dtype = getattr(ts, name)
    assert (dtype.name, dtype.bits, dtype.onnx) == (name, *DTYPES[name])
    scalar = getattr(ml_dtypes, name, None) or getattr(np, name)
    spellings = [dtype, name, scalar, np.dtype(scalar), getattr(torch, name, name)]
    assert {ts.empty(2, spelling).dtype for spelling in spellings} == {dtype}
    assert pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize(
    "bad", ["float33", ",f4", None, ">f4", object, np.longdouble, torch.qint8, [1]]
)
def test_an_unknown_dtype_lists_the_known_ones(bad):
    with pytest.raises(TypeError, match="bfloat16"):
        ts.empty(1, bad)


def test_a_new_tensor_describes_itself(device):
    t = ts.empty((2, 3, 5), ts.int16, device=device, capacity=40)
    assert (t.shape, t.strides, t.ndim, t.size) == ((2, 3, 5), (15, 5, 1), 3, 30)
    assert (t.nbytes, t.capacity, t.layout) == (60, 40, "NCHW")
    assert t.is_contiguous
    assert not t.readonly
    assert (t.device.kind, str(t.device)) == (device, "cuda:0" if device == "cuda" else device)
    assert ts.device_of(t.ptr + 59) == t.device
    assert t.ptr % (64 if device in ("cpu", "pinned") else 256) == 0


def test_edge_shapes(device):
    assert ts.empty((), device=device).size == 1
    assert ts.empty((3, 0), device=device, capacity=9).ptr == 0
    assert ts.empty(5, ts.int4, device=device).nbytes == 3
    assert ts.empty((1,) * 64, device=device).ndim == 64
    for shape in (torch.Size([2, 3]), [2, np.int8(3)], np.array([2, 3]), range(2, 4)):
        assert ts.empty(shape, device=device).shape == (2, 3)


@pytest.mark.parametrize(
    ("shape", "error", "cause"),
    [
        ((2, -1), ValueError, "negative"),
        ((1,) * 65, ValueError, "at most 64"),
        ((2**40, 2**40), ValueError, "overflows"),
        ((0, 2**40, 2**40), ValueError, "overflows"),
        (2**62, ValueError, "overflows"),
        (2**70, ValueError, "overflows"),
        ((2.0, 3), TypeError, "integers"),
        ("23", TypeError, "sequence of ints"),
        (None, TypeError, "sequence of ints"),
    ],
)
def test_a_bad_shape_is_refused(shape, error, cause):
    with pytest.raises(error, match=cause):
        ts.empty(shape)


def test_devices_by_name():
    assert ts.empty(1, device=torch.device("cpu")).device == ts.Device("cpu")
    for bad in ("gpu", "cuda:-1", "cuda:x", 0, torch.device("meta")):
        with pytest.raises(ValueError, match="'pinned'"):
            ts.empty(1, device=bad)
    with pytest.raises(ts.DeviceError):
        ts.empty(1, device="cuda:63")


def test_without_a_gpu_there_is_no_fallback():
    code = """
        import tenspan as ts
        for make in [ts.Stream, *(lambda d=d: ts.zeros(0, device=d) for d in ("cuda", "pinned", "managed"))]:
            try:
                make()
            except ts.DeviceError as error:
                print("device='cpu'" in str(error), ts.device_count())
    """  # noqa: E501
    assert run_python(code, CUDA_VISIBLE_DEVICES="").splitlines() == ["True 0"] * 4


def test_cpu_work_imports_no_framework_and_does_not_start_cuda():
    code = """
        import ctypes, sys
        import tenspan as ts
        t = ts.full((4, 4), 2, "bfloat16")
        assert ts.compare(t[1].astype("float32"), ts.from_blob(t.ptr, 4, t.dtype))
        repr(t), ts.trim(), ts.memory_stats("cpu")
        heavy = "torch jax cupy paddle cuda ml_dtypes typer rich jinja2 safetensors".split()
        print([name for name in heavy if name in sys.modules])
        try:
            print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
        except OSError:
            print(3)
    """
    assert run_python(code).splitlines() == ["[]", "3"]  # 3: the driver is not initialised


@pytest.mark.gpu
def test_without_the_extra_a_gpu_pointer_is_still_handed_on():
    code = """
        import sys, torch
        x = torch.arange(4.0, device="cuda")
        sys.modules["cuda.bindings.driver"] = None
        import tenspan as ts
        t = ts.from_blob(x.data_ptr(), 4, "float32", owner=x)
        print(t.device, t[1:].to_torch().tolist())
        try:
            t.astype("float16")
        except ts.DeviceError as error:
            print("tenspan[cu13]" in str(error))
    """
    assert run_python(code).splitlines() == ["cuda:0 [1.0, 2.0, 3.0]", "True"]


def test_a_tensor_is_not_made_directly():
    with pytest.raises(TypeError, match="asarray"):
        ts.Tensor([1, 2])
    assert ts.Tensor.__new__(ts.Tensor).tolist() == []


def test_what_only_resembles_a_dtype_or_a_device_is_refused():
    ts.empty(1, np.float32(1))
    for dtype in (1, ts.DType.__new__(ts.DType)):
        with pytest.raises(TypeError):
            ts.empty(1, dtype)
    with pytest.raises((TypeError, ValueError)):
        ts.empty(1, device=ts.Device.__new__(ts.Device))
