"""`compare_logits` against a plain softmax in float64."""

import json
import re
import threading

import numpy as np
import pytest

import tenspan as ts
from tenspan.ops.comparison.logits import tally_logits
from tenspan.ops.comparison.tolerances import Tolerance
from tests.support.common import ROOT
from tests.support.oracles import assert_metrics, cast, misaligned, put, scattered, widened

GOLDENS = ROOT / "tests/data/goldens"
MASK = -np.inf


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl_divergence(actual, expected):
    with np.errstate(all="ignore"):
        log_q, log_p = log_softmax(actual), log_softmax(expected)
        terms = np.where(log_q == MASK, np.inf, np.exp(log_p) * (log_p - log_q))
    return np.where(log_p == MASK, 0 * log_q.max(-1, keepdims=True), terms).sum(-1)


def assert_rows(result, actual, expected):
    assert_metrics(result, actual, expected)
    a, e = widened(actual).astype(float), widened(expected).astype(float)
    kl = kl_divergence(a, e)
    assert result.kl.shape == result.top1_equal.shape == a.shape[:-1]
    np.testing.assert_allclose(result.kl, kl, rtol=1e-5, atol=1e-7)
    same_top = (a.argmax(-1) == e.argmax(-1)) & ~np.isnan(kl)
    np.testing.assert_array_equal(result.top1_equal, same_top, strict=True)


def check(actual, expected, device, **options):
    actual, expected = np.asarray(actual), np.asarray(expected)
    result = ts.compare_logits(put(actual, device), put(expected, device), **options)
    assert_rows(result, actual, expected)
    return result


def checked_rows(actual, expected, device, atol=0.01):
    """Every metric of each row, as `verify` gets them."""
    check(actual, expected, device, atol=atol, rtol=0)
    return tally_logits(put(actual, device), put(expected, device), Tolerance(atol, 0), None)[1]


def noisy_logits(shape, noise, seed=0):
    rng = np.random.default_rng(seed)
    expected = 4 * rng.normal(size=shape) - 60
    return (expected + noise * rng.normal(size=shape)).astype("f4"), expected.astype("f4")


@pytest.mark.parametrize(
    "shape", [(1,), (9,), (200_003,), (7000, 3), (999, 17), (2, 3, 512), (40, 1001), (3, 50_257)]
)
@pytest.mark.parametrize("noise", [1e-4, 2])
def test_any_rows(backend, shape, noise):
    check(*noisy_logits(shape, noise), backend)


@pytest.mark.parametrize(
    "names",
    [
        ("bfloat16", "float32"),
        ("float16", "float16"),
        ("float8_e4m3fn", "float64"),
        ("int8", "int64"),
    ],
)
def test_any_dtypes_and_ties_for_the_top(backend, names):
    check(*map(cast, noisy_logits((30, 3000), 0.1), names), backend)


def test_any_strides(backend):
    rng = np.random.default_rng(1)
    actual, expected = noisy_logits((3, 4, 700), 0.01)
    for _ in range(4):
        result = ts.compare_logits(scattered(actual, backend, rng), misaligned(expected, backend))
        assert_rows(result, actual, expected)


def test_kl_is_accurate_near_zero(backend):
    actual, expected = noisy_logits((8, 30_000), 1e-3)
    exact = kl_divergence(actual.astype(np.longdouble), expected.astype(np.longdouble))
    assert exact.min() > 2e-8
    assert np.abs(check(actual, expected, backend).kl - exact).max() < 1e-7
    assert check(expected, expected, backend).kl.max() < 1e-7


@pytest.mark.parametrize("spread", [0, 3, 40])
@pytest.mark.parametrize("shift", [0, 17.3, 1e4])
def test_a_shift_leaves_a_small_kl_accurate(backend, spread, shift):
    rng = np.random.default_rng(4)
    expected = spread * rng.normal(size=(6, 1500))
    actual = expected + shift + np.logspace(-4, -1.5, 6)[:, None] * rng.normal(size=expected.shape)
    actual, expected = actual.astype("f4"), expected.astype("f4")
    exact = kl_divergence(actual.astype(np.longdouble), expected.astype(np.longdouble))
    assert np.abs(check(actual, expected, backend).kl - exact).max() < 1e-7


