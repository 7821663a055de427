"""What the quick ways must not change: reused objects, argument binding and small-number paths."""

import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tenspan as ts
from tests.support.common import run_python


def test_a_reused_handle_keeps_nothing_of_its_past():
    address = np.zeros(1 << 8, "u1")
    for _ in range(3):
        old = [
            ts.from_blob(address.ctypes.data, (2,) * 8, "int4", layout="NHWC", readonly=True),
            ts.empty(4, capacity=99),
            ts.zeros(4, "int4")._select(slice(1, 3)),
        ]
        del old
        for t in [ts.asarray(address) for _ in range(3)]:
            assert (t.shape, t.strides, t.dtype) == ((256,), (1,), ts.uint8)
            assert (t.layout, t.readonly, t.capacity, t._nibble) == ("NCHW", False, 256, 0)
            with pytest.raises(ts.CapacityError):
                t.resize(257)


def test_a_dropped_tensor_lets_go_at_once_however_many_are_dropped(no_gc):
    arrays = [np.zeros(1) for _ in range(500)]
    watched = [weakref.ref(array) for array in arrays]
    tensors = [ts.asarray(arrays.pop()) for _ in range(500)]
    assert all(array() is not None for array in watched)
    del tensors
    assert not any(array() is not None for array in watched)


def test_a_weak_reference_never_meets_a_later_tensor():
    calls = []
    t = ts.empty(3)
    reference = weakref.ref(t, calls.append)
    del t
    later = ts.empty(3)
    assert (reference(), calls, weakref.getweakrefcount(later)) == (None, [reference], 0)


def test_a_subclass_is_finalised_and_never_handed_out_again():
    import torch

    finalised = []

    class Mine(ts.TorchView):
        def __del__(self):
            finalised.append(self.note)

    t = Mine(torch.ones(2))
    t.note = "mine"
    del t
    assert finalised == ["mine"]
    assert type(ts.empty(1)) is ts.Tensor


def test_dropping_tensors_keeps_the_exception_in_flight():
    pool = ts.Pool("cpu", cache_limit=0)
    with pytest.raises(ZeroDivisionError):
        [ts.empty(8, pool=pool), ts.empty(8, pool=pool)[1:], 1 / 0]
    assert pool.stats().reserved == 0


def test_a_cycle_through_an_array_subclass_is_collected():
    class Tagged(np.ndarray):
        pass

    array = np.zeros(3).view(Tagged)
    array.tensor = ts.asarray(array)[1:]
    watched = weakref.ref(array)
    del array
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("function", [ts.empty, ts.from_blob, ts.asarray])
@given(data=st.data())
def test_arguments_bind_as_python_would_bind_them(function, data):
    signature = inspect.signature(function)
    memory = np.arange(6, dtype="i2")
    good = {
        "obj": memory, "ptr": memory.ctypes.data, "shape": (2, 3), "dtype": "int16", "copy": False,
        "device": "cpu", "capacity": 6, "layout": "NHWC", "readonly": True, "strides": (1, 2),
    }  # fmt: skip
    names = [*signature.parameters, "unknown"]
    positional = [good.get(name) for name in names[: data.draw(st.integers(0, 4))]]
    # Joining makes a name that is equal to the parameter's, but another object.
    spell = data.draw(st.sampled_from([str, "".join]))
    named = {spell(name): good.get(name) for name in data.draw(st.sets(st.sampled_from(names)))}
    try:
        given = signature.bind(*positional, **named).arguments
    except TypeError:
        with pytest.raises(TypeError, match="argument"):
            function(*positional, **named)
        return
    t = function(*positional, **named)
    assert t.dtype.name == given.get("dtype", "int16" if "obj" in given else "float32")
    assert (t.layout, t.readonly) == (given.get("layout", "NCHW"), given.get("readonly", False))
    assert t.strides == given.get("strides", (1,) if "obj" in given else (3, 1))


@pytest.mark.parametrize("function", [ts.empty, ts.from_blob, ts.asarray])
def test_functions_pickle_by_name(function):
    assert pickle.loads(pickle.dumps(function)) is function


EDGES = [0, 1, -1, 2**30 - 1, 2**30, -(2**30) + 1, -(2**30), 2**63, -(2**63) - 1]


@pytest.mark.parametrize("length", [0, 5, 2**30 - 1, 2**30, 2**31 + 1])
def test_bounds_on_either_side_of_one_digit_slice_as_a_range_does(length):
    t = ts.from_blob(4096, length, "uint8")
    for start in [None, *EDGES]:
        for stop in [None, *EDGES]:
            expected, view = range(length)[start:stop], t[start:stop]
            assert view.shape == (len(expected),)
            assert view.ptr == (4096 + expected[0] if expected else 0)


@pytest.mark.parametrize("value", [*EDGES[:-2], 0.1, -0.0, 1e300, float("nan"), True])
@pytest.mark.parametrize("dtype", ["int64", "float64", "float16", "bool", "complex64"])
def test_a_python_number_fills_as_its_numpy_scalar_does(value, dtype, device):
    filled, expected = (ts.full(3, v, dtype, device=device) for v in (value, np.array(value)))
    assert filled.to_numpy(copy=True).tobytes() == expected.to_numpy(copy=True).tobytes()


def test_no_spare_of_the_old_class_is_handed_out_after_a_reload():
    code = """
        import importlib, tenspan as ts
        spares = [ts.empty(1) for _ in range(9)]
        del spares
        print(importlib.reload(ts.tensor).Tensor is type(ts.empty(1)))
    """
    assert run_python(code) == "True"


def test_a_tensor_whose_class_was_changed_is_finalised_as_that_class():
    finalised = []

    class Mine(ts.Tensor):
        __slots__ = ()

        def __del__(self):
            finalised.append(self.tolist())

    ts.full(1, 7).__class__ = Mine
    assert (finalised, type(ts.empty(1))) == ([[7]], ts.Tensor)
