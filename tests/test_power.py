"""Powers keep the dtype: floats are rounded once from float64, and integers wrap."""

from fractions import Fraction

import numpy as np
import pytest
from oracles import (
    COMPLEXES,
    INTEGERS,
    NARROW_FLOATS,
    assert_same_bits,
    cast,
    every_pattern,
    from_integers,
    get,
    put,
    random_patterns,
    scattered,
    widened,
)

import tenspan as ts

EXPONENTS = [0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 2.5, np.inf, np.nan]
SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]


def float64_pow(values, exponent):
    """With an array for the exponent, NumPy takes no short cut such as sqrt(-inf)."""
    with np.errstate(all="ignore"):
        return np.power(widened(values), np.full(values.shape, float(exponent)))


def assert_rounded_once(result, exact):
    """The sign of a NaN that pow makes depends on the machine."""
    expected = cast(exact, result.dtype.name)
    numbers = ~np.isnan(exact)
    assert_same_bits(result[numbers], expected[numbers])
    np.testing.assert_array_equal(widened(result[~numbers]), widened(expected[~numbers]))


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_narrow_float(backend, name):
    values = every_pattern(name)
    values = values[~np.isnan(widened(values))]
    t = put(values, backend)
    for exponent in EXPONENTS:
        assert_rounded_once(get(t**exponent), float64_pow(values, exponent))


@pytest.mark.parametrize("name", ["float8_e5m2", "bfloat16", "int16"])
def test_a_large_tensor_gets_what_a_small_one_does(backend, name):
    values = every_pattern(name)
    repeats = 2**19 // values.size + 1
    large, small = put(np.tile(values, repeats), backend), put(values, backend)
    assert_same_bits(get(large**5), np.tile(get(small**5), repeats))


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_float32(backend, exponent):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=3000) * 10.0 ** rng.integers(-44, 38, 3000)
    values = np.concatenate([SPECIAL, spread, rng.normal(size=3000)]).astype(np.float32)
    assert_rounded_once(get(ts.pow(put(values, backend), exponent)), float64_pow(values, exponent))


def test_the_inverse_root_of_every_float32_mantissa(backend):
    values = np.arange(*np.float32([1, 4]).view("u4"), dtype="u4").view("f4")
    expected = (1 / np.sqrt(values, dtype=float)).astype("f4")
    assert np.array_equal(get(put(values, backend) ** -0.5), expected)


@pytest.mark.parametrize("exponent", [2.5, 1 / 3, -7, 1e-3, 40.1, -1e6, 1e300])
def test_float32_over_its_whole_range(backend, exponent):
    reach = min(110 / abs(exponent), 88)
    values = np.exp(np.random.default_rng(6).uniform(-reach, reach, 30_001)).astype("f4")
    assert_rounded_once(get(put(values, backend) ** exponent), float64_pow(values, exponent))


@pytest.mark.parametrize("scale", [1, 2.0**-30])  # the second gives subnormal results
@pytest.mark.parametrize(("root", "exponent"), [(1, 5), (1, 7), (2, 2.5), (2, 1.5)])
def test_float32_powers_that_are_exact_ties(backend, scale, root, exponent):
    wholes = np.arange(1, 330)
    wholes = wholes[wholes ** (root * exponent) < 2**53]
    exact = np.array([int(whole) ** round(root * exponent) for whole in wholes]) * scale**exponent
    assert_rounded_once(get(put(np.float32(wholes**root * scale), backend) ** exponent), exact)


@pytest.mark.parametrize("exponent", [2.5, 1 / 3, -7, 40.1, -1e6, 3, -2, -0.5])
def test_float64_over_its_whole_range(backend, exponent):
    reach = min(750 / abs(exponent), 744)
    with np.errstate(all="ignore"):
        values = np.exp(np.random.default_rng(7).uniform(-reach, reach, 3001))
        exact = np.power(values.astype(np.longdouble), np.longdouble(exponent)).astype(float)
    result = get(put(values, backend) ** exponent)
    np.testing.assert_array_max_ulp(result, exact, 1)
    assert (result == exact).mean() > 0.98


