"""Copies, casts and fills reach every element of any layout, and nothing beside it."""

import ctypes
import mmap

import numpy as np
import pytest

import tenspan as ts
from tenspan.ops.cpu import kernels, stage_copy
from tests.support.oracles import (
    DTYPES,
    PACKED,
    assert_same_bits,
    cast,
    get,
    misaligned,
    numpy_type,
    put,
    random_patterns,
    random_view,
    scattered,
)

SHAPES = [(1,), (37,), (9001,), (3, 700), (700, 3), (67, 131), (2, 3, 5, 7), (19, 2, 33), (2,) * 5]
ONE_OF_EACH_WIDTH = ["int4", "uint8", "bfloat16", "float32", "int64", "complex128"]


def converted(values, target):
    return values if values.dtype.name == target else cast(values, target)


def check_copy(source, values, target, device, rng):
    shape, view = random_view(values.shape, rng)
    expected = random_patterns(target, shape, rng)
    whole = put(expected, device)
    view(whole).copy_from(source)
    view(expected)[...] = converted(values, target)
    assert_same_bits(get(whole), expected, f"{source.strides} to {target} {view(whole).strides}")


@pytest.mark.parametrize("name", DTYPES)
def test_any_strides_to_any_strides(backend, name):
    rng = np.random.default_rng(DTYPES.index(name))
    for shape in SHAPES:
        values = random_patterns(name, shape, rng)
        for target in (name, str(rng.choice(DTYPES))):
            check_copy(scattered(values, backend, rng), values, target, backend, rng)


@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_small_copies_of_up_to_three_axes(backend, name):
    rng = np.random.default_rng(4)
    for rank in [1, 2, 3] * 15:
        values = random_patterns(name, tuple(rng.integers(1, 20, rank)), rng)
        check_copy(scattered(values, backend, rng), values, name, backend, rng)


@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_broadcast_sources(backend, name):
    rng = np.random.default_rng(1)
    for small in [(1, 1, 1), (5, 1, 1), (1, 1, 301), (5, 1, 301)]:
        values = random_patterns(name, small, rng)
        source = put(values, backend).broadcast_to((5, 9, 301))
        for target in (name, "float16", "uint4"):
            check_copy(source, np.broadcast_to(values, source.shape), target, backend, rng)


@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((256, 512), (1, 0)),
        ((531, 1025), (1, 0)),
        ((2, 150, 2, 1100), (0, 3, 2, 1)),
        ((2, 3, 70, 90), (0, 2, 3, 1)),
        ((2, 70, 90, 3), (0, 3, 1, 2)),
        ((35, 6, 150), (2, 1, 0)),
        ((2,) * 12, tuple(range(11, -1, -1))),
    ],
)
def test_transposes(backend, name, shape, axes):
    values = random_patterns(name, shape, np.random.default_rng(2))
    permuted = put(values, backend).permute(axes)
    assert_same_bits(get(permuted.contiguous()), values.transpose(axes))
    assert_same_bits(get(permuted.astype(ts.int16)), cast(values, "int16").transpose(axes))


@pytest.mark.parametrize("name", ["float16", "float32", "int64", "complex128"])
def test_odd_addresses(backend, name):
    rng = np.random.default_rng(3)
    values = random_patterns(name, (45, 70), rng)
    source = misaligned(values, backend)
    for target in (name, "bfloat16", "float64"):
        for axes in [(0, 1), (1, 0)]:
            expected = converted(values, target).transpose(axes)
            result = misaligned(np.zeros(expected.shape, expected.dtype), backend)
            result.copy_from(source.permute(axes))
            assert_same_bits(get(result), expected)


@pytest.mark.parametrize("name", PACKED)
def test_writing_a_nibble_keeps_its_neighbours(backend, name):
    for start in range(4):
        for stop in range(start, 8):
            expected = np.full(8, 3).astype(numpy_type(name))
            t = put(expected, backend)
            t[start:stop] = 4
            expected[start:stop] = 4
            assert_same_bits(get(t), expected)


@pytest.mark.parametrize("start", [0, 5])
def test_outputs_larger_than_the_caches(backend, start):
    rows, columns = 4099, 2053  # 32 MiB and a little
    size = rows * columns
    values = np.arange(size, dtype=np.int32)
    source, whole = put(values, backend), ts.zeros(size + 10, ts.int32, device=backend)
    window = whole[start : start + size]

    def check(expected):
        assert np.array_equal(get(whole), np.pad(expected.ravel(), (start, 10 - start)))

    window.copy_from(source)
    check(values)
    window.fill(-7)
    check(np.full(size, -7))
    window.copy_from(source.astype(ts.float32))
    check(values)
    window.reshape(columns, rows).copy_from(source.reshape(rows, columns).permute(1, 0))
    check(values.reshape(rows, columns).T)


