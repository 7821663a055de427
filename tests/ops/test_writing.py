import itertools

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import tenspan as ts
from tests.support.memory import assert_holds, on


@given(hnp.array_shapes(min_dims=0, min_side=0), st.data())
def test_assignment_matches_numpy(device, shape, data):
    array = np.zeros(shape, "int16")
    t = on(device, array)
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    target = np.shape(array[key])
    value_shape = target[data.draw(st.integers(0, len(target))) :]
    value = data.draw(hnp.arrays("int64", value_shape, elements=st.integers(-99, 99)))
    array[key] = value
    t[key] = data.draw(st.sampled_from([value, on(device, value)]))
    assert_holds(t, array)


@given(st.data())
def test_an_overlapping_copy_reads_the_source_first(device, data):
    array = np.arange(36).reshape(6, 6)
    t = on(device, array)
    starts = [data.draw(st.integers(0, 2)) for _ in range(4)]
    dst, src = (np.s_[i : i + 4, j : j + 4] for i, j in (starts[:2], starts[2:]))
    axes, step = data.draw(st.permutations([0, 1])), data.draw(st.sampled_from([1, -1]))
    array[dst] = array[src].transpose(axes)[::step].copy()
    t[dst].copy_from(t[src].permute(axes)[::step])
    assert_holds(t, array)


def test_overlap_is_seen_across_imports_and_dtypes():
    array = np.arange(16).reshape(4, 4)
    ts.asarray(array)[:3, :3] = array[:3, :3].T
    assert (array[:, 0].tolist(), array[0].tolist()) == ([0, 1, 2, 12], [0, 4, 8, 3])
    narrow = ts.asarray(np.arange(4096, dtype="int16"))
    narrow.view("int32").copy_from(narrow[:2048])
    assert narrow.view("int32").tolist() == list(range(2048))


@pytest.mark.parametrize(
    "source",
    ["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("pinned", "cuda", "managed"))],
)
def test_copies_take_any_strides_dtypes_and_devices(device, source):
    array = np.random.default_rng(1).integers(-8, 8, (6, 10, 14))
    keys = [np.s_[:3, :5, :7], np.s_[::2, ::-2, ::2]]
    dtypes = ["float32", ml_dtypes.bfloat16, ml_dtypes.int4]
    for to_key, from_key, to_dtype, from_dtype in itertools.product(keys, keys, dtypes, dtypes):
        expected = np.ones(array.shape, "float32")
        expected[to_key] = array[from_key]
        dst = ts.full(array.shape, 1, to_dtype, device=device)
        dst[to_key].copy_from(on(source, array.astype(from_dtype))[from_key])
        assert dst.tolist() == expected.tolist()


def test_a_refused_write_changes_nothing(device):
    t = ts.full((2, 3), 5, device=device)
    frozen = t.as_readonly()
    for write, cause in [
        (lambda: frozen.fill(0), "read-only"),
        (lambda: frozen.copy_from(np.zeros((2, 3))), "read-only"),
        (lambda: frozen.__setitem__(0, 1), "read-only"),
        (lambda: t.copy_from(np.zeros(3)), r"\(3,\) into shape \(2, 3\)"),
        (lambda: t.__setitem__(0, [1, 2]), "broadcast"),
        (lambda: t.fill([1, 2, 3]), "one value"),
        (lambda: t.view("int32").fill(10**30), "as a float"),
    ]:
        with pytest.raises(ValueError, match=cause):
            write()
    with pytest.raises(TypeError):
        t.fill("1")
    assert t.tolist() == [[5] * 3] * 2


def test_fill_casts_by_the_same_rules(device):
    for value, dtype, expected in [
        (2**60 + 1, "int64", 2**60 + 1),
        (257, "uint8", 1),
        (-1e9, "int8", -128),
        (float("nan"), "int32", 0),
        (1 + 2**-8 + 2**-30, "bfloat16", 1 + 2**-7),  # through float32 it would round to 1
        (np.float16(2.5), "float64", 2.5),
    ]:
        assert ts.full(3, value, dtype, device=device).tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 0xA7),
        ("int16", 0x1234),
        ("float32", -1.1),
        ("int64", -1),
        ("int64", 7),
        ("int64", 0x0102030401020304),
        ("complex64", 1.5 + 1.5j),
        ("complex128", 0),
        ("complex128", 2j),
    ],
)
def test_fill_writes_any_run_and_spares_its_neighbours(device, dtype, value):
    """A GPU writes whole, aligned words that repeat in one way, and the rest in another."""
    for start, stop in itertools.product((0, 1, 2, 4), (8, 9, 10, 1028)):
        expected = np.arange(1030).astype(dtype)
        t = ts.asarray(expected, device=device, copy=True)
        t[start:stop].fill(value)
        expected[start:stop] = value
        assert np.array_equal(t.to_numpy(copy=True), expected)


@pytest.mark.parametrize("count", [8, 1 << 21])
def test_a_fill_may_take_its_value_from_its_own_memory(device, count):
    t = ts.full(count, 0x0102, "int16", device=device)
    t.fill(t.view("uint8")[1])
    assert (t.to_numpy(copy=True) == 1).all()


def test_a_fill_takes_and_writes_half_bytes(device):
    nibbles = ts.asarray([-3, 5, 0, 0, 0], "int4", device=device)
    assert ts.full(3, nibbles[0], "float32", device=device).tolist() == [-3] * 3
    nibbles[1:4] = 6.5
    assert nibbles.tolist() == [-3, 6, 6, 6, 0]


@pytest.mark.parametrize("count", [5, 3 << 20])
def test_zeros_clears_reused_memory(device, count):
    for _ in range(2):
        t = ts.zeros(count, "uint8", device=device)
        assert not t.to_numpy(copy=True).any()
        assert t.fill(255)[-1].item() == 255
        t.release()


def test_conversions_copy_only_when_they_must(device):
    t = on(device, np.arange(6.0).reshape(2, 3))
    for view in (t.to(), t.to(device, "float64"), t.contiguous()):
        assert view is not t
        assert view.ptr == t.ptr
    for copy in (t.copy(), t.astype("float64"), t.to(dtype="int8"), t[:, ::-1].contiguous()):
        assert copy.ptr != t.ptr
        assert copy.is_contiguous
        assert copy.device == t.device


@pytest.mark.parametrize(
    ("first", "last", "axes"), [("NCHW", "NHWC", (0, 2, 3, 1)), ("NCDHW", "NDHWC", (0, 2, 3, 4, 1))]
)
def test_to_layout_moves_the_channels(device, first, last, axes):
    array = np.random.default_rng(2).random((2, 3, 4, 5, 6)[: len(axes)])
    moved = on(device, array).to_layout(last)
    assert (moved.layout, moved.is_contiguous) == (last, True)
    assert_holds(moved, array.transpose(axes))
    assert_holds(moved.to_layout(first), array)
    assert moved.to_layout(last).ptr != moved.ptr
    with pytest.raises(ValueError, match="rank 4"):
        moved[0, 0].to_layout(last)


def test_offsets_are_64_bit(backend):
    t = ts.zeros(2**31 + 8, ts.uint8, device=backend)
    t[-1] = 1
    assert t[7 :: 2**31].tolist() == [0, 1]
    assert t[::-1][: 2**31 + 1 : 2**31].copy().tolist() == [1, 0]
