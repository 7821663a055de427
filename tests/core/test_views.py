import math

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

import tenspan as ts
from tests.support.memory import assert_holds, on

SHAPES = hnp.array_shapes(min_dims=0, max_dims=8, min_side=0, max_side=3)


def numbered(shape):
    return np.arange(math.prod(shape), dtype="int32").reshape(shape)


def draw_key(data, shape):
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    key = key if isinstance(key, tuple) else (key,)
    return key, key if Ellipsis in key else (*key, ...)  # with ..., NumPy gives a view too


def draw_view(data, shape):
    """The same irregular view of one array, through NumPy and through tenspan."""
    array = numbered(shape)
    key, numpy_key = draw_key(data, shape)
    axes = data.draw(st.permutations(range(array[numpy_key].ndim)))
    return array[numpy_key].transpose(axes), ts.asarray(array)[key].permute(axes)


def assert_same_view(t, array):
    assert t.shape == array.shape
    assert t.is_contiguous == array.flags.c_contiguous
    assert t.ptr == (array.ctypes.data if array.size else 0)
    assert_holds(t, array)


@given(SHAPES, st.data())
def test_a_view_outlives_its_parent(device, shape, data):
    key, numpy_key = draw_key(data, shape)
    parent = on(device, numbered(shape))
    view = parent[key]
    parent.release()
    ts.full(shape, -1, "int32", device=device)  # takes the block if it was wrongly freed
    assert_holds(view, numbered(shape)[numpy_key])


@settings(max_examples=300)
@given(SHAPES, st.data())
def test_indexing_and_permuting_match_numpy(shape, data):
    array, t = draw_view(data, shape)
    assert_same_view(t, array)
    key, numpy_key = draw_key(data, array.shape)
    assert_same_view(t[key], array[numpy_key])


@settings(max_examples=500)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4), st.data())
def test_reshape_succeeds_exactly_when_numpy_needs_no_copy(shape, data):
    array, t = draw_view(data, tuple(shape))
    lengths, left = [], array.size
    for _ in range(data.draw(st.integers(0, 4))):
        lengths.append(data.draw(st.sampled_from([n for n in range(1, 37) if left % n == 0])))
        left //= lengths[-1]
    lengths.insert(data.draw(st.integers(0, len(lengths))), data.draw(st.sampled_from([left, -1])))
    try:
        expected = array.reshape(lengths, copy=False)
    except ValueError:
        with pytest.raises(ValueError, match=r"contiguous\(\)"):
            t.reshape(lengths)
    else:
        assert_same_view(t.reshape(lengths), expected)
        assert_same_view(t.reshape(*lengths), expected)


@settings(max_examples=200)
@given(SHAPES, st.sampled_from(["uint8", "int16", "uint32"]), st.data())
def test_viewing_as_another_dtype_matches_numpy(shape, dtype, data):
    array, t = draw_view(data, shape)
    try:
        expected = array.view(dtype)
    except ValueError:
        with pytest.raises(ValueError, match="last axis"):
            t.view(dtype)
    else:
        assert_same_view(t.view(dtype), expected)
        assert_same_view(t.view(dtype).view("int32"), array)


def test_a_wider_view_needs_whole_elements():
    for t in (ts.zeros(3, "int32"), ts.zeros((2, 3), "int32")[:, :2]):
        with pytest.raises(ValueError, match="whole elements"):
            t.view("int64")


@given(SHAPES, st.data())
def test_squeeze_unsqueeze_and_broadcast_match_numpy(shape, data):
    array, t = draw_view(data, shape)
    dim = data.draw(st.integers(-array.ndim - 1, array.ndim))
    assert_same_view(t.unsqueeze(dim), np.expand_dims(array, dim))
    assert_same_view(t.unsqueeze(dim).squeeze(dim), array)
    wide = (2, *(3 if length == 1 else length for length in array.shape))
    assert_same_view(t.broadcast_to(wide), np.broadcast_to(array, wide))
    assert t.broadcast_to(wide).readonly


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda t: t[4], IndexError),
        (lambda t: t[-5], IndexError),
        (lambda t: t[2**70], IndexError),
        (lambda t: t[0, 0, 0, 0], IndexError),
        (lambda t: t[..., ...], IndexError),
        (lambda t: t[[0, 1]], IndexError),
        (lambda t: t[np.array([0])], IndexError),
        (lambda t: t[True], IndexError),
        (lambda t: t[1.0], IndexError),
        (lambda t: t[(None,) * 62], IndexError),
        (lambda t: t[::0], ValueError),
        (lambda t: t.reshape(7, -1), ValueError),
        (lambda t: t.reshape(-1, -1), ValueError),
        (lambda t: t.reshape(-2, -60), ValueError),
        (lambda t: t[:0].reshape(0, -1), ValueError),
        (lambda t: t.permute(0, 1), ValueError),
        (lambda t: t.permute(0, 1, 1), ValueError),
        (lambda t: t.permute(0, 1, 3), ValueError),
        (lambda t: t.permute(1, 0, 2).flatten(), ValueError),
        (lambda t: t.squeeze(0), ValueError),
        (lambda t: t.squeeze(3), ValueError),
        (lambda t: t.unsqueeze(4), ValueError),
        (lambda t: t.broadcast_to((5, 6)), ValueError),
        (lambda t: t.broadcast_to((4, 5, 7)), ValueError),
        (lambda t: t.broadcast_to((2**60, 4, 5, 6)), ValueError),
        (lambda t: iter(t[0, 0, 0]), TypeError),
    ],
)
def test_an_impossible_view_is_refused(change, error):
    with pytest.raises(error):
        change(ts.zeros((4, 5, 6)))


