"""Powers keep the dtype: floats are rounded once from float64, and integers wrap."""

import functools
from fractions import Fraction

import numpy as np
import pytest

import tenspan as ts
from tenspan.ops.cpu import kernels
from tests.support.oracles import (
    COMPLEXES,
    INTEGERS,
    NARROW_FLOATS,
    assert_same_bits,
    cast,
    every_pattern,
    from_integers,
    get,
    numpy_type,
    put,
    random_patterns,
    scattered,
    widened,
)
from tests.support.powers import MAX_ULPS, assert_rounded_once, float64_pow

EXPONENTS = [0, 1, 2, 3, 4, 5, 7, -1, -2, -3, 0.5, -0.5, 2.5, 1.7, np.inf, np.nan]
SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]


def assert_power_is_rounded_once(values, device, exponent):
    result = get(ts.pow(put(values, device), exponent))
    assert_rounded_once(result, float64_pow(values, exponent), device, exponent)


def assert_float64_is_close(result, exact, device):
    np.testing.assert_array_max_ulp(result, exact, MAX_ULPS[device])
    assert device == "cuda" or (result == exact).mean() > 0.98


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_narrow_float(backend, name):
    values = every_pattern(name)
    values = values[~np.isnan(widened(values))]
    for exponent in EXPONENTS:
        assert_power_is_rounded_once(values, backend, exponent)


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
    assert_power_is_rounded_once(values, backend, exponent)


SIMPLE_POWERS = {
    3: lambda x: x * x * x,
    -2: lambda x: 1 / (x * x),
    0.5: np.sqrt,
    -0.5: lambda x: 1 / np.sqrt(x),
}


@functools.lru_cache(1)
def every_mantissa(exponent):
    """Float32 bases and their powers. A root's digits repeat only every second doubling."""
    values = np.arange(*np.float32([1, 4 if exponent % 1 else 2]).view("u4"), dtype="u4").view("f4")
    return values, SIMPLE_POWERS[exponent](values.astype(float))


@pytest.mark.parametrize("exponent", SIMPLE_POWERS, scope="module")
def test_simple_powers_of_every_float32_mantissa(backend, exponent):
    values, exact = every_mantissa(exponent)
    assert_rounded_once(get(put(values, backend) ** exponent), exact, backend, exponent)


@pytest.mark.parametrize("exponent", SIMPLE_POWERS)
@pytest.mark.parametrize("name", ["float32", "float64"])
def test_simple_powers_in_each_octave(backend, name, exponent):
    """From the subnormals to overflow, and with a special value among ordinary ones."""
    rng, info = np.random.default_rng(8), np.finfo(name)
    octaves = np.arange(info.minexp - info.nmant, info.maxexp)[:, None]
    values = np.ldexp(rng.uniform(1, 1.99, (len(octaves), 64)), octaves).astype(name)
    lone = rng.uniform(1, 2, (len(SPECIAL), 64)).astype(name)
    lone[range(len(SPECIAL)), rng.integers(0, 64, len(SPECIAL))] = SPECIAL
    values = np.concatenate([values, -values[::5], lone])
    result = get(put(values, backend) ** exponent)
    if name == "float32":
        assert_rounded_once(result, float64_pow(values, exponent), backend, exponent)
        return
    with np.errstate(all="ignore"):
        exact = np.power(values.astype(np.longdouble), np.longdouble(exponent)).astype(float)
    exact[values == -np.inf] = float64_pow(np.array([-np.inf]), exponent)
    numbers = ~np.isnan(exact)
    assert np.array_equal(np.isnan(result), ~numbers)
    assert np.array_equal(np.signbit(result[numbers]), np.signbit(exact[numbers]))
    assert_float64_is_close(result[numbers], exact[numbers], backend)


def test_float64_roots_round_correctly_even_beside_a_tie(backend):
    rng = np.random.default_rng(9)
    # √(4ⁿ + k·2ⁿ) falls just short of 2ⁿ + k/2, which for an odd k is a tie.
    hard = [float(2**104 + k * 2**52) for k in range(64)]
    hard += [float(2**106 - k * 2**53) for k in range(64)]
    values = rng.uniform(1, 4, (len(hard), 257))
    values[:, 100] = np.array(hard) / 2.0**104
    assert_same_bits(get(put(values, backend) ** 0.5), np.sqrt(values))


@pytest.mark.parametrize("exponent", [2.5, -5.5, 6, -6, 1 / 3, -7, 1e-3, 40.1, -1e6, 1e300])
def test_float32_over_its_whole_range(backend, exponent):
    reach = min(110 / abs(exponent), 88)
    values = np.exp(np.random.default_rng(6).uniform(-reach, reach, 30_001)).astype("f4")
    assert_power_is_rounded_once(values, backend, exponent)


@pytest.mark.parametrize("scale", [1, 2.0**-30])  # the second gives subnormal results
@pytest.mark.parametrize(("root", "exponent"), [(1, 5), (1, 7), (2, 2.5), (2, 1.5)])
def test_float32_powers_that_are_exact_ties(backend, scale, root, exponent):
    wholes = np.arange(1, 330)
    wholes = wholes[wholes ** (root * exponent) < 2**53]
    exact = np.array([int(whole) ** round(root * exponent) for whole in wholes]) * scale**exponent
    result = get(put(np.float32(wholes**root * scale), backend) ** exponent)
    assert_rounded_once(result, exact, backend, exponent)


