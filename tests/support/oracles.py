"""What the kernels should give, worked out with NumPy, ml_dtypes and Python's integers."""

import math

import ml_dtypes
import numpy as np
import pytest

import tenspan as ts

INTEGERS = [f"{sign}int{bits}" for bits in (4, 8, 16, 32, 64) for sign in ("", "u")]
NARROW_FLOATS = [
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "bfloat16",
]
FLOATS = [*NARROW_FLOATS, "float32", "float64"]
COMPLEXES = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEXES]
PACKED = ["int4", "uint4", "float4_e2m1fn"]


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def width(name):
    return 4 if name in PACKED else 8 * numpy_type(name).itemsize


def put(array, device):
    return ts.asarray(np.asarray(array), device=device, copy=True)


def get(tensor):
    return tensor.to("cpu").to_numpy(copy=True)


def bits(array):
    """The bit patterns, with a complex number's two parts side by side."""
    return np.ascontiguousarray(array).view(f"u{min(array.real.itemsize, 8)}")


def assert_same_bits(actual, expected, note=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(bits(actual), bits(expected), err_msg=note)


def every_pattern(name):
    dtype = numpy_type(name)
    return np.arange(2 ** width(name), dtype=f"u{dtype.itemsize}").view(dtype)


def random_patterns(name, shape, rng):
    dtype = numpy_type(name)
    top = 2 if name == "bool" else min(2 ** width(name), 256)
    noise = rng.integers(0, top, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return noise.view(dtype).reshape(shape)


def integer_range(name):
    info = ml_dtypes.iinfo(numpy_type(name))
    return int(info.min), int(info.max)


def from_integers(values, name):
    """Python integers, wrapped to an integer dtype."""
    dtype = numpy_type(name)
    wrapped = [value % 2 ** width(name) for value in values]
    return np.array(wrapped, f"u{dtype.itemsize}").view(dtype)


def widened(array):
    """The same values in a 64-bit type of their kind."""
    name = array.dtype.name
    if name == "bool":
        return (array.view(np.uint8) != 0).astype(np.int64)
    if name in INTEGERS:
        return array.astype(np.uint64 if name == "uint64" else np.int64)
    with np.errstate(all="ignore"):
        return array.astype(np.complex128 if name in COMPLEXES else np.float64)


def cast(array, to, saturate=False):
    """The contract's cast between two different dtypes."""
    values = widened(array).ravel()
    with np.errstate(all="ignore"):
        if to == "bool":
            result = values != 0
        elif to in COMPLEXES:
            part = "float32" if to == "complex64" else "float64"
            real = _to_float(values.real, part, saturate)
            result = np.stack([real, _to_float(values.imag, part, saturate)], -1).view(to)
        elif to in FLOATS:
            result = _to_float(values.real, to, saturate)
        else:
            result = _to_integer(values.real, to, saturate)
    return result.reshape(array.shape)


def _to_integer(values, to, saturate):
    low, high = integer_range(to)
    exact = values.astype(np.longdouble)  # which holds every 64-bit integer
    if values.dtype.kind == "f" or saturate:
        exact = np.trunc(np.clip(np.where(np.isnan(exact), 0, exact), low, np.longdouble(high)))
        values = exact.astype(np.uint64 if to == "uint64" else np.int64)
    dtype = numpy_type(to)
    kept = values.view(np.uint64) & np.uint64(2 ** width(to) - 1)
    return kept.astype(f"u{dtype.itemsize}").view(dtype)


def _to_float(values, to, saturate):
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), np.copysign(np.nan, values), values)
    exact = values.astype(np.longdouble)
    if saturate:
        info = ml_dtypes.finfo(numpy_type(to))
        exact = np.clip(exact, float(info.min), float(info.max))
    if to in ("float32", "float64"):
        return exact.astype(to)
    # ml_dtypes is sure to round once only from float32. An inexact float32 with an odd last bit
    # stands for all the values around it, none of which is a tie of a narrower format.
    single = exact.astype(np.float32)
    stepped = np.nextafter(single, np.where(exact > single, np.inf, -np.inf).astype(np.float32))
    inexact_and_even = (np.abs(exact - single) > 0) & (bits(single) % 2 == 0)
    return np.where(inexact_and_even, stepped, single).astype(numpy_type(to))


