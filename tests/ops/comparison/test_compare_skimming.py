"""Long runs of passing pairs are screened in float32. Nothing may hide in them."""

import itertools

import numpy as np
import pytest

import tenspan as ts
from tests.support.oracles import assert_metrics, cast, put

SIZE, LATE = 8000, 6007


def check(actual, expected, device, **options):
    result = ts.compare(put(actual, device), put(expected, device), **options)
    assert_metrics(result, actual, expected)
    return result


def calm_pair(scale=1.0):
    """Equal but for the first element, which the tests set, so that it holds every record."""
    expected = (scale * np.random.default_rng(0).uniform(1, 2, SIZE)).astype("f4")
    return expected.copy(), expected


@pytest.mark.parametrize(
    "names", list(itertools.product(["float32", "float16", "bfloat16"], repeat=2))
)
def test_noisy_pairs(backend, names):
    rng = np.random.default_rng(1)
    expected = rng.normal(size=40_001)
    actual = expected + 1e-3 * rng.normal(size=expected.size)
    actual, expected = map(cast, (actual, expected), names)
    for atol, rtol in [(1e-2, 1e-2), (3e-3, 8e-3), (1, 0), (0, 3)]:
        check(actual, expected, backend, atol=atol, rtol=rtol)


@pytest.mark.parametrize("rtol", [0, 0.1, 0.6, 4, 1e9])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        ((1, 2), (1, 2)),  # a tie, which the first keeps
        ((1, 2), (-(2.0**-30), 1)),  # a tie only after rounding to float32
        ((2.0**-40, 1), (2.0**-41, 1)),
        ((8, 9), (7, 8)),
        ((100, 200), (0.5 - 2.0**-25, 1)),  # only the relative error is beaten
        ((1.5, 1), (3 + 2.0**-22, 2)),
        ((1.5, 1), (1e-45, 0)),
    ],
)
def test_a_late_pair_that_just_beats_a_record(backend, early, late, rtol):
    actual, expected = calm_pair()
    (actual[0], expected[0]), (actual[LATE], expected[LATE]) = early, late
    result = check(actual, expected, backend, atol=1000, rtol=rtol)
    a, e = actual.astype(float), expected.astype(float)
    assert result.max_rel_error == pytest.approx((abs(a - e)[e != 0] / e[e != 0]).max(), rel=1e-12)
    assert check(actual, expected, backend, atol=result.passing_atol, rtol=rtol)


@pytest.mark.parametrize("scale", [1, 1e-6, 1e-40, 1e-44, 1e12, 1e25])
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0.3), (1 / 3, 0), (0.01, 0.07)])
def test_a_late_pair_at_the_very_bound(backend, scale, atol, rtol):
    actual, expected = calm_pair()
    actual[0] = 1e13  # no other record is in reach
    size = np.float32(1.7 * scale)
    edge = np.float32(float(size) + (atol * scale + rtol * float(size)))
    expected[LATE], counts = size, set()
    for actual[LATE] in (np.nextafter(edge, 0), edge, np.nextafter(edge, np.inf)):
        result = check(actual, expected, backend, atol=atol * scale, rtol=rtol)
        counts.add((LATE,) in result.first_mismatches)
    assert counts == {False, True}


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_nan_or_an_infinity_in_any_lane(backend, name):
    values = itertools.cycle(
        [(np.nan, 1), (1, np.nan), (1, np.inf), (-np.inf, 1), (np.inf, np.inf)]
    )
    for lane, special in zip(range(35), values, strict=False):
        actual, expected = calm_pair()
        actual[0] = 5
        actual[LATE + lane], expected[LATE + lane] = special
        check(cast(actual, name), cast(expected, name), backend, atol=10, rtol=10)


@pytest.mark.parametrize("scale", [1e-25, 1e-8, 1, 1e17, 1e30])
@pytest.mark.parametrize("factor", [1.001, 0.6, 1e-5, -1, 50])
def test_sums_of_equal_terms_stay_accurate(backend, scale, factor):
    expected = np.full(SIZE, 1.2345679 * scale, "f4")
    actual = expected * np.float32(factor)
    actual[0] = expected[0] * (1 + 2 * abs(factor - 1))
    check(actual, expected, backend, rtol=1000)


def test_the_cosine_is_accurate_near_one(backend):
    rng = np.random.default_rng(2)
    expected = rng.normal(size=100_000).astype("f4")
    actual = expected + 1e-3 * rng.normal(size=expected.size).astype("f4")
    a, e = actual.astype(float), expected.astype(float)
    gap = 1 - a @ e / np.sqrt((a @ a) * (e @ e))
    assert 1 - check(actual, expected, backend, atol=1).cosine == pytest.approx(gap, rel=1e-3)
