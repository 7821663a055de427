"""The specialised CUDA kernels, which only large tensors reach: a case for each of their paths."""

import math

import numpy as np
import pytest

import tenspan as ts
from tenspan.ops.comparison.logits import tally_logits
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.gpu.kernels import PLANS_KEPT
from tenspan.ops.gpu.layout import GENERAL_LIMIT
from tenspan.ops.gpu.logits import ROWS_AT_ONCE
from tests.support.oracles import (
    assert_metrics,
    assert_same_bits,
    cast,
    every_pattern,
    get,
    numpy_type,
    put,
    random_patterns,
    widened,
)
from tests.support.powers import MAX_ULPS, assert_rounded_once, float64_pow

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
    result = get(OFFSET.holding(values) ** exponent)
    assert_rounded_once(result, float64_pow(values, exponent), DEVICE, exponent)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_powers_of_any_bit_pattern_round_once(name, rng):
    if name == "float32":
        few_bits = rng.integers(-4097, 4097, 50_000) / 64  # whose powers can be ties
        parts = random_patterns(name, 100_000, rng), rng.normal(size=100_000), few_bits
        values = np.concatenate([*parts, [0, -0.0, np.inf, -np.inf]], dtype=name)
    else:
        values = np.tile(every_pattern(name), 3)
    t, wide = put(values, DEVICE), widened(values)
    wide[np.isnan(wide)] = np.nan  # to the C library, a signalling NaN to the power 0 is not 1
    for exponent in (2, 3, -1, 0.5, 0, 1, 4, 5, -3, 2.5, -0.3, 1e-3, 700.1, 1e9, np.inf, np.nan):
        assert_rounded_once(get(t**exponent), float64_pow(wide, exponent), DEVICE, exponent)


def test_float64_powers_are_close_over_the_whole_range(rng):
    for exponent in (0.37, -1.9, 2001.5):
        results = np.exp(rng.uniform(-745, 709, FLAT.shape) * min(abs(exponent), 1))
        values = results ** (1 / exponent)
        exact = (values.astype(np.longdouble) ** np.longdouble(exponent)).astype(float)
        np.testing.assert_array_max_ulp(
            get(put(values, DEVICE) ** exponent), exact, MAX_ULPS[DEVICE]
        )


@pytest.mark.parametrize("exponent", [2, 3, 5])
def test_integer_powers_wrap(exponent, rng):
    values = random_patterns("int32", FLAT.shape, rng)
    assert_same_bits(get(put(values, DEVICE) ** exponent), values**exponent)


def test_float64_integer_powers_are_exact_where_they_can_be():
    bases = np.resize(np.arange(-1499, 1500), FLAT.shape)
    assert_same_bits(get(put(bases.astype(float), DEVICE) ** 5), (bases**5).astype(float))


@pytest.mark.parametrize(
    ("names", "actual_view", "expected_view"),
    [
        (("float32", "float32"), FLAT, FLAT),
        (("bfloat16", "float32"), OFFSET, FLAT),
        (("float16", "float16"), RAGGED, RAGGED),
        (("float32", "float32"), TRANSPOSED, TRANSPOSED),
        (("float8_e5m2", "float64"), TRANSPOSED, dense(328, 520)),
        (("float32", "bfloat16"), dense(3, 201, 259), ODD_TRANSPOSED),
        (("complex64", "complex64"), SHORT_ROWS, SHORT_ROWS),
    ],
)
def test_every_metric_of_a_comparison(names, actual_view, expected_view, rng):
    shape = actual_view.shape
    reference = rng.normal(size=shape)
    noisy = reference + rng.normal(size=shape) / 200
    spoiled = np.where(rng.random(shape) < 0.01, rng.choice([np.nan, np.inf, 0], shape), noisy)
    steps = np.round(reference * 2)
    for pair in [(noisy, reference), (spoiled, reference), (steps + (steps > 1), steps)]:
        actual, expected = (x.astype(numpy_type(name)) for x, name in zip(pair, names, strict=True))
        tensors = actual_view.holding(actual), expected_view.holding(expected)
        assert_metrics(ts.compare(*tensors, atol=0.01, rtol=1e-3), actual, expected)