def random_view(shape, rng):
    """A larger shape, and a function giving a strided `shape` of an array or a tensor of it."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, -1, 2, -3], len(shape)).tolist()
    margins = rng.choice([0, 0, 1, 3], len(shape)).tolist()
    whole, key = [], []
    for extent, step, margin in zip(shape, steps, margins, strict=True):
        span = (extent - 1) * abs(step) + 1
        whole.append(span + 2 * margin)
        last_first = slice(margin + span - 1, margin - 1 if margin else None, step)
        key.append(slice(margin, margin + span, step) if step > 0 else last_first)
    axes = np.argsort(order).tolist()

    def view(x):
        if isinstance(x, np.ndarray):
            return x.transpose(axes)[tuple(key)]
        return x.permute(axes)._select(tuple(key))  # a 4-bit view may start inside a byte

    return tuple(whole[axis] for axis in order), view


def scattered(array, device, rng):
    """A tensor with the values of `array`, at random strides, among other values."""
    shape, view = random_view(array.shape, rng)
    whole = random_patterns(array.dtype.name, shape, rng)
    view(whole)[...] = array
    return view(put(whole, device))


def misaligned(array, device):
    """A tensor with the values of `array`, at an odd address."""
    raw = put(np.frombuffer(b"\0" + array.tobytes(), np.uint8), device)
    return ts.from_blob(raw.ptr + 1, array.shape, array.dtype.name, owner=raw)


def assert_metrics(result, actual, expected, equal_nan=False):
    """Checks every metric of a comparison in float64, given the tolerance that it reports."""
    wide = np.result_type(widened(actual), widened(expected), np.float64)
    a, e = widened(actual).astype(wide), widened(expected).astype(wide)
    finite = np.isfinite(a) & np.isfinite(e)
    with np.errstate(all="ignore"):
        error, size = np.abs(a - e), np.abs(e)
        fails = ~np.where(finite, error <= result.atol + result.rtol * size, a == e)
    if equal_nan:
        fails &= ~(np.isnan(a) & np.isnan(e))

    assert result.count == a.size
    assert result.mismatches == fails.sum()
    assert result.nan_count == (np.isnan(a) | np.isnan(e)).sum()
    first = np.flatnonzero(fails)[:10]
    assert result.first_mismatches == [np.unravel_index(i, a.shape) for i in first]
    if (fails & ~finite).any():
        assert result.passing_atol == math.inf
    if not finite.any():
        assert result.max_abs_index is None
        return

    assert result.max_abs_index == np.unravel_index(np.where(finite, error, -1).argmax(), a.shape)
    a, e, error, size = a[finite], e[finite], error[finite], size[finite]
    assert result.max_abs_error == _near(error.max(), 1e-15)
    assert result.max_rel_error == _near((error[size > 0] / size[size > 0]).max(initial=0))
    if not (fails & ~finite).any():
        least = max((error - result.rtol * size).max(), 0)
        rounding = 1e-15 * error.max()
        assert least - rounding <= result.passing_atol <= least + 1e-6 * error.max()
    a, e = (x.view(np.float64).astype(np.longdouble) for x in (a, e))
    a_norm, e_norm, error_norm = (np.sqrt((x * x).sum()) for x in (a, e, a - e))
    if a_norm and e_norm:
        assert result.rel_l2 == _near(error_norm / e_norm)
        assert result.cosine == pytest.approx(float((a * e).sum() / a_norm / e_norm), abs=1e-6)


def _near(value, relative=1e-6):
    return pytest.approx(float(value), rel=relative, abs=0)
