"""The specialised CUDA kernels, which only large tensors reach: a case for each of their paths."""

import math

import numpy as np
import pytest
from oracles import (
    assert_figures,
    assert_same_bits,
    cast,
    get,
    numpy_type,
    put,
    random_patterns,
    widened,
)

import tenspan as ts
from tenspan.ops.gpu.layout import GENERAL_LIMIT
from tenspan.ops.logits import tally_logits
from tenspan.ops.tolerances import Tolerance

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


class View:
    """A key into a larger array, and an order for the axes."""

    def __init__(self, whole, key=(), axes=None):
        self.whole, self.key, self.axes = whole, key, axes or tuple(range(len(whole)))
        self.shape = self.of(np.empty(whole, bool)).shape
        assert math.prod(self.shape) > GENERAL_LIMIT

    def of(self, x):
        if isinstance(x, np.ndarray):
            return x[self.key].transpose(self.axes)
        return x._select(self.key).permute(self.axes)  # a 4-bit view may start inside a byte

    def holding(self, values):
        whole = np.zeros(self.whole, values.dtype)
        self.of(whole)[...] = values
        return self.of(put(whole, DEVICE))


def dense(*shape):
    return View(shape)


FLAT = dense(150_001)
OFFSET = View((150_009,), np.s_[3:-5])
REVERSED = View((300_002,), np.s_[::-2])
RUNS = View((40, 3, 4096), np.s_[:, 1:2])
RAGGED = View((301, 509), np.s_[:, 3:504])
SHORT_ROWS = View((50_000, 5), np.s_[:, 1:4])
TRANSPOSED = View((520, 328), axes=(1, 0))
ODD_TRANSPOSED = View((3, 259, 201), axes=(0, 2, 1))
CHANNELS_LAST = View((2, 3, 25_000), axes=(0, 2, 1))
CHANNELS_FIRST = View((2, 25_000, 3), axes=(0, 2, 1))
MANY_AXES = View((3, 3, 3, 3, 3, 3, 2100), (np.s_[:2],) * 6)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("source", "src_view", "target", "dst_view"),
    [
        ("float32", FLAT, "bfloat16", None),
        ("float32", OFFSET, "float8_e4m3fn", None),
        ("float16", FLAT, "float32", OFFSET),
        ("uint8", OFFSET, "uint8", None),
        ("float64", REVERSED, "float16", None),
        ("int64", FLAT, "float32", REVERSED),
        ("int4", OFFSET, "float64", None),
        ("float32", dense(301, 501), "float4_e2m1fn", RAGGED),
        ("int8", RAGGED, "int4", None),
        ("bfloat16", RUNS, "bfloat16", None),
        ("complex64", SHORT_ROWS, "complex128", None),
        ("int16", MANY_AXES, "int16", None),
        ("float32", TRANSPOSED, "float32", None),
        ("uint8", TRANSPOSED, "float64", None),
        ("float32", ODD_TRANSPOSED, "float16", None),
        ("uint8", CHANNELS_LAST, "uint8", None),
        ("complex128", CHANNELS_FIRST, "complex128", None),
    ],
)
def test_a_copy_writes_its_view_and_nothing_else(source, src_view, target, dst_view, rng):
    dst_view = dst_view or dense(*src_view.shape)
    values = random_patterns(source, src_view.shape, rng)
    expected = random_patterns(target, dst_view.whole, rng)
    whole = put(expected, DEVICE)
    dst_view.of(whole).copy_from(src_view.holding(values))
    dst_view.of(expected)[...] = values if source == target else cast(values, target)
    assert_same_bits(get(whole), expected)


@pytest.mark.parametrize(
    ("name", "view"), [("int16", OFFSET), ("uint4", RAGGED), ("float64", REVERSED)]
)
def test_a_fill_writes_its_view_and_nothing_else(name, view, rng):
    expected = random_patterns(name, view.whole, rng)
    whole = put(expected, DEVICE)
    view.of(whole).fill(5)
    view.of(expected)[...] = 5
    assert_same_bits(get(whole), expected)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, 1.5, -0.3])