@pytest.mark.parametrize("depth", [0, 10, 35, 69, 75, 120])
def test_one_token_moved_by_any_distance(backend, depth):
    moves = np.outer([1, -1], [0.01, 0.3, 0.4, 1, 5, 20, 39, 41, 70, 90, 200, 1e30]).ravel()
    expected = np.zeros((len(moves), 700), "f4")
    expected[:, 300] = -depth
    actual = expected.copy()
    actual[:, 300] += moves
    check(actual, expected, backend)


@pytest.mark.parametrize("columns", [127, 128, 129, 143, 513, 577])
def test_the_top_token_in_every_column(backend, columns):
    actual, expected = noisy_logits((columns, columns), 0.1)
    np.fill_diagonal(expected, -40)
    np.fill_diagonal(actual[::-1], -41)
    rows = checked_rows(actual, expected, backend)
    np.testing.assert_array_equal(rows["expected_top"], expected.argmax(-1))
    np.testing.assert_array_equal(rows["actual_top"], actual.argmax(-1))
    a, e = (x - x.mean(-1, keepdims=True, dtype=float) for x in (actual, expected))
    np.testing.assert_allclose(rows["covariance"], (a * e).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(rows["variance"], (e * e).sum(-1), rtol=1e-5)


def test_logits_at_the_ends_of_float32(backend):
    expected = noisy_logits((3, 1000), 0)[0]
    expected[0, ::5] = -1e20  # whose square float32 cannot hold
    expected[1, ::5] = np.finfo("f4").min
    expected[2] *= 1e30
    rows = checked_rows(expected, expected, backend)
    variance = 1000 * expected.var(-1, dtype=float)
    np.testing.assert_allclose(rows["variance"], variance, rtol=1e-5)


def test_the_same_metrics_on_any_number_of_threads(backend):
    actual, expected = noisy_logits((25, 50_257), 0.3)
    threads = ts.get_num_threads()
    shared = check(actual, expected, backend)
    ts.set_num_threads(1)
    try:
        alone = ts.compare_logits(put(actual, backend), put(expected, backend))
    finally:
        ts.set_num_threads(threads)
    assert alone._rows.tobytes() == shared._rows.tobytes()
    assert alone.to_dict() == shared.to_dict()


def test_kl_ignores_a_shift_and_takes_p_from_expected(backend):
    logits = np.random.default_rng(2).integers(-64, 64, 5000) / 8
    assert check(logits + 2.0**20, logits, backend).kl < 1e-7
    p, q = np.array([0.9, 0.1]), np.array([0.5, 0.5])
    assert check(np.log(q), np.log(p), backend).kl == pytest.approx((p * np.log(p / q)).sum())


@pytest.mark.parametrize("mask", [MASK, -1e9, np.finfo("f4").min])
def test_tokens_masked_on_both_sides_add_nothing(backend, mask):
    actual, expected = noisy_logits((4, 20_000), 1e-3)
    masked = np.random.default_rng(3).random(actual.shape) < [[0.001], [0.5], [0], [0]]
    masked[2, :-3] = masked[3, 5:] = True
    actual[masked] = expected[masked] = mask
    assert check(actual, expected, backend, max_kl=1e-5)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize("noise", [1e-3, 0.5])
def test_every_metric_of_rows_masked_on_both_sides(backend, name, noise):
    actual, expected = noisy_logits((5, 9001), noise)
    masked = np.random.default_rng(5).random(actual.shape) < [[0.01], [0.5], [0.999], [0], [0]]
    masked[3, 700:5000] = masked[4, -70:] = True
    actual[masked] = expected[masked] = MASK
    actual, expected = cast(actual, name), cast(expected, name)
    rows = checked_rows(actual, expected, backend, atol=5)
    for row, a, e, gone in zip(rows, widened(actual), widened(expected), masked, strict=True):
        moments = np.cov(a[~gone], e[~gone], bias=True)[1] * (~gone).sum()
        np.testing.assert_allclose([row["covariance"], row["variance"]], moments, rtol=1e-5)
        assert (row["actual_top"], row["expected_top"]) == (a.argmax(), e.argmax())


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [MASK, np.inf, np.nan])
def test_one_stray_value_among_masked_tokens(backend, side, value):
    pair = noisy_logits((2, 6000), 1e-3)
    pair[0][:, ::3] = pair[1][:, ::3] = MASK
    pair[side][1, 4000] = value
    assert not check(*pair, backend, max_kl=1)