@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_a_stage_is_filled_past_the_caches_from_any_layout(backend, name):
    rng, shape = np.random.default_rng(5), (601, 901)
    values = random_patterns(name, shape, rng)
    sources = [
        (scattered(values, "cpu", rng), values),
        (put(values.T, "cpu").permute(1, 0), values),
    ]
    for part in (values, values[:1], values[:, :1], values[:1, :1]):
        sources.append((put(part, "cpu").broadcast_to(shape), np.broadcast_to(part, shape)))
    for target in (name, "int16"):
        margin = np.zeros(6, numpy_type(target))
        for source, held in sources:
            whole = ts.zeros(
                values.size + 12, target, device="cpu" if backend == "cpu" else "pinned"
            )
            stage_copy.fill(whole[6:-6].reshape(shape), source, False, uncached=True)
            expected = np.concatenate([margin, converted(held, target).ravel(), margin])
            assert_same_bits(get(whole), expected, f"{source.strides} to {target}")


def test_a_write_of_several_rounds_reaches_every_element():
    row = np.arange(1, 4100).astype("i2")
    result = ts.asarray(row).broadcast_to((1 << 13, row.size)) ** (2**61 + 1)  # a dear power
    expected = np.array([pow(int(x), 2**61 + 1, 2**16) for x in row], "u2").view("i2")
    assert (result.to_numpy() == expected).all()


# Each takes a different loop. They apply to a tensor of shape (9, 30, 270).
LAYOUTS = {
    "long rows": lambda x: x[::-2, 1:, 3:],
    "short rows": lambda x: x[..., :37],
    "every third": lambda x: x[..., ::3],
    "every fourth": lambda x: x[..., 1::4],
    "reversed": lambda x: x[..., ::-1],
    "small planes": lambda x: x.reshape(9, 30, 45, 6)[:, :, :3, ::2],
    "many small planes": lambda x: x.reshape(-1, 3, 4)[:, ::-1, ::-1],
    "many short rows": lambda x: x.reshape(-1, 9)[:, ::4],
}


@pytest.mark.parametrize("name", ["uint8", "float16", "float32", "int64", "complex128"])
def test_each_kind_of_layout_read_written_and_cast(backend, name):
    values = np.random.default_rng(8).integers(0, 200, (9, 30, 270)).astype(name)
    source = put(values, backend)
    for label, view in LAYOUTS.items():
        for target in (name, "float64"):
            expected = view(values).real.astype(target)
            assert_same_bits(get(view(source).astype(target).copy()), expected, label)
            whole, written = (
                ts.zeros(values.shape, target, device=backend),
                np.zeros(values.shape, target),
            )
            view(whole).copy_from(put(view(values), backend))
            view(written)[...] = expected
            assert_same_bits(get(whole), written, label)
    for width in (*range(1, 70, 3), 129, 270):
        column = np.broadcast_to(values[..., :1], (9, 30, width))
        for target in (name, "float64"):
            result = source[..., :1].broadcast_to(column.shape).astype(target).copy()
            assert_same_bits(get(result), column.real.astype(target))
        assert_same_bits(get(source[0, :, :width].copy()), values[0, :, :width])


@pytest.fixture
def fenced_page():
    """The address of a page of zeros whose two neighbours kill the process when touched."""
    pages = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    start = np.frombuffer(pages, np.uint8).ctypes.data
    for fence in (start, start + 2 * mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
    yield start + mmap.PAGESIZE
    pages.close()


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("backend", kernels.simd_targets(), indirect=True)
def test_cpu_kernels_stay_inside_the_tensor(backend, fenced_page, name):
    for shape in [(1, 1), (1, 7), (3, 11), (13, 19)]:
        ones = ts.full(shape, 1, name)
        for address in (fenced_page, fenced_page + mmap.PAGESIZE - ones.nbytes):
            t = ts.from_blob(address, shape, name)
            t.copy_from(ones.astype(ts.float16))
            assert ts.compare(t, ones)
            assert ts.compare(t**3, ones)
            assert ts.compare(t**5, ones)
            assert ts.compare(t.permute(1, 0).astype(ts.float32), ones.permute(1, 0))
            assert name.startswith("complex") or ts.compare_logits(t, ones)
