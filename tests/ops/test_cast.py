"""Casts give the bits that ml_dtypes and exact arithmetic give."""

import ml_dtypes
import numpy as np
import pytest

import tenspan as ts
from tests.support.oracles import (
    COMPLEXES,
    DTYPES,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    assert_same_bits,
    bits,
    cast,
    every_pattern,
    from_integers,
    get,
    numpy_type,
    put,
    random_patterns,
    widened,
    width,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN

ROUNDED_TO_EVEN = [name for name in NARROW_FLOATS if name != "float8_e8m0fnu"]


def hard_values(name):
    """Every pattern of a narrow type; of a wide one, noise and the edges of every other type."""
    if width(name) <= 16:
        return every_pattern(name)
    noise = random_patterns(name, 2001, np.random.default_rng(0))
    edges = [
        sign * (2**power + step)
        for power in range(65)
        for step in (-1, 0, 1, 2**power // 2)
        for sign in (1, -1)
    ]
    if name in INTEGERS:
        return np.concatenate([noise, from_integers(edges, name)])
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e300, 1e-300, 3.4028235677973366e38]
    tiny = np.outer(2.0 ** np.arange(-152, -120), [1, 1.25, 1.5 - 2**-40, 1.5, -1.5]).ravel()
    reals = np.concatenate([np.array(edges, float), special, tiny, np.arange(-300, 300, 0.25)])
    if name in COMPLEXES:
        pairs = np.stack([np.r_[reals, 0 * reals], np.r_[reals[::-1], reals]], -1)
        reals = pairs.view(np.complex128).ravel()
    return np.concatenate([noise, reals.astype(name)])


def finite_values(name):
    """The values of a narrow float from zero up, in the order of their codes."""
    values = widened(every_pattern(name))[: 2 ** (width(name) - 1)]
    return values[np.isfinite(values)]


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes(backend, source, saturate):
    values = hard_values(source)
    tensor = put(values, backend)
    for target in DTYPES:
        if target != source:
            result = get(tensor.astype(target, saturate=saturate))
            assert_same_bits(result, cast(values, target, saturate), f"to {target}")


def lone_values(name):
    """Those at which a quick loop must give way, or nearly must."""
    powers = [2**power for power in (0, 7, 8, 15, 16, 24, 25, 30, 31, 32, 63)]
    edges = [sign * (power + step) for power in powers for step in (-1, 0, 1) for sign in (1, -1)]
    if name in INTEGERS:
        return from_integers([*edges, 2**24 + 2**16 + 1, 2**31 - 2**22 - 1], name)
    reals = cast(np.array([*edges, 2**31 - 128, 127.9, -128.9, -0.5, np.inf, -np.inf], float), name)
    nan = np.array([0xFF] * numpy_type(name).itemsize, np.uint8)
    positive_nan = np.r_[nan[:-1], np.uint8(0x7F)]
    return np.concatenate([reals, nan.view(reals.dtype), positive_nan.view(reals.dtype)])


@pytest.mark.parametrize("source", [name for name in DTYPES if width(name) >= 16])
def test_one_hard_value_among_ordinary_ones(backend, source):
    rng = np.random.default_rng(1)
    ordinary, lone = cast(rng.uniform(0, 127, 200), source), lone_values(source)
    values = np.concatenate([ordinary, lone])
    order = rng.integers(0, ordinary.size, (lone.size, 641))  # each falls in another lane
    order[:, 600] = ordinary.size + np.arange(lone.size)
    tensor = put(values[order], backend)
    for target in DTYPES:
        if target != source and width(target) >= 8:
            result = get(tensor.astype(target))
            assert np.array_equal(bits(result), bits(cast(values, target)[order])), target


@pytest.mark.parametrize("source", ["int32", "int64", *FLOATS[-4:], *COMPLEXES])
def test_values_of_either_sign_that_fit_int32(backend, source):
    rng = np.random.default_rng(2)
    for reach in (127, 32000, 2**24, 2**30):
        values = cast(rng.uniform(-reach, reach, 301), source)
        if source in COMPLEXES:
            values.imag = values.real[::-1]
        for target in ("uint8", "int8", "int16", "int32", "int64", *FLOATS[-4:], *COMPLEXES):
            if target != source:
                assert_same_bits(get(put(values, backend).astype(target)), cast(values, target))


@pytest.mark.parametrize("source", [name for name in DTYPES if width(name) >= 16])
def test_any_one_bit_but_a_floats_sign_makes_a_true_bool(backend, source):
    single_bits = np.packbits(np.eye(width(source), dtype=bool), axis=1)
    values = np.tile(single_bits.view(numpy_type(source)).ravel(), 5)
    assert_same_bits(get(put(values, backend).astype("bool")), widened(values) != 0)


@pytest.mark.parametrize("source", [name for name in FLOATS if width(name) <= 32])
def test_floats_cast_as_ml_dtypes_casts_float32(backend, source):
    values = hard_values(source)
    values = values[~np.isnan(widened(values))]
    tensor = put(values, backend)
    for target in FLOATS:
        expected = values.astype(np.float32).astype(numpy_type(target))
        assert_same_bits(get(tensor.astype(target)), expected, f"to {target}")


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", ROUNDED_TO_EVEN)
def test_floats_round_once_at_every_tie(backend, source, target):
    values = finite_values(target)
    ties = ((values[:-1] + values[1:]) / 2).astype(source)
    below = np.arange(ties.size)
    for inputs, codes in [
        (np.nextafter(ties, 0), below),
        (ties, below + below % 2),
        (np.nextafter(ties, np.inf), below + 1),
    ]:
        for sign in (1, -1):
            result = get(put(sign * inputs, backend).astype(target))
            np.testing.assert_array_equal(widened(result), sign * values[codes])


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(("target", "digits"), [("bfloat16", 8), ("float32", 24), ("float64", 53)])
def test_integers_round_once_at_ties(backend, source, target, digits):
    pairs = [(3, 3)]
    for power in range(digits + 1, width(source) - source.startswith("int")):
        step = 2 ** (power - digits + 1)
        for lower, even in [(2**power, 0), (2**power + step, step)]:
            tie = lower + step // 2
            pairs += [(tie - 1, lower), (tie, lower + even), (tie + 1, lower + step)]
    if source.startswith("int"):
        pairs += [(-value, -rounded) for value, rounded in pairs]
    values, rounded = zip(*pairs, strict=True)
    result = get(put(np.array(values, source), backend).astype(target))
    assert tuple(map(int, widened(result))) == rounded


def test_float8_overflows_to_nan_unless_saturated(backend):
    t = put(np.float32([464, 465, 1e4, -np.inf, np.nan]), backend)
    plain, saturated = (get(t.astype(ts.float8_e4m3fn, saturate=s)) for s in (False, True))
    np.testing.assert_array_equal(widened(plain), [448, np.nan, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(widened(saturated), [448, 448, 448, -448, np.nan])


def test_floats_truncate_and_clamp_to_integers(backend):
    t = put([-1.9, 2.9, np.nan, np.inf, -1e30, 2.0**63], backend)
    assert t.astype(ts.int8).tolist() == [-1, 2, 0, 127, -128, 127]
    assert t.astype(ts.int64).tolist() == [-1, 2, 0, 2**63 - 1, -(2**63), 2**63 - 1]
    assert t.astype(ts.uint64).tolist() == [0, 2, 0, 2**64 - 1, 0, 2**63]


def test_integers_wrap_unless_saturated(backend):
    t = put([300, -1, -129], backend)
    assert t.astype(ts.int8).tolist() == [44, -1, 127]
    assert t.astype(ts.int8, saturate=True).tolist() == [127, -1, -128]
    assert t.astype(ts.uint64, saturate=True).tolist() == [300, 0, 0]


@pytest.mark.parametrize("name", DTYPES)
def test_the_same_dtype_keeps_every_bit(backend, name):
    values = hard_values(name)
    assert_same_bits(get(put(values, backend).copy()), values)


@pytest.mark.parametrize("name", [*FLOATS, *COMPLEXES])
def test_saturating_to_the_same_dtype_changes_only_infinities(backend, name):
    values = hard_values(name)
    expected = values.copy()
    parts = expected.view(expected.real.dtype)
    for sign in (1, -1):
        parts[widened(parts) == sign * np.inf] = sign * float(ml_dtypes.finfo(parts.dtype).max)
    assert_same_bits(get(put(values, backend).astype(name, saturate=True)), expected)


def test_subnormals_survive_a_framework_that_flushes_them():
    torch = pytest.importorskip("torch")
    tiny = np.arange(1, 101, dtype=np.uint32).view(np.float32)
    expected = tiny.astype(np.float64)
    torch.set_flush_denormal(True)
    try:
        result = ts.asarray(tiny).astype(ts.float64)
        mismatches = ts.compare(tiny, np.zeros_like(tiny), atol=0).mismatches
        still_flushing = not bits(tiny * np.float32(1)).any()
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(get(result), expected)
    assert mismatches == 100
    assert still_flushing


@pytest.mark.gpu
@pytest.mark.parametrize("source", DTYPES)
def test_cpu_and_gpu_give_the_same_bits(source):
    values = hard_values(source)
    host, gpu = put(values, "cpu"), put(values, "cuda")
    for target in DTYPES:
        for saturate in (False, True):
            first, second = (get(t.astype(target, saturate=saturate)) for t in (host, gpu))
            assert_same_bits(second, first, f"to {target}, {saturate=}")
