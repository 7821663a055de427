"""Tensors of a few rows or values, in which a correct port can be unlucky."""

import ml_dtypes
import numpy as np
import pytest

from tenspan.testing import diff

STEPS, VOCABULARY = 10, 1200


def normal(seed, rows=STEPS):
    return np.random.default_rng(seed).standard_normal((rows, VOCABULARY), np.float32)


def rounded(rows):
    return rows.astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(("noise", "verdict"), [(1, "inconclusive"), (3, "fail")])
def test_a_module_is_often_off_only_if_it_is_beyond_the_baselines_worst_call(noise, verdict):
    def dump(seed, sizes):
        rows = normal(0) + 1e-3 * np.float32(sizes)[:, None] * normal(seed)
        return {f"logits#{n}": row for n, row in enumerate(rows, 2)}

    baseline = dump(1, [5, 1] * 5)
    found = diff(dump(0, [0] * 10), dump(2, [1, 5 * noise] * 5), baseline=baseline)
    assert found.verdict == verdict


@pytest.mark.parametrize("name", ["logprob", "classifier"])
@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [(-0.022, -0.02003, "inconclusive"), (-2, -0.02003, "fail"), (-0.03, 0.01, "inconclusive")],
)
def test_one_score_near_zero_may_be_far_off_in_relative_terms(name, ours, theirs, verdict):
    expected, port, baseline = ({name: np.float32([x])} for x in (-0.02, ours, theirs))
    assert diff(expected, port, baseline=baseline).verdict == verdict


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("scale", "shift", "verdict"), [(1, 2, "inconclusive"), (16, 0, "fail")])
def test_the_offset_of_a_few_logits_may_move_but_not_their_scale(rows, scale, shift, verdict):
    expected = 2 * normal(0, rows) + 12
    port, baseline = (rounded(expected + 0.03 * normal(seed, rows)) for seed in (1, 2))
    port = rounded(scale * port.astype(np.float32) + shift)
    assert diff(expected, port).verdict == verdict
    assert diff(expected, port, baseline=baseline).verdict == verdict
    assert diff(expected, scale * expected + shift).verdict == "fail"


def test_one_unlucky_row_of_logits_on_a_large_offset_is_inconclusive():
    expected = 3 * normal(0, 24) - 100
    port, baseline = (expected + 0.05 * normal(seed, 24) for seed in (1, 2))
    port[7] += 1
    assert diff(expected, rounded(port), baseline=rounded(baseline)).verdict == "inconclusive"


@pytest.mark.parametrize(("error", "verdict"), [(0.3, "inconclusive"), (3, "fail")])
def test_a_column_may_be_an_unlucky_token_if_the_columns_are_few(error, verdict):
    expected = normal(0, 8).T
    port = expected.copy()
    port[:, 0] += error * normal(1, 1)[0]
    assert diff(expected, rounded(port)).verdict == verdict


@pytest.mark.parametrize(("width", "verdict"), [(64, "inconclusive"), (600, "fail")])
def test_a_few_short_rows_may_be_the_heads_of_one_unlucky_token(width, verdict):
    def dump(seed, noise):
        return rounded((normal(0, 12) + noise * normal(seed, 12))[:, :width])

    found = diff(normal(0, 12)[:, :width], dump(1, 0.035), baseline=dump(2, 0.01))
    assert found.verdict == verdict


@pytest.mark.parametrize(("noise", "verdict"), [(0.004, "inconclusive"), (0, "fail")])
@pytest.mark.parametrize("error", [0.1 * normal(1, 1)[0], 0.1 * normal(0, 1)[0]])
def test_one_row_may_be_unlucky_if_the_others_show_rounding_in_float32(error, noise, verdict):
    port = normal(0, 5) + noise * normal(2, 5)
    port[0] += error
    assert diff(normal(0, 5), port).verdict == verdict


def test_the_offset_of_logits_may_move_if_they_were_widened_from_16_bits():
    expected = 2 * normal(0, 1) + 12
    assert diff(expected, rounded(expected + 2).astype(np.float32)).verdict == "inconclusive"


@pytest.mark.parametrize(("convert", "verdict"), [(rounded, "inconclusive"), (np.copy, "fail")])
def test_a_few_float32_scores_may_move_after_a_rounded_tensor(convert, verdict):
    best = np.float32([0.31, 0.22, 0.13, 0.07, 0.03])
    expected = {"hidden": normal(0), "best": best}
    assert diff(expected, {"hidden": convert(normal(0)), "best": 1.2 * best}).verdict == verdict


@pytest.mark.parametrize(
    ("rows", "size", "verdict"), [(3, 1e-3, "inconclusive"), (3, 0.02, "fail"), (10, 1e-3, "fail")]
)
def test_a_few_rows_may_share_the_rounding_of_one_cached_token(rows, size, verdict):
    expected = {"values": normal(0, rows), "attention": normal(1, rows)}
    actual = expected | {"attention": expected["attention"] + size * normal(2, 1)}
    assert diff(expected, actual).verdict == verdict