@pytest.mark.parametrize("exponent", [2.5, -1.5, 6, -5, 1 / 3, -7, 40.1, -1e6, 3, -2, -0.5])
def test_float64_over_its_whole_range(backend, exponent):
    reach = min(750 / abs(exponent), 744)
    with np.errstate(all="ignore"):
        values = np.exp(np.random.default_rng(7).uniform(-reach, reach, 3001))
        exact = np.power(values.astype(np.longdouble), np.longdouble(exponent)).astype(float)
    assert_float64_is_close(get(put(values, backend) ** exponent), exact, backend)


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
    np.testing.assert_allclose(result, expected, rtol=2**-51 * MAX_ULPS[backend])
    assert np.array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize("exponent", [2, 3, 7, -1, -3])
def test_float64_is_close_to_the_exact_power(backend, exponent):
    values = np.random.default_rng(2).normal(size=200)
    exact = np.array([float(Fraction(value) ** exponent) for value in values])
    np.testing.assert_array_max_ulp(get(put(values, backend) ** exponent), exact, MAX_ULPS[backend])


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


@pytest.mark.parametrize("name", COMPLEXES)
@pytest.mark.parametrize("exponent", [2, 3, 4, 7, -1, -2, -6, 0.5, -0.5])
def test_complex_over_its_whole_range(backend, name, exponent):
    rng, info = np.random.default_rng(10), np.finfo(name)
    reach = (info.maxexp - 8) // max(abs(exponent), 1)
    scales = 2.0 ** np.linspace(-reach, reach, 101).round()[:, None]
    turns = np.exp(1j * rng.uniform(-4, 4, (101, 67)))
    turns[:, :4] = [1, -1, 1j, -1j]
    values = (scales * turns).astype(name)
    values[::3, 40] = 0
    with np.errstate(all="ignore"):
        exact = values.astype(np.clongdouble) ** np.longdouble(exponent)
    result = get(put(values, backend) ** exponent)
    nonzero = values != 0
    error = np.abs(result[nonzero] - exact[nonzero]) / np.abs(exact[nonzero])
    assert error.max() <= max(info.eps / 2, 1e-13 if exponent % 1 else 2e-15)
    of_zero = result[~nonzero].view(info.dtype)
    np.testing.assert_array_equal(of_zero, 0 if exponent > 0 else np.nan)


def test_each_part_of_a_complex64_square_is_rounded_once(backend):
    rng = np.random.default_rng(11)
    parts = rng.normal(size=(150, 128, 2)) * 2.0 ** np.arange(-80, 70)[:, None, None]
    parts[:, ::2, 1] = parts[:, ::2, 0] * (1 + rng.normal(size=(150, 64)) * 1e-6)  # they cancel
    parts = parts.astype("f4")
    a, b = parts[..., 0].astype(float), parts[..., 1].astype(float)
    result = get(put(parts.view("c8")[..., 0], backend) ** 2)
    np.testing.assert_array_equal(result.real, cast(a * a - b * b, "float32"))
    np.testing.assert_array_equal(result.imag, cast(2 * a * b, "float32"))


@pytest.mark.parametrize("name", COMPLEXES)
@pytest.mark.parametrize("backend", kernels.simd_targets(), indirect=True)
def test_complex_roots_and_inverses_on_the_axes_and_at_infinity(backend, name):
    values = np.array([complex(-4, 0.0), complex(-4, -0.0), 9, 2j, complex(np.inf, 1)], name)
    assert (put(values, backend) ** 0.5).tolist() == [2j, -2j, 3, 1 + 1j, np.inf]
    values = np.array([4, 2j, 1 + 1j, complex(np.inf, 1), complex(np.inf, -np.inf)], name)
    assert (put(values, backend) ** -1).tolist() == [0.25, -0.5j, 0.5 - 0.5j, 0, 0]


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("backend", kernels.simd_targets(), indirect=True)
def test_a_complex64_square_drops_a_lone_nans_payload(backend, part):
    parts = np.ones((64, 2), "f4")
    parts.view("u4")[5, part] = 0x7FC01234
    result = get(put(parts.view("c8")[:, 0], backend) ** 2)
    assert (result[5:6].view("u4") & 0x7FFFFFFF).tolist() == [0x7FC00000] * 2


@pytest.mark.parametrize("count", [255, 2**19])
@pytest.mark.parametrize("exponent", [9, 20.3, -11, -1000, 1e300])
def test_a_tiny_power_is_the_smallest_e8m0_and_not_its_nan(backend, count, exponent):
    """The format has no zero, but no finite power of a positive number is zero."""
    codes = np.resize(np.arange(255, dtype="u1"), count)
    result = get(put(codes.view(numpy_type("float8_e8m0fnu")), backend) ** exponent).view("u1")
    tiny = (codes - 127.0) * exponent <= -127
    assert tiny.any()
    assert not result[tiny].any()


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
