"""The rules around a comparison: default tolerances, refusals, and what the result says."""

import json
import math
import pickle
import re

import numpy as np
import pytest

import tenspan as ts
from tests.support.oracles import cast, every_pattern, numpy_type, widened

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
TORCH_FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def tolerance_of(first, second, **given):
    result = ts.compare(ts.full(1, 1, first), ts.full(1, 1, second), **given)
    return result.atol, result.rtol


@pytest.mark.parametrize("first", [*TORCH_FLOATS, "int32", "bool"])
def test_defaults_are_those_of_torch_testing(first):
    torch = pytest.importorskip("torch")
    for second in [*TORCH_FLOATS, "int64"]:
        dtypes = getattr(torch, first), getattr(torch, second)
        rtol, atol = torch.testing._comparison.default_tolerances(*dtypes)
        assert tolerance_of(first, second) == (atol, rtol)


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_may_be_one_step_off_but_not_three(name):
    values = every_pattern(name)[:128]
    values = values[np.isfinite(widened(values))]
    assert ts.compare(values[1:], values[:-1])
    assert ts.compare(values[:-1], widened(values[1:]))
    assert ts.compare(values[3:], values[:-3]).mismatches == values.size - 3


def test_float8_with_a_given_tolerance():
    one, next_up, far = (np.array([x], numpy_type("float8_e4m3fn")) for x in (1, 1.125, 1.5))
    assert not ts.compare(next_up, one, atol=0, rtol=0)
    assert not ts.compare(far, one)
    assert ts.compare(far, one, atol=0.5)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e8m0fnu"])
def test_the_coarsest_floats_are_exact(name):
    assert tolerance_of(name, name) == tolerance_of("bfloat16", name) == (0, 0)


def tiny_values(name):
    """Values that are from 60% to 90% of the dtype's default atol in size."""
    sizes = np.random.default_rng(0).uniform(0.6, 0.9, 1000) * tolerance_of(name, name)[0]
    return sizes * np.resize([1, -1], 1000)


@pytest.mark.parametrize("name", TORCH_FLOATS + FLOAT8)
def test_the_default_atol_does_not_pass_zeros_for_tiny_values(device, name):
    values, zeros = tiny_values(name), ts.zeros(1000, name, device=device)
    for pair in ((zeros, values), (values, zeros)):
        result = ts.compare(*pair)
        assert (result.ok, result.mismatches) == (False, 0)
        assert f"default atol={result.atol:g}" in str(result)
        assert ts.compare(*pair, atol=result.atol)
    assert ts.compare(ts.asarray(values, name, device=device), values)
    assert ts.compare(zeros, zeros)