def test_rows_that_span_rounds_of_tasks():
    actual, expected = noisy_logits(2**22 + 5, 0.1)
    result = ts.compare_logits(*(np.broadcast_to(x, (65, x.size)) for x in (actual, expected)))
    kl = kl_divergence(actual.astype(float), expected.astype(float))
    np.testing.assert_allclose(result.kl, np.full(65, kl), rtol=1e-5)
    assert (
        result.mismatches
        == 65 * (~np.isclose(widened(actual), widened(expected), 1e-3, 1e-2)).sum()
    )


def test_a_writer_that_removes_the_maximum_does_not_lead_the_search_out_of_the_row():
    actual, expected = np.zeros((2, 2048, 512), "f4")
    done = threading.Event()

    def write():
        while not done.is_set():
            np.subtract(actual, 1, out=actual)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(100):
            assert ts.compare_logits(actual, expected)._rows["actual_top"].max() < 512
    finally:
        done.set()
        writer.join()


def test_logits_at_the_ends_of_float64(backend):
    low = np.finfo(float).min
    actual, expected = np.tile([[1.0, 2, low], [1, 3, low]], 400), np.tile([1.0, 2, low], (2, 400))
    result = ts.compare_logits(put(actual, backend), put(expected, backend))
    np.testing.assert_allclose(result.kl, kl_divergence(actual, expected), atol=1e-7)


@pytest.mark.parametrize("columns", [5, 20_000])
def test_a_token_masked_on_one_side_fails_any_max_kl(backend, columns):
    logits = noisy_logits((2, columns), 0)[0]
    logits[1, -2] = -5000  # so unlikely that its probability underflows
    masked = logits.copy()
    masked[1, -2] = MASK
    lost = check(masked, logits, backend, max_kl=np.inf)
    leaked = check(logits, masked, backend, max_kl=np.inf)
    assert (lost.kl[1], leaked.kl[1]) == (np.inf, pytest.approx(0, abs=1e-7))
    assert not lost
    assert not leaked
    assert "masked on one side only: 1" in str(leaked)


@pytest.mark.parametrize("columns", [5, 20_000])
@pytest.mark.parametrize("sides", [[0], [1], [0, 1]])
@pytest.mark.parametrize(
    ("where", "value"), [(3, np.nan), (3, np.inf), (slice(None), MASK), (slice(None), np.nan)]
)
def test_a_row_that_is_no_distribution_fails(backend, columns, sides, where, value):
    pair = noisy_logits((3, columns), 0)
    for side in sides:
        pair[side][1, where] = value
    result = check(*pair, backend, max_kl=np.inf)
    assert np.isnan(result.kl).tolist() == [False, True, False]
    assert not result
    assert "1 of 3 rows" in str(result)
    assert "and so no KL: 1" in str(result)


def test_max_kl_replaces_the_elementwise_verdict(backend):
    expected = noisy_logits((6, 2000), 0)[0]
    rounded = cast(expected, "bfloat16")
    plain = check(rounded, expected, backend)
    assert (plain.ok, plain.atol, plain.rtol) == (False, 1e-2, 1e-3)
    assert check(rounded, expected, backend, max_kl=plain.kl.max() * 1.01)
    assert not check(rounded, expected, backend, max_kl=plain.kl.max() * 0.99, atol=100)