def test_a_huge_step_does_not_overflow():
    t = ts.asarray(np.arange(4.0))
    assert t[:: 2**62].to_numpy().tolist() == [0]
    assert t[:: -(2**62)].to_torch().tolist() == [3]


@pytest.mark.parametrize(
    ("offsets", "size", "key"),
    [
        ((1, 2), 3, np.s_[1, 2:5]),
        (1, None, np.s_[1:]),
        ((3, 4, 2), None, np.s_[3, 4, 2:]),
        ((), None, np.s_[None]),
        ((), 1, np.s_[None]),
        (4, None, np.s_[4:]),
        ((1, 5), 0, np.s_[1, 5:]),
    ],
)
def test_the_strict_slice(offsets, size, key):
    array = numbered((4, 5, 6))
    assert_same_view(ts.asarray(array).slice(offsets, size), array[key])


def test_the_strict_slice_can_add_an_empty_axis():
    assert ts.zeros((4, 5)).slice((), 0).shape == (0, 4, 5)


@pytest.mark.parametrize(
    ("offsets", "size"),
    [(-1, 1), (5, None), ((4, 0), 0), (0, 5), (0, -1), ((), 2), ((0,) * 4, 1), (2**70, 1)],
)
def test_the_strict_slice_clamps_nothing(offsets, size):
    with pytest.raises(IndexError, match=r"\(4, 5, 6\)"):
        ts.zeros((4, 5, 6)).slice(offsets, size)


def test_iteration_keeps_the_shape_that_it_began_with():
    t = ts.asarray([[1, 2], [3, 4]])
    rows = iter(t)
    t.release()
    assert [row.tolist() for row in rows] == [[1, 2], [3, 4]]


def test_an_index_that_releases_the_tensor_does_no_harm():
    t = ts.asarray([7, 8, 9])

    class Releasing:
        def __index__(self):
            t.release()
            return 2

    assert t[Releasing()].item() == 9


def test_four_bit_views_start_on_a_byte(device):
    t = on(device, np.array([0x21, 0x43, 0x65], "uint8")).view("uint4")
    assert t.tolist() == [1, 2, 3, 4, 5, 6]
    assert t[2::3].tolist() == [3, 6]
    assert t.reshape(2, 3).permute(1, 0).tolist() == [[1, 4], [2, 5], [3, 6]]
    with pytest.raises(ValueError, match="start on a byte"):
        t[1:]
    t[3] = 15
    assert t.view("uint8").tolist() == [0x21, 0xF3, 0x65]


def test_only_views_that_change_the_axes_reset_the_layout():
    array = numbered((2, 3, 4, 5))
    t = ts.from_blob(array.ctypes.data, array.shape, "int32", layout="NHWC", owner=array)
    assert t.strides == (60, 20, 5, 1)
    same_axes = [t[1:], t[..., ::2], t.slice(1), t.as_readonly(), t.copy(), t.astype("int8")]
    assert {view.layout for view in same_axes} == {"NHWC"}
    other_axes = [t[0], t[0, None], t.permute(0, 3, 1, 2), t.reshape(3, 2, 4, 5), t.unsqueeze(0)]
    assert {view.layout for view in other_axes} == {"NCHW"}


def test_read_only_passes_to_views_and_not_to_the_parent():
    t = ts.zeros((2, 2))
    assert t.as_readonly()[0].reshape(2, 1).view("int32").readonly
    assert not t.readonly
    assert not t.as_readonly().copy().readonly
