import gc

import numpy as np
import onnxruntime as ort
import pyarrow as pa
import pytest

import tenspan as ts
from tests.support.common import needs
from tests.support.memory import Lender


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return needs("jax")


@pytest.fixture
def paddle():
    return needs("paddle")


@pytest.fixture
def cupy():
    return needs("cupy")


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "uint16", "bool"])
def test_jax_shares(jax, device, dtype):
    t = ts.zeros((2, 16), dtype, device=device)
    array = t.permute(1, 0).to_jax()
    assert (array.unsafe_buffer_pointer(), array.dtype.name) == (t.ptr, dtype)
    t[1, 3] = 1
    t.tolist()
    assert np.argwhere(np.asarray(array, "float32")).tolist() == [[3, 1]]
    back = ts.asarray(array)
    assert (back.ptr, back.shape, back.readonly) == (t.ptr, (16, 2), True)


@pytest.mark.heavy
def test_what_jax_would_copy_or_narrow_is_refused(jax, device):
    whole = ts.asarray(np.arange(65) % 5, "float32", device=device)
    for t, cause in [
        (whole[1:], "alignment"),
        (whole[::2], "strides"),
        (whole[::-1], "strides"),
        (whole.astype("int64"), "jax_enable_x64"),
        (whole.astype("int4"), "packed"),
        (whole.as_readonly(), "readonly_ok"),
    ]:
        with pytest.raises(BufferError, match=cause):
            t.to_jax()
        copy = t.to_jax(copy=True)
        assert (copy.dtype.name, np.asarray(copy).tolist()) == (t.dtype.name, t.tolist())
    assert whole[:0].to_jax().shape == (0,)


@pytest.mark.heavy
def test_jax_holds_the_memory(jax):
    freed, memory = [], ts.full(16, 2)
    array = ts.from_blob(memory.ptr, 16, "float32", deleter=freed.append).to_jax()
    assert (float(array.sum()), freed) == (32, [])
    del array
    gc.collect()
    assert freed == [memory.ptr]


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_paddle_shares(paddle, dtype):
    t = ts.zeros((3, 4), dtype)[1:]
    x = t.to_paddle()
    assert (x.data_ptr(), x.dtype) == (t.ptr, getattr(paddle, dtype))
    t[0, 1] = 3
    assert x.astype("float32").tolist() == [[0, 3, 0, 0], [0] * 4]
    x.fill_(2)
    assert t.tolist() == [[2] * 4] * 2
    own = paddle.ones([2, 3], dtype).T
    back = ts.asarray(own)
    assert (back.ptr, back.dtype.name, back.strides) == (own.data_ptr(), dtype, (1, 3))


@pytest.mark.heavy
def test_what_paddle_would_mislabel_is_refused(paddle):
    for t, cause in [
        (ts.zeros(2, "uint16"), "uint16"),
        (ts.zeros(2, "float8_e8m0fnu"), "e8m0"),
        (ts.zeros((1,) * 10), "rank"),
        (ts.zeros(2)[::-1], "negative"),
        (ts.zeros(2).as_readonly(), "readonly_ok"),
    ]:
        with pytest.raises(BufferError, match=cause):
            t.to_paddle()


@pytest.mark.heavy
def test_paddle_lets_go_once(paddle):
    lender = Lender()
    x = lender.wrap()[1:].to_paddle()
    assert (x.tolist(), lender.freed) == ([1, 2, 3], [])
    del x
    assert lender.freed == [lender.ptr]


def test_onnx_runtime_shares():
    t = ts.zeros((2, 3))
    value = ort.OrtValue.from_dlpack(t)
    value.update_inplace(np.ones((2, 3), "float32"))
    assert (value.data_ptr(), t.tolist()) == (t.ptr, [[1] * 3] * 2)
    back = ts.asarray(value).fill(2)
    assert (back.ptr, value.numpy().tolist()) == (t.ptr, [[2] * 3] * 2)


def test_an_onnx_runtime_value_is_held_with_its_array():
    t = ts.asarray(ort.OrtValue.ortvalue_from_numpy(np.full(1 << 20, 3, "float32")))
    np.full(1 << 20, -1, "float32")
    assert t[-1].item() == 3


def test_arrow_shares():
    column = pa.array([1, 2, 3], pa.int32())[1:]
    t = ts.asarray(column)
    assert (t.ptr, t.tolist(), t.readonly) == (column.buffers()[1].address + 4, [2, 3], True)
    own = ts.zeros(2, "int32")
    shared = pa.Array.from_buffers(pa.int32(), 2, [None, pa.py_buffer(own)])
    own[1] = 7
    assert (shared.buffers()[1].address, shared.to_pylist()) == (own.ptr, [0, 7])


@pytest.mark.parametrize(("wrap", "is_held"), [(lambda t: t, True), (memoryview, False)])
def test_an_arrow_buffer_keeps_the_memory_until_the_handle_is_collected(wrap, is_held):
    lender = Lender()
    t = lender.wrap()
    pa.py_buffer(wrap(t))
    t.release()
    assert lender.freed == ([] if is_held else [lender.ptr])
    del t
    assert lender.freed == [lender.ptr]


@pytest.mark.parametrize("values", [[1, None], [True, False]])
def test_what_arrow_cannot_share_is_refused(values):
    with pytest.raises(BufferError):
        ts.asarray(pa.array(values))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cuda", "pinned", "managed"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "bool"])
def test_cupy_shares(cupy, kind, dtype):
    t = ts.full((2, 4), 1, dtype, device=kind)
    array = t.to_cupy()
    assert (array.data.ptr, array.dtype.name) == (t.ptr, dtype)
    array.view("uint8")[0] = 0
    assert t.tolist() == [[0] * 4, [1] * 4]
    back = ts.asarray(array[:, ::-2])
    assert (back.strides, back.dtype, back.device) == ((4, -2), t.dtype, t.device)
    back.fill(0)
    back.tolist()
    assert (array.view("uint8").get().reshape(2, 4, -1).any(-1) == [[0] * 4, [1, 0, 1, 0]]).all()


@pytest.mark.gpu
def test_what_cupy_cannot_take_is_refused(cupy):
    for t, cause in [(ts.full(2, 1), "pageable"), (ts.full(2, 1).to("cuda").as_readonly(), "read")]:
        with pytest.raises(BufferError, match=cause):
            t.to_cupy()
        assert t.to_cupy(copy=True).tolist() == [1, 1]
    assert ts.asarray(cupy.zeros((0, 3))).device.kind == "cuda"


@pytest.mark.gpu
def test_the_cuda_array_interface_works_both_ways(cupy):
    class Foreign:
        def __init__(self, source):
            self.source, self.__cuda_array_interface__ = source, source.__cuda_array_interface__

    lender = Lender("cuda")
    t = lender.wrap((2, 2)).permute(1, 0)
    assert cupy.asarray(Foreign(t)).tolist() == [[0, 2], [1, 3]]
    t.release()
    assert lender.freed_by_now() == []
    del t
    assert lender.freed_by_now() == [lender.ptr]

    array = cupy.arange(6.0)[::2]
    assert (ts.asarray(Foreign(array)).ptr, ts.asarray(Foreign(array)).tolist()) == (
        array.data.ptr,
        [0, 2, 4],
    )
    assert not hasattr(ts.zeros(1), "__cuda_array_interface__")
