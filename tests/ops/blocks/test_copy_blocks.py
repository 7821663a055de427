"""`copy_blocks` against NumPy's indexing, on every pair of devices."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tenspan as ts
from tenspan.ops.blocks import indices, layers
from tenspan.ops.cpu import blocks as cpu
from tenspan.ops.transfer import staging
from tests.support.memory import assert_holds, on, read

DTYPES = ["uint8", "int16", "float32", "int64", "complex128"]


@pytest.fixture(
    params=["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("pinned", "cuda", "managed"))]
)
def source(request):
    return request.param


def noise(shape, dtype="int32", seed=0):
    return np.random.default_rng(seed).integers(0, 127, shape).astype(dtype)


@st.composite
def layouts(draw, shape):
    """The shape of a base, and a function that gives a view of `shape` in it."""
    order = draw(st.permutations(range(len(shape))) | st.just(list(range(len(shape)))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    margin = draw(st.integers(0, 1))
    base = [shape[axis] * abs(steps[axis]) + margin for axis in order]
    trim = tuple(slice(margin, None) for _ in order)
    key = tuple(slice(None, None, steps[axis]) for axis in order)
    back = np.argsort(order).tolist()

    def view(t):
        return (
            t[trim][key].permute(back) if isinstance(t, ts.Tensor) else t[trim][key].transpose(back)
        )

    return base, view


def at(axis, index):
    return (*[slice(None)] * axis, np.asarray(index, int))


@given(data=st.data())
@settings(max_examples=40)
def test_blocks_land_where_numpy_puts_them(device, source, data):
    block = data.draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=8))
    axis = data.draw(st.integers(0, len(block)))
    dtype = data.draw(st.sampled_from(DTYPES))
    to = data.draw(st.lists(st.integers(0, 6), unique=True, min_size=1))
    origin = data.draw(st.lists(st.integers(0, 4), min_size=len(to), max_size=len(to)))
    dsts, srcs, outcomes = [], [], []
    for layer in range(data.draw(st.integers(1, 3))):
        dst_shape, dst_view = data.draw(layouts((*block[:axis], 7, *block[axis:])))
        src_shape, src_view = data.draw(layouts((*block[:axis], 5, *block[axis:])))
        expected, values = noise(dst_shape, dtype, layer), noise(src_shape, dtype, 10 + layer)
        whole = on(device, expected)
        dsts.append(dst_view(whole))
        srcs.append(src_view(on(source, values)))
        dst_view(expected)[at(axis, to)] = src_view(values)[at(axis, origin)]
        outcomes.append((whole, expected))
    if data.draw(st.booleans()):
        axis -= len(block) + 1
    ts.copy_blocks(dsts, srcs, to, origin, axis=axis)
    for whole, expected in outcomes:
        assert_holds(whole, expected)


@pytest.mark.parametrize(
    ("blocks", "block", "runs"),
    [(300, (4099,), 1), (40, (2, 4096), 8), (4, (300_001,), 2), (600, (512,), 600)],
    ids=["odd", "runs", "long", "one run"],
)
def test_large_copies_are_split_without_loss(device, source, blocks, block, runs, monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", 1 << 18)  # several turns of the ring
    values, expected = noise((blocks, *block)), noise((blocks + 1, *block), seed=1)
    order = np.random.default_rng(2).permutation(blocks // runs)
    to = (order[:, None] * runs + np.arange(runs)).ravel() + 1
    dst = on(device, expected)
    event = ts.copy_blocks(dst, on(source, values), to, range(blocks))
    event.synchronize()
    assert event.done
    expected[to] = values
    assert_holds(dst, expected)


@pytest.mark.parametrize("run", [4096, 5003, 300_001])
def test_long_runs_are_copied_past_the_caches(run):
    values, dst = noise((30, 3, run + 5), "uint8"), np.zeros((30, 3, run + 2), "uint8")
    starts = [(dst[29 - n, 0, 1:].ctypes.data, values[n].ctypes.data) for n in range(30)]
    cpu.copy_blocks(np.array(starts), np.array([(3, run + 2, run + 5)]), run, uncached=True)
    assert np.array_equal(dst, np.pad(values[::-1, :, :run], [(0, 0), (0, 0), (1, 1)]))


@given(
    st.lists(st.integers(0, 40) | st.integers(0, 2**62), max_size=70),
    st.sampled_from([list, tuple, np.int64]),
)
def test_the_first_repeated_index_is_found(index, kind):
    repeats = [entry for place, entry in enumerate(index) if entry in index[:place]]
    checked = layers.checked_indices(kind(index), 2**63, "index")
    assert checked.tolist() == index
    assert indices.first_repeat(checked) == next(iter(repeats), None)


def test_runs_merge_only_where_both_sides_of_one_layer_touch():
    starts = np.array([(0, 100), (4, 104), (8, 200), (12, 204), (20, 208), (24, 212)])
    runs = [[0, 100, 8], [8, 200, 4], [12, 204, 4], [20, 208, 8]]
    assert indices.merged_runs(starts, 2, 4, 4).T.tolist() == runs
    assert indices.merged_runs(starts, 2, 4, 3) is None


def test_a_large_copy_of_single_elements(device):
    values = noise((3, 301, 303), "int16")
    dst = ts.zeros((3, 303, 301), "int16", device=device)
    ts.copy_blocks(dst, on(device, values).permute(0, 2, 1), [2, 0, 1], [0, 1, 2])
    assert_holds(dst, values.transpose(0, 2, 1)[[1, 2, 0]])


@pytest.mark.parametrize("width", [6, 3], ids=["whole bytes", "shared bytes"])
def test_packed_blocks(device, source, width):
    values, expected = noise((5, width), "int8") % 8, -(noise((4, width), "int8", 1) % 8)
    dst = on(device, expected).astype("int4")
    ts.copy_blocks(dst, on(source, values).astype("int4"), [1, 2], [3, 0])
    expected[[1, 2]] = values[[3, 0]]
    assert_holds(dst.astype("int8"), expected)


def test_other_libraries_arrays_are_written_in_place():
    import torch

    dst, src = torch.zeros(3, 2, dtype=torch.bfloat16), noise((4, 2), ml_dtypes.bfloat16)
    event = ts.copy_blocks(dst, src, torch.tensor([2, 0]), np.array([1, 3], "uint8"))
    assert event.done
    assert dst.tolist() == [src[3].tolist(), [0, 0], src[1].tolist()]


def test_nothing_to_copy_is_done_at_once(device):
    t = ts.zeros((3, 2), device=device)
    assert ts.copy_blocks(t, t, [], []).done
    assert ts.copy_blocks([], [], [], []).done
    assert ts.copy_blocks(t[:, :0], t[:, :0], [1], [2]).done


@pytest.mark.parametrize(
    ("to", "origin", "error", "words"),
    [
        ([0, 4], [0, 1], IndexError, r"dst_index\[1\] is 4, but there are 4"),
        ([0, -1], [0, 1], IndexError, "is -1"),
        ([0, 1], [0, 3], IndexError, r"src_index\[1\] is 3, but there are 3"),  # the last layer's
        ([0, 2**70], [0, 1], IndexError, str(2**70)),
        ([-1, 2**63], [0, 1], IndexError, "is -1"),
        (np.array([0, 2**63], "uint64"), [0, 1], IndexError, str(2**63)),
        ([0, 1], [0], ValueError, "2 entries but src_index has 1"),
        ([1, 0, 1], [0, 1, 2], ValueError, "repeats block 1"),
        ([[0, 1]], [[0, 1]], ValueError, "flat"),
        ([0.0, 1.0], [0, 1], TypeError, "integers"),
        (np.array([True, False]), [0, 1], TypeError, "integers"),
    ],
)
def test_a_bad_index_is_found_before_anything_is_written(device, to, origin, error, words):
    dsts = [ts.zeros((4, 2), device=device) for _ in range(2)]
    with pytest.raises(error, match=words):
        ts.copy_blocks(dsts, [ts.full((5, 2), 1), ts.full((3, 2), 1)], to, origin)
    assert not any(read(t).any() for t in dsts)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ([ts.zeros((4, 2), "int32")], "int32 blocks"),
        ([ts.zeros((4, 3))], r"shape \(3,\)"),
        ([ts.zeros((4, 2)).as_readonly()], "read-only"),
        ([ts.zeros(())], "out of bounds"),
        ([[[0.0, 0.0]]], "needs a copy"),
        ([], "1 layers but src has 2"),
    ],
)
def test_a_bad_layer_is_found_before_anything_is_written(last, words):
    first = ts.zeros((4, 2))
    with pytest.raises(ValueError, match=words):
        ts.copy_blocks([first, *last], [ts.full((4, 2), 1)] * 2, [0], [0])
    assert not read(first).any()


def test_a_source_is_never_copied_whole():
    dst, keys = ts.zeros((2, 4)), ts.full(4, 1)
    for src in ([(keys, keys)], np.ones((2, 4), ">f4")):
        with pytest.raises(BufferError, match="pass src as one tensor, or as a flat list"):
            ts.copy_blocks(dst, src, [0], [0])
    assert not read(dst).any()


@given(st.data())
@settings(max_examples=300)
def test_views_of_one_pool_are_refused_exactly_when_blocks_meet(data):
    cells = np.arange(96)
    pool = on("cpu", cells)

    def view():
        strides = data.draw(
            st.sampled_from([(6, 3, 1), (3, 12, 1), (1, 4, 8), (6, 1, 2), (2, 3, 1)])
        )
        start = data.draw(st.sampled_from([0, 0, 3, 6, 24, 48, 60]))
        ours = ts.from_blob(pool.ptr + 8 * start, (4, 2, 3), "int64", strides=strides)
        return ours, start + np.tensordot(strides, np.indices((4, 2, 3)), 1)

    layers = data.draw(st.integers(1, 2))
    dsts, dst_cells = zip(*(view() for _ in range(layers)), strict=True)
    srcs, src_cells = zip(*(view() for _ in range(layers)), strict=True)
    to = data.draw(st.lists(st.integers(0, 3), unique=True, min_size=1, max_size=2))
    origin = data.draw(st.lists(st.integers(0, 3), min_size=len(to), max_size=len(to)))
    written = np.concatenate([c[to].ravel() for c in dst_cells])
    taken = np.concatenate([c[origin].ravel() for c in src_cells])
    if len(set(written)) < len(written) or set(written) & set(taken):
        with pytest.raises(ValueError, match="memory of its own"):
            ts.copy_blocks(dsts, srcs, to, origin)
    else:
        ts.copy_blocks(dsts, srcs, to, origin)
        cells[written] = taken
    assert_holds(pool, cells)


def test_a_pool_copies_blocks_within_itself(device):
    expected = noise((2, 6, 16))
    pool = on(device, expected)
    ts.copy_blocks(pool, pool, [1, 4], [0, 0], axis=1)
    expected[:, [1, 4]] = expected[:, [0, 0]]
    with pytest.raises(ValueError, match="block 2 is both"):
        ts.copy_blocks(pool, pool, [3, 2], [2, 5], axis=1)
    assert_holds(pool, expected)