def test_padding_is_ignored(backend):
    actual, expected = noisy_logits((2, 3, 1000), 0.02)
    padded = [
        put(np.pad(x, [(0, 0), (0, 0), (0, extra)], constant_values=np.nan), backend)
        for x, extra in [(actual, 24), (expected, 1)]
    ]
    assert_rows(ts.compare_logits(*padded, vocab_size=1000), actual, expected)
    with pytest.raises(ValueError, match=r"1024.*1001.*vocab_size="):
        ts.compare_logits(*padded)


@pytest.mark.parametrize("shape", [(5, 13), (3, 30_000)])
def test_the_metrics_for_a_scale_fit(backend, shape):
    actual, expected = noisy_logits(shape, 0.01)
    actual = 1.05 * actual + 3
    actual[1, ::3] = expected[1, 1::4] = MASK
    rows = checked_rows(actual, expected, backend, atol=0.5)
    for row, a, e in zip(rows, widened(actual), widened(expected), strict=True):
        live = np.isfinite(a) & np.isfinite(e)
        a_centred, e_centred = a[live] - a[live].mean(), e[live] - e[live].mean()
        assert row["covariance"] == pytest.approx(a_centred @ e_centred, rel=1e-5)
        assert row["variance"] == pytest.approx(e_centred @ e_centred, rel=1e-5)
        assert (row["actual_max"], row["expected_max"]) == (a.max(), e.max())
        assert (row["actual_top"], row["expected_top"]) == (a.argmax(), e.argmax())
        assert row["masked_one_side"] == ((a == MASK) != (e == MASK)).sum()
        assert row["mismatches"] == (~np.isclose(a, e, atol=0.5, rtol=0)).sum()


def test_real_logits(backend):
    golden, batched, faulty = (
        np.load(GOLDENS / run / "logits_generation.npy") for run in ("fp32", "batched", "bug_mask")
    )
    assert check(batched, golden, backend)
    assert check(batched, golden, backend, max_kl=1e-5)
    assert not check(faulty, golden, backend)
    assert not check(faulty, golden, backend, max_kl=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "pinned")])
@pytest.mark.parametrize("shape", [(2, 50, 50_257), (2, 2**21 + 5)])
def test_two_devices(devices, shape):
    actual, expected = noisy_logits(shape, 0.02)
    assert_rows(ts.compare_logits(*map(put, (actual, expected), devices)), actual, expected)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_no_logits_fail(shape):
    result = ts.compare_logits(np.zeros(shape), np.zeros(shape), max_kl=1)
    assert (result.ok, result.count, result.kl.shape) == (False, 0, shape[:1])
    assert "nothing to compare" in str(result)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((), ()), {}, "last axis"),
        (((2, 5), (3, 5)), {"vocab_size": 5}, "(2, 5) with shape (3, 5)"),
        (((2, 8), (2, 5)), {"vocab_size": 6}, "vocab_size=6 does not fit expected"),
        (((5,), (5,)), {"vocab_size": 0}, "vocab_size=0"),
        (((5,), (5,)), {"vocab_size": -1}, "vocab_size=-1"),
        (((5,), (5,)), {"max_kl": -1}, "max_kl is -1"),
        (((5,), (5,)), {"max_kl": np.nan}, "max_kl is nan"),
        (((5, 1), (5, 1)), {"max_kl": 1}, "one token a row"),
        (((5,), (5,)), {"rtol": -1}, "rtol is -1"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ts.compare_logits(*map(np.zeros, shapes), **options)


def test_complex_logits_are_refused():
    with pytest.raises(TypeError, match="expected is complex64"):
        ts.compare_logits(np.zeros(3), np.zeros(3, np.complex64))


def test_the_report_names_the_worst_row():
    result = ts.compare_logits([[0.0, 1], [MASK, 1], [1, 0]], [[0.0, 1]] * 3)
    assert "max inf in row (1,)" in str(result)
    assert "same top token in 2 of 3 rows" in str(result)
    metrics = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert metrics["kl"] == [0, None, pytest.approx(np.tanh(0.5))]
    assert metrics["top1_equal"] == [True, True, False]
