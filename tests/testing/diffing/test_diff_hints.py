"""The hints that name a fault by the shape of its error."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.support.diffs import BFLOAT16, normal, one


def zeroed(x, where):
    x = x.copy()
    x[where] = 0
    return x


@pytest.mark.parametrize(
    ("shape", "fault", "hint"),
    [
        ((24, 64), lambda x: 1.05 * x, "scaled by 1.05"),
        ((24, 64), lambda x: -x, "scaled by -1"),
        ((24, 64), lambda x: 0 * x, "all zeros"),
        ((2, 12, 64), lambda x: x - normal(64, seed=1), "missing bias"),
        (
            (24, 64),
            lambda x: np.roll(x, 1, 0),
            "shifted by one row (actual's i is expected's i - 1",
        ),
        (
            (2, 9, 8),
            lambda x: np.roll(x, -1, 1),
            "shifted by one row (actual's i is expected's i +",
        ),
        ((64,), lambda x: np.roll(x, 1), "shifted by one element"),
        ((24, 24), lambda x: x.T, "transposed"),
        ((24, 64), lambda x: x.T, "transposed"),
        ((24, 64), lambda x: x.T.reshape(24, 64), "transposed"),
        ((3, 5, 8), lambda x: x.swapaxes(0, 1), "transposed (axes -3 and -2)"),
        ((24, 64), lambda x: x.reshape(24, 4, 16), "the same values in another shape"),
        ((2, 12, 64), lambda x: zeroed(x, (1, 3)), "one bad row (1, 3)"),
        ((24, 64), lambda x: zeroed(x, np.s_[:, 9]), "one bad column (9)"),
    ],
)
def test_a_hint_names_the_fault_through_rounding(shape, fault, hint):
    expected = normal(*shape)
    assert one(expected, fault(expected).astype(BFLOAT16)).hint.startswith(hint)


@pytest.mark.parametrize(("noise", "hinted"), [(0.18, True), (0.23, False)])
def test_a_hint_must_leave_under_a_fifth_of_the_error(noise, hinted):
    expected = normal(64, 256)
    actual = expected * 1.1 + 0.1 * noise * normal(64, 256, seed=1)
    assert (one(expected, actual).hint is not None) == hinted


@given(hnp.array_shapes(min_dims=1, max_dims=3, min_side=8, max_side=20), st.integers(1, 99))
def test_noise_gets_no_hint(shape, seed):
    expected = normal(*shape)
    found = one(expected, expected + 0.1 * np.sign(normal(*shape, seed=seed)))
    assert (found.ok, found.hint) == (False, None)
