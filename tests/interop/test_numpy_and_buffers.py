import array
import ctypes
import hashlib
import mmap
import pickle

import cffi
import ml_dtypes
import numpy as np
import pytest

import tenspan as ts
from tenspan._core.dtype import ALL
from tests.support.memory import assert_holds

WHOLE_BYTE_TYPES = [getattr(ml_dtypes, d.name, d.name) for d in ALL if d.bits > 4]


@pytest.mark.parametrize("dtype", WHOLE_BYTE_TYPES)
def test_every_dtype_is_shared_both_ways(dtype):
    source = np.ones((3, 4), dtype)[::-1, ::2]
    t = ts.asarray(source)
    for back in (t.to_numpy(), np.asarray(t)):
        assert (back.ctypes.data, back.strides) == (source.ctypes.data, source.strides)
        assert back.dtype == source.dtype
    t[0, 1] = 4
    assert source[0, 1] == np.array(4).astype(dtype)
    back[1, 0] = 2
    assert t[1, 0].item() == source[1, 0]


def test_host_visible_memory_is_shared_and_gpu_memory_refused(device):
    t = ts.full(3, 1, device=device)
    if device == "cuda":
        for share in (ts.Tensor.to_numpy, np.asarray, memoryview):
            with pytest.raises(BufferError, match=r"to\('cpu'\)"):
                share(t)
    else:
        assert t.to_numpy().ctypes.data == t.ptr
        assert ts.asarray(t.to_numpy()).device == t.device
    for copy in (t.to_numpy(copy=True), np.array(t)):
        copy += 1
        assert (copy.tolist(), t.tolist()) == ([2] * 3, [1] * 3)


def test_read_only_is_kept_both_ways():
    source = np.zeros(3)
    source.flags.writeable = False
    t = ts.asarray(source)
    assert (t.readonly, t.ptr) == (True, source.ctypes.data)
    assert memoryview(t).readonly
    for back in (t.to_numpy(), np.asarray(t), np.from_dlpack(t)):
        with pytest.raises(ValueError, match="WRITEABLE"):
            back.flags.writeable = True
    with pytest.raises(TypeError):
        (ctypes.c_double * 3).from_buffer(t)


def test_an_empty_cache_can_be_handed_on():
    t = ts.asarray(np.zeros((1, 8, 5, 128), "f4")[:, ::-1, :0])
    assert (t.shape, t.ptr, t.is_contiguous) == ((1, 8, 0, 128), 0, True)
    for export in (t.to_numpy(), t.to_torch(), memoryview(t), np.from_dlpack(t)):
        assert tuple(export.shape) == t.shape


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.arange(3, dtype=">i4"), "swapped"),
        (np.array([(0, 1), (0, 2)], "u1,<i4")["f1"], "strides"),
        (np.arange(-1, 2).astype(ml_dtypes.int4), "packs two"),
        (np.array([0.5, -6]).astype(ml_dtypes.float4_e2m1fn), "packs two"),
    ],
)
def test_what_a_tensor_cannot_describe_needs_a_copy(source, cause):
    with pytest.raises(BufferError, match=f"{cause}.*copy=True"):
        ts.asarray(source)
    assert_holds(ts.asarray(source, copy=True), source.astype(source.dtype.newbyteorder("=")))


def test_packed_tensors_are_unpacked_only_by_a_copy():
    with pytest.raises(BufferError, match="copy=True"):
        ts.zeros(2, "uint4").to_numpy()


def test_a_mask_is_not_dropped():
    with pytest.raises(BufferError, match="mask"):
        ts.asarray(np.ma.array([1, 2], mask=[0, 1]))


@pytest.mark.parametrize(
    "source", [np.array(["a"]), np.array([None]), "text", {1: 2}, None, [None]]
)
def test_what_holds_no_numbers_is_refused(source):
    with pytest.raises(TypeError):
        ts.asarray(source)


def test_asarray_copies_only_when_asked_or_forced():
    source = np.arange(3.0)
    assert ts.asarray(source, "float64", device="cpu", copy=False).ptr == source.ctypes.data
    assert ts.asarray(source, copy=True).ptr != source.ctypes.data
    assert_holds(ts.asarray(source, "int8"), source.astype("int8"))
    assert_holds(ts.asarray([[1, 2]]), np.array([[1, 2]]))
    assert_holds(ts.asarray(2.5), np.array(2.5))
    for arguments in [(source, "int8"), ([1],), (1.0,), (np.float32(1),)]:
        with pytest.raises(BufferError, match="copy=False"):
            ts.asarray(*arguments, copy=False)


