"""The corners of the buffer protocol and of NumPy's array interface."""

import pickle
import sys
import types

import numpy as np
import pytest

import tenspan as ts


def offering(**attributes):
    return types.SimpleNamespace(**attributes)


def test_an_interfaces_mask_is_not_dropped():
    data = np.arange(4)
    masked = offering(__array_interface__=data.__array_interface__ | {"mask": data > 1})
    for take in (ts.asarray, lambda source: ts.compare(source, data)):
        with pytest.raises(BufferError, match="mask"):
            take(masked)


def test_a_buffer_in_an_interface_cannot_move_while_it_is_shared():
    data = bytearray(np.arange(5).tobytes())
    interface = {"version": 3, "shape": (4,), "typestr": "<i8", "data": data, "offset": 8}
    t = ts.asarray(offering(__array_interface__=interface))
    with pytest.raises(BufferError):
        data.extend(bytes(1 << 20))
    assert t.tolist() == [1, 2, 3, 4]
    del t
    data.extend(bytes(8))


def test_the_interfaces_c_form_is_shared():
    data = np.arange(4)
    source = offering(__array_struct__=data.__array_struct__)
    assert ts.asarray(source).ptr == data.ctypes.data
    with pytest.raises(TypeError, match="dangle"):
        ts.data_ptr(source)


def test_rows_behind_pointers_are_copied_only_on_request():
    buffers = pytest.importorskip("_testbuffer")
    source = buffers.ndarray(list(range(6)), shape=[2, 3], format="i", flags=buffers.ND_PIL)
    with pytest.raises(BufferError, match="copy=True"):
        ts.asarray(source)
    assert ts.asarray(source, copy=True).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_numpy_gets_its_own_error_for_a_forbidden_copy():
    with pytest.raises(ValueError, match="copy=True"):
        np.asarray(ts.zeros(2, "int4"), copy=False)


def test_an_ndarray_built_on_a_tensor_keeps_the_memory():
    pool = ts.Pool("cpu", cache_limit=0)
    t = ts.full(1 << 20, 1, pool=pool)
    array = np.ndarray(1 << 20, "f4", buffer=t)
    t.release()
    assert pool.stats().used == 4 << 20
    assert array.sum() == 1 << 20
    del t, array
    assert pool.stats().used == 0


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python classes have no buffers yet")
def test_a_class_can_hand_on_a_tensors_buffer():
    t = ts.zeros(2)

    class Wrapper:
        def __buffer__(self, flags):
            return t.__buffer__(flags)

        def __release_buffer__(self, view):
            t.__release_buffer__(view)

    with memoryview(Wrapper()) as view:
        assert view.tolist() == [0, 0]
    t.resize(1000)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4", "float32"])
def test_a_list_of_tensors_is_stacked(dtype, device):
    t = ts.asarray([[1, 2], [3, 4]], dtype, device=device)
    stacked = ts.asarray([t[1], t[0]])
    assert (stacked.dtype.name, stacked.tolist()) == (dtype, [[3, 4], [1, 2]])


def test_a_pickle_with_the_wrong_number_of_bytes_is_refused():
    stored = pickle.dumps(ts.zeros(3, "uint8"))
    assert stored.count(b"K\x03\x85") == 1  # the shape
    with pytest.raises(ValueError, match="3 bytes cannot be shape"):
        pickle.loads(stored.replace(b"K\x03\x85", b"K\x02\x85"))


def test_a_list_of_tensors_that_contains_itself_is_refused():
    endless = [ts.zeros(2, "int4")]
    endless += [endless, endless]
    with pytest.raises(ValueError, match="contain themselves"):
        ts.asarray(endless)