@pytest.mark.parametrize("fault", [np.negative, np.flip, lambda x: 2 * x, lambda x: x * (x > 0)])
@pytest.mark.parametrize("scale", [2e-6, 1e-12, 1e-30])
def test_tiny_values_must_agree(fault, scale):
    expected = np.random.default_rng(0).uniform(-scale, scale, 500).astype("f4")
    assert not ts.compare(fault(expected), expected)
    assert ts.compare(expected * np.float32(1.01), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", *FLOAT8])
@pytest.mark.parametrize("other", ["float64", "bfloat16"])
def test_correct_rounding_of_tiny_values_passes(name, other):
    for exponent in range(-150, 0):
        values = cast(np.random.default_rng(0).normal(0, 2.0**exponent, 50), other)
        assert ts.compare(cast(widened(values), name), values), exponent
        assert ts.compare(values, cast(widened(values), name)), exponent


def test_the_default_atol_of_logits_does_not_pass_zeros_either():
    logits = np.random.default_rng(0).normal(0, 2e-3, (4, 100)).astype("f4")
    assert str(ts.compare_logits(0 * logits, logits)).startswith("FAIL: the values disagree")
    assert ts.compare_logits(0 * logits, logits, atol=0.01)
    assert ts.compare_logits(cast(logits, "float8_e4m3fn"), logits)


def test_underflow_passes_beside_a_value_that_is_rounded_further():
    values = np.append(np.full(100_000, 5e-4), 0.0405)
    assert ts.compare(cast(values, "float8_e4m3fn"), values)


def test_a_residue_of_rounding_passes_against_zeros():
    x = np.random.default_rng(0).normal(size=1000).astype("f4")
    assert ts.compare(x / 3 * 3 + 1 - 1 - x, np.zeros_like(x))


def test_one_tolerance_makes_the_other_zero():
    assert tolerance_of("float16", "float16", atol=0.5) == (0.5, 0)
    assert tolerance_of("float16", "float16", rtol=np.float32(0.5)) == (0, 0.5)


@pytest.mark.parametrize("name", ["atol", "rtol"])
def test_bad_tolerances(name):
    for value in (-1e-9, math.nan):
        with pytest.raises(ValueError, match=f"{name} is {value}"):
            ts.compare([1.0], [1.0], **{name: value})
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        ts.compare([1.0], [1.0], **{name: "0.1"})


@pytest.mark.parametrize("shapes", [((0,), ()), ((5, 1), (2,)), ((1, 3), (3,)), ((0, 2), (0, 3))])
def test_nothing_is_broadcast(shapes):
    with pytest.raises(ValueError, match=".*".join(re.escape(str(shape)) for shape in shapes)):
        ts.compare(*map(np.ones, shapes), allow_empty=True)


def test_a_check_of_nothing_fails_unless_allowed(device):
    empty = ts.empty((3, 0), device=device)
    result = ts.compare(empty, empty)
    assert (result.ok, result.count, result.max_abs_index) == (False, 0, None)
    assert "allow_empty=True" in str(result)
    assert ts.compare(empty, empty, allow_empty=True)


def test_all_nan_fails_and_is_reported_when_allowed():
    nans = np.full(1234, np.nan)
    assert not ts.compare(nans, nans)
    result = ts.compare(nans, nans, equal_nan=True)
    assert (result.ok, result.nan_count) == (True, 1234)
    assert "NaN on both sides, passed by equal_nan=True: 1,234" in str(result)


def test_norms_of_zeros():
    zeros, ones = np.zeros(3), np.ones(3)
    metrics = [
        (result.rel_l2, result.cosine, result.max_rel_error)
        for result in map(ts.compare, (zeros, ones, zeros), (zeros, zeros, ones))
    ]
    assert metrics == [(0, 1, 0), (math.inf, 0, 0), (1, 0, 1)]


def test_check_raises_the_report():
    expected = np.arange(6.0).reshape(2, 3)
    actual = np.array([[0, 1, np.inf], [np.nan, 4.5, 5]])
    ts.compare(expected, expected).check()
    with pytest.raises(AssertionError) as raised:
        ts.compare(actual, expected, atol=0.25).check()
    assert str(raised.value).splitlines() == [
        "FAIL: 3 of 6 elements (50%) are outside atol=0.25, rtol=0; shape (2, 3)",
        "  NaN on one side: 1",
        "  infinities that do not match: 1",
        "  max abs error 0.5 at (1, 1), max rel error 0.125",
        f"  rel L2 {0.5 / math.sqrt(42):.6g}, cosine {44 / math.sqrt(46.25 * 42):.9g}",
        "  first mismatches: (0, 2), (1, 0), (1, 1)",
    ]


@pytest.mark.parametrize("error", [0.1234, 0.99949, 9.991e-7, 12345.0, 0.5])
def test_the_printed_tolerance_does_pass(error):
    atol = float(re.search(r"would pass with atol=(\S+),", str(ts.compare([error], [0.0])))[1])
    assert ts.compare([error], [0.0], atol=atol)
    assert not ts.compare([error], [0.0], atol=atol * 0.98)


def test_to_dict_is_strict_json():
    result = ts.compare(cast(np.array([[np.nan, 3]]), "bfloat16"), np.array([[1.0, 2]]))
    metrics = result.to_dict()
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert metrics["ok"] is False
    assert metrics["first_mismatches"] == [[0, 0], [0, 1]]
    assert (metrics["max_abs_error"], metrics["passing_atol"]) == (1, None)


def test_a_result_can_be_sent_to_another_process():
    result = ts.compare_logits([[1.0, 2]], [[1.0, 3]], max_kl=1)
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


@pytest.mark.parametrize("value", [-np.inf, np.inf])
def test_logits_without_a_finite_token_are_a_check_of_nothing(value):
    report = ts.compare_logits(np.full((2, 4), value), np.full((2, 4), value))
    assert not report
    assert "nothing was checked" in str(report)