def test_buffers_are_shared():
    ffi = cffi.FFI()
    kept = ffi.new("char[2]")
    sources = [
        (bytearray(2), ts.uint8),
        (mmap.mmap(-1, 2), ts.uint8),
        (ffi.buffer(kept), ts.uint8),
        (ctypes.create_string_buffer(2), ts.uint8),
        (array.array("q", [0, 0]), ts.int64),
        ((ctypes.c_int64 * 2)(), ts.int64),
        (memoryview(np.zeros(4, "float16"))[::-2], ts.float16),
    ]
    for source, dtype in sources:
        t = ts.asarray(source).fill(1)
        assert t.dtype is dtype
        assert bytes(memoryview(source)) == np.ones(2, dtype.name).tobytes()
    assert ts.asarray(b"ab").readonly


def test_a_bytearray_cannot_move_while_it_is_shared():
    source = bytearray(4)
    t = ts.asarray(source)
    with pytest.raises(BufferError):
        source.extend(bytes(1000))
    t.release()
    source.extend(bytes(1000))


def test_the_array_interface_is_shared():
    class Image:
        def __init__(self):
            self.pixels = np.arange(4, dtype="uint16")
            self.__array_interface__ = self.pixels.__array_interface__

    image = Image()
    t, address = ts.asarray(image), image.pixels.ctypes.data
    del image
    assert (t.ptr, t.tolist()) == (address, [0, 1, 2, 3])


def test_c_code_writes_through_the_buffer_protocol():
    t = ts.zeros(3, "int32")
    ffi = cffi.FFI()
    values = ffi.from_buffer("int[]", t, require_writable=True)
    values[1] = 7
    assert (int(ffi.cast("size_t", values)), t.tolist()) == (t.ptr, [0, 7, 0])


def test_a_buffer_request_is_met_or_refused():
    source = np.arange(6, dtype="int16").reshape(2, 3)
    t = ts.asarray(source)
    assert hashlib.md5(t).digest() == hashlib.md5(source).digest()
    assert memoryview(t.permute(1, 0)).tolist() == source.T.tolist()
    assert memoryview(t[1, 2]).tolist() == 5
    with pytest.raises(BufferError, match=r"contiguous\(\)"):
        hashlib.md5(t.permute(1, 0))
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(t.view("bfloat16"))


def test_data_ptr_checks_what_c_cannot(device):
    t = ts.zeros((2, 3), device=device)
    assert ts.data_ptr(t, "float32", writable=True) == ts.data_ptr(t.as_readonly()) == t.ptr
    assert ts.data_ptr(None) == ts.data_ptr(t[:0]) == 0
    assert ts.data_ptr(None, allow_null=False) != 0
    dummy = ts.data_ptr(t[:0], allow_null=False)
    assert dummy != 0
    assert (ts.device_of(dummy).kind == "cuda") == (device == "cuda")
    for source, options, error in [
        (t, {"dtype": "int32"}, TypeError),
        ([1.0], {}, TypeError),
        (np.ones(2, ">f4"), {}, TypeError),
        (t[:, 1], {}, ValueError),
        (t.as_readonly(), {"writable": True}, ValueError),
    ]:
        with pytest.raises(error):
            ts.data_ptr(source, **options)


def test_frombuffer_holds_the_memory_and_not_just_the_handle():
    t = ts.full(1000, 1)
    array = np.frombuffer(t, "float32")
    with pytest.raises(BufferError):
        t.resize(1 << 20)
    t.release()
    ts.full(1000, 7)
    assert set(array.tolist()) == {1}


def test_a_buffer_can_be_asked_for_again():
    with ts.asarray([1, 2], "uint8") as t:
        wrapped = pickle.PickleBuffer(t)
    assert bytes(wrapped) == bytes([1, 2])


def test_integers_past_int64_stay_exact_in_a_list():
    values = [[2**63 + 1, 1], [2**64 - 2, 0]]
    assert ts.asarray(values).tolist() == ts.empty((2, 2), "uint64").copy_from(values).tolist()
    assert ts.asarray(values).tolist() == values
    assert not ts.compare(np.array([2**63 + 1, 1], "uint64"), [2**63 + 900, 1])
    assert ts.asarray([2**63, -1], "float64").tolist() == [2.0**63, -1]
    assert ts.full(1, 10**20, "float64").item() == 1e20
    with pytest.raises(ValueError, match="neither int64 nor uint64"):
        ts.asarray([2**63, -1])


def test_data_ptr_refuses_memory_that_only_its_own_import_would_hold():
    class Image:
        @property
        def __array_interface__(self):
            return {"version": 3, "shape": (4,), "typestr": "|u1", "data": bytes(4)}

    for source in (np.ones(2).__dlpack__(), Image()):
        with pytest.raises(TypeError, match="dangle"):
            ts.data_ptr(source)
