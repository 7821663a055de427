"""What `pow` should give: the power in float64, rounded once to the dtype."""

import numpy as np

from tests.support.oracles import assert_same_bits, cast, widened

# The error of the float64 power, in ulps: glibc's is below one, and CUDA documents two.
MAX_ULPS = {"cpu": 1, "cuda": 2}


def float64_pow(values, exponent):
    """With an array for the exponent, NumPy takes no short cut such as sqrt(-inf)."""
    with np.errstate(all="ignore"):
        return np.power(widened(values), np.full(values.shape, float(exponent)))


def assert_rounded_once(result, exact, device, exponent):
    """CUDA's pow may miss a tie either way. The GPU avoids it for 0.5 and small integers."""
    expected = cast(exact, result.dtype.name)
    if device == "cuda" and not (exponent == 0.5 or exponent in range(-99, 100)):
        for factor in (1 - 2**-50, 1 + 2**-50):
            with np.errstate(all="ignore"):
                nearby = cast(exact * factor, result.dtype.name)
            expected = np.where(widened(result) == widened(nearby), nearby, expected)
    numbers = ~np.isnan(exact)  # The sign of a NaN that pow makes depends on the machine.
    assert_same_bits(result[numbers], expected[numbers], f"{exponent=}")
    np.testing.assert_array_equal(widened(result[~numbers]), widened(expected[~numbers]))