@pytest.mark.parametrize("view", [FLAT, TRANSPOSED])
@pytest.mark.parametrize(
    ("atol", "rtol"), [(0, 0), (0.125, 0), (0, 0.125), (np.inf, 0), (0, np.inf), (1e-300, 1e300)]
)
def test_errors_at_the_bound_and_ones_that_keep_rising(view, atol, rtol, rng):
    expected = (rng.integers(-16, 17, view.shape) / 8).astype("f4")
    ties = expected + rng.integers(-1, 2, view.shape).astype("f4") / 8
    rising = expected + np.linspace(0, 1, expected.size, dtype="f4").reshape(view.shape)
    for actual in (expected, ties, rising, np.where(ties > 1, np.nan, ties)):
        result = ts.compare(view.holding(actual), view.holding(expected), atol=atol, rtol=rtol)
        if rtol < np.inf:
            assert_metrics(result, actual, expected)
        else:  # which allows nothing where the reference is 0
            fails = (expected == 0) & (actual != 0) | np.isnan(actual)
            assert result.mismatches == fails.sum()


@pytest.mark.parametrize("scale", [1e-42, 1e-20, 1, 1e38])
@pytest.mark.parametrize(("atol", "rtol"), [(0.01, 0), (0, 0.003), (0.01, 0.003), (-0.0, -0.0)])
def test_verdicts_too_close_for_float32_are_those_of_float64(scale, atol, rtol, rng):
    expected = (rng.uniform(-1, 1, FLAT.shape) ** 9 * scale).astype("f4")
    bound = atol * scale + rtol * np.abs(widened(expected))
    actual = (expected + rng.choice([-1, 1], FLAT.shape) * bound).astype("f4")
    actual[::50_000], expected[::50_000] = 3 * scale, -3 * scale
    for part in (np.s_[:], np.s_[1:]):
        pair = actual[part].copy(), expected[part].copy()
        result = ts.compare(*(put(x, DEVICE) for x in pair), atol=atol * scale, rtol=rtol)
        assert_metrics(result, *pair)
        actual[::50_000] = expected[::50_000] = 0


def test_plans_tell_layouts_apart_and_are_bounded(rng):
    values = rng.normal(size=3000).astype("f4")
    t = put(values, DEVICE)
    for length in range(1, PLANS_KEPT + 20):
        key = np.s_[length % 7 :: 1 + length % 2]
        assert_same_bits(get(t[key][:length].astype("float64")), widened(values[key][:length]))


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
def test_every_metric_of_a_row_of_logits(name, shape, noise, masked, rng):
    reference = rng.normal(-50, 4, shape)
    live = rng.random(shape) >= masked
    live[:, -1] = True
    actual, expected = (
        np.where(live, x, -np.inf).astype(numpy_type(name))
        for x in (reference + rng.normal(2, noise, shape), reference)
    )
    tensors = put(actual, DEVICE), put(expected, DEVICE)
    assert_metrics(ts.compare_logits(*tensors, atol=2, rtol=0), actual, expected)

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


