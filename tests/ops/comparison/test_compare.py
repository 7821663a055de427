"""`compare` finds what float64 and exact integers find."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import tenspan as ts
from tenspan.ops.comparison.elements import tally_elements
from tenspan.ops.comparison.report import Comparison
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.tally import merge
from tests.support.oracles import (
    DTYPES,
    assert_metrics,
    cast,
    integer_range,
    misaligned,
    put,
    random_patterns,
    scattered,
)

SPECIAL = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan]


def noisy_pair(shape, rng, dtype=np.float32, noise=1e-3):
    expected = rng.normal(size=shape)
    return (expected + noise * rng.normal(size=shape)).astype(dtype), expected.astype(dtype)


def check(actual, expected, device, **options):
    result = ts.compare(put(actual, device), put(expected, device), **options)
    assert_metrics(result, actual, expected, options.get("equal_nan", False))
    assert result.ok == bool(result) == (result.mismatches == 0)
    return result


@pytest.mark.parametrize("name", DTYPES)
def test_any_two_dtypes(backend, name):
    actual, expected = (4 * x for x in noisy_pair((7, 83), np.random.default_rng(0), float, 0.05))
    for other in DTYPES:
        check(cast(actual, name), cast(expected, other), backend, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("name", ["float8_e5m2", "float16", "bfloat16", "float32", "int32"])
def test_random_bit_patterns(backend, name):
    actual, expected = random_patterns(name, (2, 5000), np.random.default_rng(1))
    check(actual, expected, backend, atol=1, rtol=2)


@pytest.mark.parametrize("size", [*range(1, 19), 511, 512, 513, 2049, 70_001, 300_007])
def test_any_length(backend, size):
    actual, expected = noisy_pair(size, np.random.default_rng(size))
    actual[-1] += 1
    assert check(actual, expected, backend, atol=4e-3).max_abs_index == (size - 1,)


@pytest.mark.parametrize("shape", [(301,), (150, 333), (3, 9000), (9000, 3), (5, 6, 7, 40)])
@pytest.mark.parametrize("name", ["float32", "int4", "float64"])
def test_any_strides_report_indices_in_row_major_order(backend, shape, name):
    rng = np.random.default_rng(2)
    for share in (0, 0.001, 0.02, 1):
        expected = rng.integers(-7, 7, shape)
        actual = expected + (rng.random(shape) < share)  # every error ties for the largest
        actual, expected = cast(actual, name), cast(expected, name)
        result = ts.compare(scattered(actual, backend, rng), scattered(expected, backend, rng))
        assert_metrics(result, actual, expected)


def test_transposed_broadcast_and_misaligned_tensors(backend):
    actual, expected = noisy_pair((300, 500), np.random.default_rng(3))
    transposed = put(actual.T.copy(), backend).permute(1, 0)
    result = ts.compare(transposed, misaligned(expected, backend), atol=3.5e-3)
    assert_metrics(result, actual, expected)
    result = ts.compare(transposed, put(expected[0], backend).broadcast_to((300, 500)), atol=5)
    assert_metrics(result, actual, np.broadcast_to(expected[0], (300, 500)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_verdict_at_the_very_bound_is_that_of_float64(backend, dtype):
    expected = np.random.default_rng(4).normal(size=20_000).astype(dtype)
    atol, rtol = 1e-3 / 3, 0.7
    edge = expected - np.sign(expected) * (atol + rtol * np.abs(expected.astype(float)))
    edge = edge.astype(dtype)
    counts = {
        check(actual, expected, backend, atol=atol, rtol=rtol).mismatches
        for actual in (np.nextafter(edge, -np.inf), edge, np.nextafter(edge, np.inf))
    }
    assert 0 < min(counts) <= max(counts) < expected.size


@pytest.mark.parametrize("rtol", [0, 1e-4, 0.3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_passing_atol_passes_and_little_less_does_not(backend, dtype, rtol):
    rng = np.random.default_rng(5)
    for _ in range(30):
        actual, expected = (put(x, backend) for x in noisy_pair(40, rng, dtype, noise=1))
        found = ts.compare(actual, expected, rtol=rtol)
        assert ts.compare(actual, expected, atol=found.passing_atol, rtol=rtol)
        less = found.passing_atol - 1.1e-6 * found.max_abs_error
        assert not ts.compare(actual, expected, atol=less, rtol=rtol)


@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nans_and_infinities(backend, dtype, equal_nan):
    for a, e in itertools.product(SPECIAL, repeat=2):
        check(np.array([a], dtype), np.array([e], dtype), backend, atol=0.5, equal_nan=equal_nan)
    rng = np.random.default_rng(6)
    actual, expected = noisy_pair(9000, rng, dtype)
    for start in (0, 1500, 4000, 8964):
        actual[start : start + 36] = np.repeat(SPECIAL, 6)
        expected[start : start + 36] = np.tile(SPECIAL, 6)
    check(actual, expected, backend, atol=2e-3, rtol=1e-3, equal_nan=equal_nan)


def test_no_tolerance_excuses_an_infinity(backend):
    actual, expected = np.array([np.inf, 1, -np.inf, 5]), np.array([1, np.inf, np.inf, 1e300])
    assert check(actual, expected, backend, atol=np.inf, rtol=1).mismatches == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.complex64])
@pytest.mark.parametrize("compare", [ts.compare, ts.compare_logits])
def test_an_infinite_rtol_adds_nothing_at_a_zero_reference(backend, dtype, compare):
    if compare is ts.compare_logits and dtype is np.complex64:
        dtype = np.float16
    actual, expected = (
        put(np.tile(x, 300).astype(dtype), backend) for x in ([0, 2, 900], [0, 0, 1])
    )
    result = compare(actual, expected, atol=1, rtol=np.inf)
    assert (result.mismatches, result.first_mismatches[0], result.rtol) == (300, (1,), np.inf)
    assert result.passing_atol == pytest.approx(2)
    assert compare(actual, expected, atol=result.passing_atol, rtol=np.inf)


@pytest.mark.parametrize("equal_nan", [False, True])
def test_complex_numbers(backend, equal_nan):
    numbers = np.array(list(itertools.product(SPECIAL[1:], repeat=2))).view(complex).ravel()
    actual, expected = np.repeat(numbers, numbers.size), np.tile(numbers, numbers.size)
    check(actual, expected, backend, atol=1.2, equal_nan=equal_nan)
    assert check(np.array([3 + 4j]), np.zeros(1), backend, atol=5)
    assert not check(np.array([3 + 4j]), np.zeros(1), backend, atol=4.999)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(t, s) for t in ("float64", "complex128") for s in (1e200, 1e-200)]
    + [("float32", 1e30), ("float32", 1e-30)],
)
def test_norms_survive_extreme_magnitudes(backend, dtype, scale):
    actual, expected = noisy_pair(3000, np.random.default_rng(7), float, 0.1)
    actual, expected = ((x * scale).astype(dtype) for x in (actual, expected))
    assert 0.09 < check(actual, expected, backend, rtol=0.5).rel_l2 < 0.11


def test_integers_never_go_through_a_float(backend):
    result = ts.compare(put([2**60 + 10], backend), put([2**60], backend), atol=1, rtol=0)
    assert (result.ok, result.max_abs_error) == (False, 10)


@pytest.mark.parametrize("names", list(itertools.product(["int64", "uint64", "int8"], repeat=2)))
def test_integers_against_exact_arithmetic(backend, names):
    def values(name):
        low, high = integer_range(name)
        edges = [0, 1, 100, 2**53, 2**53 + 1, 2**60, 2**60 + 129, 2**63 - 1, 2**63, 2**64 - 1]
        return [v for edge in edges for v in (edge, -edge) if low <= v <= high]

    pairs = list(itertools.product(*map(values, names)))
    actual, expected = (
        put(np.array(side, name), backend)
        for side, name in zip(zip(*pairs, strict=True), names, strict=True)
    )
    for atol, rtol in [(0, 0), (128.5, 0), (2.0**53, 0), (2.0**64, 0), (0, 2.0**-53), (1, 1)]:
        result = ts.compare(actual, expected, atol=atol, rtol=rtol)
        fails = [(i,) for i, (a, e) in enumerate(pairs) if abs(a - e) > atol + rtol * abs(float(e))]
        assert (result.mismatches, result.first_mismatches) == (len(fails), fails[:10])
        assert result.max_abs_error == float(max(abs(a - e) for a, e in pairs))
        assert ts.compare(actual, expected, atol=result.passing_atol, rtol=rtol)


def test_any_nonzero_byte_is_true(backend):
    assert ts.compare(put(np.uint8([0, 2, 255]).view(bool), backend), put([0, 1, 1], backend))


def test_rank_zero(backend):
    result = check(np.float32(1.5), np.float32(1), backend)
    assert (result.first_mismatches, result.max_abs_index) == ([()], ())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_indices_beyond_32_bits(device):
    size = 2**31 + 8
    t = ts.zeros(size, ts.uint8, device=device)
    t[-1] = 1
    zeros = ts.zeros(1, ts.uint8, device=device).broadcast_to(size)
    assert ts.compare(t[:: size - 1], zeros[:2]).first_mismatches == [(1,)]
    result = ts.compare(t.copy(), zeros)
    assert result.first_mismatches == [result.max_abs_index] == [(size - 1,)]


def test_scratch_does_not_grow_with_the_data():
    program = """if True:
        import numpy as np, tenspan as ts
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        actual, expected = np.full((8192, 4096), 2, "f4"), np.ones((4096, 8192), "f2").T
        before = peak()
        assert ts.compare(actual, expected).mismatches == actual.size
        assert ts.compare_logits(actual, actual[::-1])
        print(peak() - before)
    """
    growth = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout
    assert int(growth) < 16 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    "devices", list(itertools.permutations(["cpu", "pinned", "cuda", "managed"], 2))
)
def test_any_two_devices(devices):
    actual, expected = noisy_pair((3, 1500, 1001), np.random.default_rng(8))  # several pieces
    result = ts.compare(put(actual, devices[0]), put(expected, devices[1]), atol=4.7e-3)
    assert_metrics(result, actual, expected)


@pytest.mark.gpu
def test_a_host_side_reaches_the_gpu_in_pieces():
    host = ts.full(2**26, 1.0)
    gpu = host.to("cuda")
    before = ts.memory_stats("cuda")
    assert ts.compare(gpu, host)
    assert ts.memory_stats("cuda").peak <= max(before.peak, before.used + (32 << 20))


def test_the_tallies_of_parts_merge_into_that_of_the_whole():
    actual, expected = (x * 1e200 for x in noisy_pair((60, 40), np.random.default_rng(9), float))
    actual[:, 10:20] = np.nan
    tolerance = Tolerance(2e197, 0)

    def part(left):
        sides = (ts.asarray(x[:, left : left + 10]) for x in (actual, expected))
        tally = tally_elements(*sides, tolerance, equal_nan=False, stream=None)
        return tally, lambda flat: flat // 10 * 40 + left + flat % 10

    merged = merge(map(part, (30, 10, 0, 20)))
    assert_metrics(Comparison(merged, actual.shape, tolerance), actual, expected)