def test_powers_round_once(exponent, rng):
    values = rng.uniform(0, 100, OFFSET.shape).astype(numpy_type("bfloat16"))
    expected = cast(widened(values) ** exponent, "bfloat16")
    assert_same_bits(get(OFFSET.holding(values) ** exponent), expected)


def test_float64_powers_are_exact_where_they_can_be():
    roots = np.arange(1.0, 1500)
    assert_same_bits(get(put(roots * roots, DEVICE) ** 2.5), (roots * roots) ** 2 * roots)


@pytest.mark.parametrize(
    ("names", "actual_view", "expected_view"),
    [
        (("float32", "float32"), FLAT, FLAT),
        (("bfloat16", "float32"), OFFSET, FLAT),
        (("float16", "float16"), RAGGED, RAGGED),
        (("float32", "float32"), TRANSPOSED, TRANSPOSED),
        (("float8_e5m2", "float64"), TRANSPOSED, dense(328, 520)),
        (("complex64", "complex64"), SHORT_ROWS, SHORT_ROWS),
    ],
)
def test_every_figure_of_a_comparison(names, actual_view, expected_view, rng):
    shape = actual_view.shape
    reference = rng.normal(size=shape)
    noisy = reference + rng.normal(size=shape) / 200
    spoiled = np.where(rng.random(shape) < 0.01, rng.choice([np.nan, np.inf, 0], shape), noisy)
    steps = np.round(reference * 2)
    for pair in [(noisy, reference), (spoiled, reference), (steps + (steps > 1), steps)]:
        actual, expected = (x.astype(numpy_type(name)) for x, name in zip(pair, names, strict=True))
        tensors = actual_view.holding(actual), expected_view.holding(expected)
        assert_figures(ts.compare(*tensors, atol=0.01, rtol=1e-3), actual, expected)


def test_large_integers_are_compared_exactly(rng):
    expected = rng.integers(2**62, 2**63 - 2, FLAT.shape)
    gaps = rng.integers(0, 3, FLAT.shape)
    actual = (expected + gaps).astype(np.uint64)
    result = ts.compare(put(actual, DEVICE), put(expected, DEVICE), atol=1)
    assert (result.mismatches, result.max_abs_error) == ((gaps == 2).sum(), 2)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("bfloat16", (64, 4096)),
        ("bfloat16", (1, 1 << 19)),
        ("float32", (5, 50_257)),
        ("float32", (20_000, 7)),
        ("float64", (3, 50_257)),
    ],
)
@pytest.mark.parametrize(("noise", "masked"), [(1e-4, 0), (0.1, 0.5), (3, 0)])
def test_every_figure_of_a_row_of_logits(name, shape, noise, masked, rng):
    reference = rng.normal(-50, 4, shape)
    live = rng.random(shape) >= masked
    live[:, -1] = True
    actual, expected = (
        np.where(live, x, -np.inf).astype(numpy_type(name))
        for x in (reference + rng.normal(2, noise, shape), reference)
    )
    tensors = put(actual, DEVICE), put(expected, DEVICE)
    assert_figures(ts.compare_logits(*tensors, atol=2, rtol=0), actual, expected)

    _, rows = tally_logits(*tensors, Tolerance(2, 0), None)
    a, e = widened(actual), widened(expected)
    log_q, log_p = (np.where(live, log_softmax(x), 0) for x in (a, e))
    kl = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    np.testing.assert_allclose(rows["kl"], kl, rtol=1e-5, atol=1e-7)
    np.testing.assert_array_equal(rows["actual_top"], a.argmax(-1))
    np.testing.assert_array_equal(rows["expected_top"], e.argmax(-1))
    a, e = (np.where(live, x - x.mean(-1, keepdims=True, where=live), 0) for x in (a, e))
    np.testing.assert_allclose(rows["covariance"], (a * e).sum(-1), rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(rows["variance"], (e * e).sum(-1), rtol=1e-8, atol=1e-8)
