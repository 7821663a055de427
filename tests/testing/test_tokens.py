"""The small helpers for writing an engine's tests."""

import math

import pytest

import tenspan as ts
from tenspan import testing as tt


def test_almost_equal():
    assert tt.almost_equal(100.109, 100)
    assert not tt.almost_equal(100.111, 100)
    assert tt.almost_equal(1, 2, atol=0, rtol=0.5)
    assert not tt.almost_equal(2, 1, atol=0, rtol=0.5)
    assert tt.almost_equal(-math.inf, -math.inf)
    assert not tt.almost_equal(0, -math.inf)
    assert not tt.almost_equal(math.nan, math.nan)


def test_token_helpers():
    assert tt.prompt_lengths([[1, 0, 2, 0], [0, 0, 0, 0], [1, 2, 3, 4]], 0) == [3, 0, 4]
    assert tt.consecutive_tokens(5, 4, first=2) == [2, 3, 0, 1, 2]
    assert tt.Run({"a": [1], "b": [2, 3]}).prompt_for(5) == ("b", [2, 3])


@pytest.mark.parametrize(("dtype", "slack"), [(ts.float32, 1e-6), (ts.float16, 1e-3)])
def test_random_logits(dtype, slack):
    row = tt.random_logits(1000, dtype, seed=1)
    assert (row.shape, row.dtype) == ((1000,), dtype)
    assert min(row.tolist()) >= 0
    assert sum(row.tolist()) == pytest.approx(1, abs=slack)
    assert row.tolist() == tt.random_logits(1000, dtype, seed=1).tolist()
    assert row.tolist() != tt.random_logits(1000, dtype).tolist()
