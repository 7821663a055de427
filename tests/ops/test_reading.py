import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest

import tenspan as ts
from tests.support.memory import assert_holds, on


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("bool", True), ("int4", -3), ("uint64", 2**64 - 1), ("bfloat16", 1.5), ("complex64", 1 + 2j)],
)
def test_elements_come_back_as_python_numbers(device, dtype, value):
    t = ts.full((2, 2), value, dtype, device=device)
    assert t.tolist() == [[value] * 2] * 2
    assert t[1, 0].item() == value
    assert type(t[1, 0].item()) is type(value)
    assert value in t


def test_many_elements_are_not_one_value():
    for convert in (ts.Tensor.item, bool, float):
        with pytest.raises(ValueError, match=r"\(2,\)"):
            convert(ts.zeros(2))


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 4), (2000,), (7, 1, 30, 8), (9, 300)])
def test_repr_has_numpys_look(device, shape):
    array = np.random.default_rng(0).normal(size=shape).astype("float32")
    t = on(device, array)
    body = np.array2string(array, separator=", ", prefix="tenspan.Tensor(")
    assert repr(t) == f"tenspan.Tensor({body}, shape={shape}, dtype=float32, device={t.device})"


def test_repr_fetches_only_what_it_prints(device):
    endless = ts.full(1, 2, "bfloat16", device=device).broadcast_to((2**20, 2**20, 2**20))
    assert repr(endless).startswith("tenspan.Tensor([[[2., 2., 2., ..., 2., 2., 2.],")


@pytest.mark.parametrize(
    ("shape", "lines"),
    [
        ((), ["(0)"]),
        ((3,), ["(0, 1, 2)"]),
        ((2, 0), []),
        ((2, 1, 2), ["i=0 j=0: (0, 1)", "i=1 j=0: (2, 3)"]),
        ((1, 1, 1, 2, 1), ["i=0 j=0 k=0 l=0: (0)", "i=0 j=0 k=0 l=1: (1)"]),
    ],
)
def test_dump_prints_every_row(device, shape, lines):
    out = io.StringIO()
    on(device, np.arange(int(np.prod(shape))).reshape(shape)).dump(out)
    assert out.getvalue().splitlines() == [f"shape: {shape}", *lines]


def test_dump_shortens_nothing(capsys):
    ts.zeros((1,) * 30 + (5000,), "int8").dump()
    assert capsys.readouterr().out.count("0, ") == 4999


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("key", [np.s_[::-1, ::2], np.s_[:0], np.s_[0, 0, ...]])
def test_a_pickle_is_an_independent_copy(device, dtype, key):
    array = (np.arange(15).reshape(3, 5) % 7).astype(dtype)
    t = on(device, array)[key]
    for clone in (pickle.loads(pickle.dumps(t)), copy.deepcopy(t)):
        assert clone.device == t.device
        assert_holds(clone, array[key])
        clone.fill(-1)
        assert_holds(t, array[key])


def test_a_stored_pickle_keeps_opening():
    stored = b"ctenspan.tensor\n_unpickle\n(C\x04\x01\x00\x02\x00(I2\ntVint16\nVcpu\nVNHWC\ntR."
    t = pickle.loads(stored)
    assert (t.tolist(), t.dtype, t.layout) == ([1, 2], ts.int16, "NHWC")