@pytest.mark.parametrize(("name", "columns"), [("bfloat16", 8192), ("float32", 5003)])
def test_rare_faults_among_ordinary_logits(name, columns, rng):
    reference = rng.normal(0, 3, (48, columns))
    reference[::2] += np.linspace(0, 40, columns)  # so that the peak keeps rising
    reference[1::8, :2000] = -1e9
    a, e = reference + rng.normal(0, 0.02, reference.shape), reference
    for row in range(0, 48, 3):
        for column in rng.integers(0, columns, 2):
            a[row, column], e[row, column] = rng.choice([-np.inf, -np.inf, np.inf, np.nan, 1], 2)
    actual, expected = (x.astype(numpy_type(name)) for x in (a, e))
    result = ts.compare_logits(put(actual, DEVICE), put(expected, DEVICE))
    assert_metrics(result, actual, expected)

    _, rows = tally_logits(put(actual, DEVICE), put(expected, DEVICE), Tolerance(0.02, 0), None)
    a, e = widened(actual), widened(expected)
    invalid, one_sided = ~((a < np.inf) & (e < np.inf)), (a == -np.inf) != (e == -np.inf)
    np.testing.assert_array_equal(rows["invalid"], invalid.sum(-1))
    np.testing.assert_array_equal(rows["masked_one_side"], one_sided.sum(-1))
    np.testing.assert_array_equal(rows["mismatches"], (~np.isclose(a, e, 0, 0.02)).sum(-1))
    np.testing.assert_array_equal(rows["actual_top"], np.nanargmax(a, -1))
    plain = np.isfinite(a).all(-1) & np.isfinite(e).all(-1)
    log_q, log_p = log_softmax(a[plain]), log_softmax(e[plain])
    kl = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    np.testing.assert_allclose(rows["kl"][plain], kl, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("actual_scale", "expected_scale"), [(1, 1), (1e-30, 1), (1e-30, 1e-30), (1e30, 1e30), (0, 1)]
)
def test_bfloat16_sums_survive_any_magnitude(actual_scale, expected_scale, rng):
    reference = rng.normal(0, 3, (40, 4096))
    actual = cast(reference * actual_scale, "bfloat16")
    expected = cast(reference * expected_scale, "bfloat16")
    actual[7, 100], expected[7, 100] = 1e-35, 3e-35  # the only error, if the scales agree
    result = ts.compare_logits(put(actual, DEVICE), put(expected, DEVICE))
    assert_metrics(result, actual, expected)
    a, e = (x - x.mean(-1, keepdims=True) for x in map(widened, (actual, expected)))
    _, rows = tally_logits(put(actual, DEVICE), put(expected, DEVICE), Tolerance(0, 0), None)
    np.testing.assert_allclose(rows["covariance"], (a * e).sum(-1), rtol=1e-7)
    np.testing.assert_allclose(rows["variance"], (e * e).sum(-1), rtol=1e-7)


@pytest.mark.parametrize("leading", [(2 * ROWS_AT_ONCE + 5,), (3, 30_001), (2, ROWS_AT_ONCE + 1)])
def test_many_rows_are_taken_a_run_at_a_time(leading, rng):
    expected = rng.normal(0, 3, (*leading, 3)).astype("f4")
    actual = expected + rng.normal(0, 0.0023, expected.shape).astype("f4")
    actual.reshape(-1)[-2] += 1
    result = ts.compare_logits(put(actual, DEVICE), put(expected, DEVICE), rtol=0)
    assert_metrics(result, actual, expected)
    log_q, log_p = log_softmax(widened(actual)), log_softmax(widened(expected))
    kl = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    np.testing.assert_allclose(result.kl, kl, rtol=1e-5, atol=1e-7)
    np.testing.assert_array_equal(result.top1_equal, actual.argmax(-1) == expected.argmax(-1))

    _, rows = tally_logits(put(actual, DEVICE), put(expected, DEVICE), Tolerance(0, 0), None)
    np.testing.assert_array_equal(rows["kl"], result.kl.ravel())
    np.testing.assert_array_equal(rows["mismatches"], (actual != expected).sum(-1).ravel())


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_a_close_run_has_an_accurate_kl(name, rng):
    reference = rng.normal(0, 3, (24, 8192))
    noise = np.logspace(-4, -1, 24)[:, None] * rng.normal(size=reference.shape)
    shifts = rng.choice([0, 0.05, -0.09], (24, 1))
    actual, expected = cast(reference + noise + shifts, name), cast(reference, name)
    result = ts.compare_logits(put(actual, DEVICE), put(expected, DEVICE))
    assert_metrics(result, actual, expected)
    log_q, log_p = log_softmax(widened(actual)), log_softmax(widened(expected))
    assert np.abs(result.kl - (np.exp(log_p) * (log_p - log_q)).sum(-1)).max() < 1e-7
