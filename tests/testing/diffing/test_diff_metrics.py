"""diff's metrics, against the formulas written out in NumPy."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tenspan as ts
from tenspan.testing import diff
from tenspan.testing.diffing.tiles import MAX_COLUMNS, MAX_ROWS
from tests.support.common import needs, run_python
from tests.support.diffs import BFLOAT16, normal, one


def assert_metrics(found, expected, actual, column_tolerance=1e-9):
    e, a = (np.atleast_2d(np.squeeze(x)).astype(np.complex128) for x in (expected, actual))
    e, d = e.reshape(-1, e.shape[-1]), (a - e).reshape(-1, e.shape[-1])
    norm = np.linalg.norm
    rows = norm(d, axis=1) / norm(e, axis=1)
    columns = norm(d, axis=0) / np.maximum(norm(e, axis=0), np.median(norm(e, axis=0)))
    assert found.rel_l2 == pytest.approx(norm(d) / norm(e), rel=1e-6)
    assert found.cosine == pytest.approx(np.vdot(e, d + e).real / norm(e) / norm(d + e), abs=1e-6)
    assert found.worst_row == pytest.approx(rows.max(), rel=1e-9)
    assert found.worst_column == pytest.approx(columns.max(), rel=column_tolerance)
    assert found.worst_column_index == columns.argmax()
    row = (actual.astype(np.complex128) - expected)[found.worst_row_index]
    np.testing.assert_array_equal(row.ravel(), d[rows.argmax()])


@given(
    hnp.array_shapes(min_dims=0, max_dims=4, max_side=7),
    st.sampled_from([np.float32, np.float64, np.complex64]),
    st.sampled_from([np.float32, np.float64, np.float16, BFLOAT16, ml_dtypes.float8_e4m3fn]),
    st.sampled_from([np.asarray, np.transpose, np.flip]),
)
def test_metrics_for_any_shape_dtypes_and_strides(shape, expected_type, actual_type, view):
    expected = normal(*shape).astype(expected_type)
    if expected_type is np.complex64:
        expected = expected + 1j * normal(*shape, seed=2)
    actual = (normal(*shape) + 0.1 * normal(*shape, seed=1)).astype(actual_type)
    expected, actual = np.asarray(view(expected)), np.asarray(view(actual))
    assert_metrics(one(expected, actual), expected, actual)


@pytest.mark.parametrize("shape", [(3, 300, 2501), (70, 9001), (2 * MAX_ROWS + 5, 3)])
def test_metrics_across_tiles(shape, device):
    expected = normal(*shape)
    actual = expected + 0.01 * normal(*shape, seed=1)
    found = one(ts.asarray(expected, device=device), ts.asarray(actual, device=device))
    assert_metrics(found, expected, actual)


@pytest.mark.parametrize("order", [list, reversed])
def test_the_tensors_of_a_file_keep_their_own_metrics(tmp_path, order):
    shapes = [(8, 125), (1, 130, 770), (7,), (2, 3, 9001), (), (600, 600), (5, 1, 4)]
    types = [np.float32, BFLOAT16, np.float32, np.float16, np.float64]
    expected, actual = {}, {}
    for n, shape, dtype in zip(range(45), itertools.cycle(shapes), itertools.cycle(types)):
        expected[f"t{n}"] = values = normal(*shape, seed=n)
        actual[f"t{n}"] = np.asarray(values + 0.1 * normal(*shape, seed=n + 99)).astype(dtype)
    actual["t7"][3, 4], actual["t14"] = np.nan, actual["t14"].T
    paths = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    ts.save(paths[0], expected)
    ts.save(paths[1], dict(order(actual.items())))
    found = {tensor.name: tensor for tensor in diff(*paths).tensors}
    assert list(found) == list(expected)
    assert found.pop("t7").nan_count == 1
    assert found.pop("t14").problem == "shape (125, 8), expected (8, 125)"
    for name, tensor in found.items():
        assert_metrics(tensor, expected[name], actual[name])
        assert vars(tensor).keys() == {field.name for field in dataclasses.fields(tensor)}


@pytest.mark.parametrize(("dead", "live"), [(4, 4), (4, 3), (5, 4), (5, 1), (0, 2)])
def test_dead_columns_are_left_out_of_the_median_only_where_they_are_most(dead, live):
    sizes = np.array([*range(live, 0, -1), *[0] * dead], np.float32)
    expected = np.array([sizes, 0 * sizes])
    (actual := expected.copy())[1, -1] = 1
    floor = np.median(sizes[:live] if dead > live else sizes)
    assert one(expected, actual).worst_column == pytest.approx(1 / floor)


@pytest.mark.parametrize("shape", [(5, 7), (131, 515), (3, 9003), (MAX_ROWS + 3, 6)])
@pytest.mark.parametrize(
    "types", [*itertools.product([np.float32, BFLOAT16], repeat=2), (np.float64, np.float16)]
)
def test_each_kernel_finds_the_first_of_the_largest_errors(shape, types, backend):
    expected, actual = normal(*shape).astype(types[0]), normal(*shape, seed=1).astype(types[1])
    assert_metrics(
        one(ts.asarray(expected, device=backend), ts.asarray(actual, device=backend)),
        expected,
        actual,
    )
    for place in [(shape[0] - 1, 0), (shape[0] - 2, shape[1] - 1), (1, shape[1] - 2), (1, 1)]:
        expected[place], actual[place] = 1, -20
        found = one(expected, actual)
        assert (found.max_abs_error, found.max_abs_index) == (21, place)


def test_subnormals_count_even_where_a_framework_flushes_them():
    torch = needs("torch")
    expected = np.full((2, 8), 1e-40, np.float32)
    actual = 2 * expected
    torch.set_flush_denormal(True)
    try:
        found = one(expected, actual)
    finally:
        torch.set_flush_denormal(False)
    assert (found.ok, found.rel_l2) == (False, pytest.approx(1))


@pytest.mark.parametrize("shape", [(3, 2 * MAX_COLUMNS + 7), (MAX_COLUMNS + 1,)])
def test_very_long_rows_are_exact_but_for_a_sampled_median(shape):
    expected = normal(*shape)
    actual = expected + 0.01 * normal(*shape, seed=1)
    expected[..., -1], actual[..., -1] = 0, 1
    assert_metrics(found := one(expected, actual), expected, actual, column_tolerance=0.01)
    assert found.max_abs_index == (0, shape[-1] - 1)[-len(shape) :]


def test_metrics_do_not_depend_on_the_number_of_threads():
    code = """
        import numpy as np
        from tenspan.testing import diff
        print(diff(*np.random.default_rng(0).standard_normal((2, 600, 3000), "f4")).to_dict())
    """
    assert run_python(code, TENSPAN_NUM_THREADS="1") == run_python(code, TENSPAN_NUM_THREADS="2")


def test_unaligned_memory():
    expected, actual = normal(5, 9), normal(5, 9, seed=1)
    shifted = np.frombuffer(b"\0" + actual.tobytes(), np.float32, offset=1).reshape(5, 9)
    assert_metrics(one(expected, shifted), expected, actual)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_that_leave_the_range_of_a_double(scale):
    expected, actual = normal(4, 6).astype("f8"), normal(4, 6, seed=1).astype("f8")
    assert_metrics(one(expected * scale, actual * scale), expected, actual)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_row_of_huge_mask_values_does_not_hide_a_bad_row(dtype):
    expected = normal(3, 8).astype(dtype)
    expected[0] = np.finfo(dtype).min
    actual = expected.copy()
    actual[2] *= 2
    found = one(expected, actual)
    assert (found.ok, found.worst_row, found.worst_row_index) == (False, 1, (2,))


@pytest.mark.parametrize("width", [6, 7])
def test_masked_elements_are_left_out_of_the_metrics(width):
    expected, actual = normal(5, width), normal(5, width, seed=1)
    mask = np.triu(np.ones((5, width), bool), 3)
    found = one(np.where(mask, -np.inf, expected), np.where(mask, -np.inf, actual))
    assert_metrics(found, np.where(mask, 0, expected), np.where(mask, 0, actual))