def test_float64_powers_that_are_whole_numbers_are_exact(backend):
    bases = range(-30, 31)
    for exponent in range(11):
        result = put(np.array(bases, float), backend) ** exponent
        assert result.tolist() == [base**exponent for base in bases]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "int8", "int64"])
def test_every_short_length(backend, name):
    values = cast(np.arange(260) % 7 - 2, name)
    t = put(values, backend)
    for exponent in (2, 5):
        expected = cast(widened(values) ** exponent, name)
        for length in (*range(1, 10), 15, 17, 31, 33, 63, 64, 65, 129, 257):
            assert_same_bits(get(t[1 : 1 + length] ** exponent), expected[1 : 1 + length])


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_float64(backend, exponent):
    values = np.concatenate([SPECIAL, np.random.default_rng(1).normal(size=1000) * 100])
    result, expected = get(put(values, backend) ** exponent), float64_pow(values, exponent)
    np.testing.assert_allclose(result, expected, rtol=2**-51)
    assert np.array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize("exponent", [2, 3, 7, -1, -3])
def test_float64_is_within_one_step_of_the_exact_power(backend, exponent):
    values = np.random.default_rng(2).normal(size=200)
    exact = np.array([float(Fraction(value) ** exponent) for value in values])
    np.testing.assert_array_max_ulp(get(put(values, backend) ** exponent), exact, 1)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact_and_wrap(backend, name):
    values = random_patterns(name, 301, np.random.default_rng(3))
    t = put(values, backend)
    for exponent in (0, 1, 2, 2.0, np.int8(3), 7, 63, 64, 1001, 2**62, 2**64 + 1, 10**400):
        powers = [pow(base, int(exponent), 2**64) for base in widened(values).tolist()]
        assert_same_bits(get(t**exponent), from_integers(powers, name), f"{exponent=}")


def test_bools(backend):
    t = put(np.uint8([0, 1, 2]).view(bool), backend)
    assert get(t**0).view(np.uint8).tolist() == [1, 1, 1]
    assert get(t**100).view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize("name", COMPLEXES)
def test_complex(backend, name):
    values = np.random.default_rng(4).normal(size=400).view(np.complex128).astype(name)
    t = put(values, backend)
    for exponent in (0, 1, 2, 5, -3, 0.5, -1.5):
        expected = widened(values) ** exponent
        tolerance = max(np.finfo(name).eps, 1e-14)
        np.testing.assert_allclose(get(t**exponent), expected, rtol=tolerance)
    assert (put(np.array([1 + 1j, 0], name), backend) ** 2).tolist() == [2j, 0]


def test_any_layout_gives_a_new_tensor_on_the_same_device(backend):
    rng = np.random.default_rng(5)
    for shape in [(1,), (70, 90), (3, 4, 5)]:
        values = rng.integers(-9, 9, shape).astype(np.float32)
        t = scattered(values, backend, rng)
        result = t**3
        assert (result.device, result.is_contiguous) == (t.device, True)
        assert_same_bits(get(result), values * values * values)
        assert_same_bits(get(t), values)
    assert (put(np.float32(3), backend) ** 2).item() == 9
    assert (ts.empty((2, 0), device=backend) ** 2).shape == (2, 0)


@pytest.mark.parametrize("exponent", [-1, 0.5, np.inf, np.nan])
def test_an_integer_tensor_needs_a_whole_exponent(exponent):
    with pytest.raises(ValueError, match=f"int32 .* power {exponent}.*astype"):
        ts.pow(ts.zeros(3, ts.int32), exponent)


@pytest.mark.parametrize("exponent", ["2", None, 1j, np.complex64(2), np.ones(1), [2]])
def test_the_exponent_is_one_real_number(exponent):
    with pytest.raises(TypeError, match="one real number"):
        ts.pow(ts.zeros(3), exponent)
