"""Which errors diff passes, fails, or leaves in doubt."""

import ml_dtypes
import numpy as np
import pytest

import tenspan as ts
from tenspan.testing import diff
from tests.support.diffs import BFLOAT16, normal, one


@pytest.mark.parametrize(
    ("where", "limit", "label"),
    [(np.s_[:], 4, "rel L2"), (np.s_[5], 8, "worst row"), (np.s_[:, 5], 32, "worst column")],
)
@pytest.mark.parametrize(("precision", "eps"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_each_limit_is_its_multiple_of_eps(where, limit, label, precision, eps):
    for share, ok in [(0.99, True), (1.01, False)]:
        expected = np.ones((100, 100), np.float32)
        actual = expected.copy()
        actual[where] += share * limit * eps
        found = one(expected, actual, precision=precision)
        assert found.ok == ok
    assert found.problem.startswith(label)


def test_the_coarser_dtype_decides_on_either_side():
    fine = normal(16, 64)
    assert diff(fine, fine.astype(BFLOAT16))
    assert diff(fine.astype(BFLOAT16), fine)
    widened = diff(fine, fine.astype(BFLOAT16).astype(np.float32))
    assert not widened
    assert "--precision float16 would pass" in widened.notes[0]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_zeros_fail_however_coarse_the_format(name):
    expected = ts.asarray(normal(8, 8) + 3, name)
    assert diff(expected, expected)
    assert not diff(expected, ts.zeros((8, 8), name))


@pytest.mark.parametrize("mask", [-1e4, -65504, -1e9, -3.38e38])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_finite_masks_hide_no_error(mask, dtype):
    scores, noise = 3 * normal(4, 64, 64), 1e-2 * normal(4, 64, 64, seed=1)
    is_masked = np.triu(np.ones((64, 64), bool), 9) | (np.arange(64) >= 60)

    def masked(x):
        return (x + np.float32(mask) * is_masked).astype(dtype)

    expected = scores + np.float32(mask) * is_masked
    assert diff(expected, masked(scores))
    assert not diff(expected, masked(scores[::-1]))
    found = one(expected, masked(1.2 * scores))
    assert (found.ok, found.rel_l2) == (False, pytest.approx(0.2, rel=0.01))
    assert diff(expected, masked(scores - noise), baseline=masked(scores + noise))
    assert not diff(expected, masked(scores + 9 * noise), baseline=masked(scores + noise))


@pytest.mark.parametrize("mask", [-np.inf, -1e4, -1e9])
@pytest.mark.parametrize(
    ("change", "verdict", "hint"),
    [
        (lambda x: x + 0.3 * normal(16, 2000, seed=1), "inconclusive", ""),
        (lambda x: 1.2 * x, "fail", "scaled by 1.2"),
        (lambda x: x + normal(2000, seed=1), "fail", "missing bias"),
        (lambda x: x * np.where(np.arange(16) == 5, 2, 1)[:, None], "fail", "one bad row (5)"),
        (lambda x: np.roll(x, 1, 0), "fail", "shifted by one row"),
    ],
)
def test_the_rounding_of_a_mask_is_no_pattern_and_hides_none(mask, change, verdict, hint):
    logits, masks = 3 * normal(16, 2000), np.full((16, 64), mask)
    expected, actual = (np.hstack([x, masks], dtype=np.float32) for x in (logits, change(logits)))
    found = one(expected, actual.astype(BFLOAT16))
    assert (found.verdict, bool(found.hint)) == (verdict, bool(hint))
    assert (found.hint or "").startswith(hint)


@pytest.mark.parametrize("huge", [1e9, np.finfo(np.float32).max, [1e9, -1e30], [-1e4, -1e30]])
@pytest.mark.parametrize("size", [1, 1000])
def test_other_huge_values_hide_no_error(huge, size):
    expected, actual = size * normal(4, 8), size * normal(4, 8, seed=1)
    expected[:, 2:] = actual[:, 2:] = np.resize(huge, 6)
    assert not diff(expected, actual)
    assert not diff(expected, actual, atol=1e-3)
    assert diff(expected, expected.astype(np.float64) * (1 + 1e-7), precision="float32")


def test_integers_are_exact_whatever_the_precision():
    expected = np.full((2, 500), 2**60)
    actual = expected.copy()
    actual[1, 7] += 1
    found = one(expected, actual, precision="bfloat16")
    assert (found.ok, found.max_abs_error, found.max_abs_index) == (False, 1, (1, 7))
    assert diff(np.int32([1, 2]), np.int64([1, 2]))
    ids = np.arange(1000, 1100)
    assert diff(ids, np.float32(ids), precision="float16")
    assert not diff(ids, np.float32(ids + 1), precision="float16")
    assert not diff(np.array([True, False]), np.array([True, True]))


@pytest.mark.parametrize("dead", [1, 90])
def test_noise_in_dead_columns_passes(dead):
    expected = np.ones((10, 100), np.float32)
    expected[:, :dead] = 0
    assert one(expected, expected + 1e-3, precision="bfloat16").ok


def test_an_error_in_a_row_of_zeros_fails():
    expected = np.ones((4, 4))
    expected[1] = 0
    assert one(expected, expected).ok
    assert one(expected, expected + 1e-3, precision="bfloat16").worst_row == np.inf


@pytest.mark.parametrize("options", [{}, {"atol": 1e9}, {"precision": "bfloat16"}])
@pytest.mark.parametrize(
    ("expected", "actual", "ok"),
    [
        (1, np.nan, False),
        (np.nan, 1, False),
        (np.nan, np.nan, False),
        (1, np.inf, False),
        (np.inf, -np.inf, False),
        (-np.inf, -np.inf, True),
    ],
)
def test_only_a_matching_infinity_passes(expected, actual, ok, options):
    assert one(np.float32([1, expected]), np.float32([1, actual]), **options).ok == ok


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("beside", ["nothing", "a huge channel", -np.inf, -1e4])
def test_one_element_that_is_200_rounding_steps_off_fails(dtype, beside):
    expected = normal(1, 300, 2048)
    expected[0, 250, 77] = 1.5
    if beside != "nothing":
        expected[..., 0] = 30 if beside == "a huge channel" else beside
    actual = expected.astype(dtype)
    assert diff(expected, actual)
    actual[0, 250, 77] += 200 * ml_dtypes.finfo(dtype).eps
    found = diff(expected, actual)
    assert found.tensors[0].problem.startswith("element (0, 250, 77) is")
    assert f"--precision {np.dtype(dtype).name} would pass" not in str(found)
    assert "only at" not in str(found)
    assert diff(expected, actual, slack=2)
    assert diff(expected, actual, baseline=actual.copy())


@pytest.mark.parametrize("dead", [0, -np.inf, -1e9])
def test_a_small_value_in_a_sparse_row_is_no_outlier(dead):
    expected = np.full((20, 20_000), dead, np.float32)
    expected[:, :3], expected[0, 9] = 8, 1e-3
    (actual := expected.copy())[0, 9] += 0.1
    assert diff(expected, actual, precision="bfloat16")


def second_best_on_top(logits):
    rows, order = np.arange(len(logits)), logits.argsort(1)
    swapped = logits.copy()
    swapped[rows, order[:, -1]] = logits[rows, order[:, -2]]
    swapped[rows, order[:, -2]] = logits[rows, order[:, -1]]
    return swapped


def best_token_lost(logits):
    return np.where(logits == logits.max(1, keepdims=True), logits - 10, logits)


@pytest.mark.parametrize("offset", [0, -100])  # GPT-2's logits lie near -100.
@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        (32, second_best_on_top),
        (32, best_token_lost),
        (2, lambda x: np.where(np.arange(x.shape[1]) == 5, x.max() + 1, x)),
    ],
)
def test_logits_whose_top_token_is_wrong_in_most_rows_fail(rows, fault, offset):
    expected = 4 * normal(rows, 32_000) + offset
    assert diff(expected, expected.astype(BFLOAT16))
    assert not diff(expected, fault(expected).astype(BFLOAT16))


@pytest.mark.parametrize(("earlier_error", "verdict"), [(0.0, "fail"), (0.2, "inconclusive")])
def test_one_changed_top_is_no_sure_fault_after_an_element_as_far_off(earlier_error, verdict):
    """A decode step's hidden rows have a largest value too, which rounding can change."""
    earlier, row = np.ones((2, 1, 768), np.float32)
    row[0, :2] = 3, 2.7
    rounded = earlier + earlier_error * (np.arange(768, dtype=np.float32) == 9)
    actual = {"earlier": rounded, "row": second_best_on_top(row)}
    found = diff({"earlier": earlier, "row": row}, actual, precision="bfloat16")
    assert "top token" in found.tensor("row").problem
    assert found.verdict == verdict


def test_changed_top_tokens_are_counted():
    expected = 4 * normal(40, 32_000)
    actual = np.concatenate([second_best_on_top(expected[:35]), expected[35:]])
    assert one(expected, actual, precision="bfloat16").problem.endswith("in 35 of 40 rows")
    assert diff(expected, actual, baseline=second_best_on_top(expected))


def test_a_near_tie_that_flips_in_every_copy_of_a_row_passes():
    expected = np.tile(normal(1, 1000), (64, 1))
    expected[:, :2] = 8, 7.9
    assert diff(expected, second_best_on_top(expected), precision="bfloat16")


def test_ties_that_rounding_makes_are_no_change_of_top_token():
    flat = 1 + normal(200, 500) / 1024
    assert diff(flat, flat.astype(BFLOAT16), slack=0.25)


def test_a_precision_is_suggested_only_if_it_would_pass():
    x = normal(16, 64)
    expected, actual = {"a": x, "b": x}, {"a": x + 1e-4 * normal(16, 64, seed=1), "b": x}
    assert "--precision float16 would pass" in str(diff(expected, actual))
    assert "would pass" not in str(diff(expected | {"c": x}, actual))
    actual["b"] = (x + 0.01 * normal(16, 64, seed=2)).astype(BFLOAT16)
    assert "--precision bfloat16 would pass" in str(diff(expected, actual))


def test_a_tolerance_judges_elements_instead():
    expected = normal(1, 4, 4) + 5
    actual = expected.copy()
    actual[0, 2, 3] += 0.01
    assert diff(expected, actual, atol=0.011)
    assert diff(expected, actual, rtol=0.011)
    found = one(expected, actual[0], atol=0.009)
    assert (found.ok, found.mismatches, found.first_mismatches) == (False, 1, ((0, 2, 3),))


def test_a_baseline_allows_twice_its_errors():
    expected, noise = normal(16, 64), 1e-3 * normal(16, 64, seed=1)
    assert diff(expected, expected + 1.9 * noise, baseline=expected + noise)
    assert not diff(expected, expected + 2.1 * noise, baseline=expected + noise)


def test_slack_multiplies_the_limits_but_never_lets_zeros_pass():
    expected, noise = normal(16, 64), 1e-3 * normal(16, 64, seed=1)
    assert diff(expected, expected + 5.9 * noise, baseline=expected + noise, slack=3)
    assert not diff(expected, expected + 6.1 * noise, baseline=expected + noise, slack=3)
    assert one(expected, expected, precision="bfloat16", slack=2).limits == (1 / 16, 1 / 8, 1 / 2)
    assert not diff(expected, 0 * expected, slack=1e9)
    assert not diff(expected, 0 * expected, baseline=expected + noise, slack=1e9)


def test_errors_without_a_pattern_make_the_sharpest_jump_a_suspect():
    x, noise = normal(16, 64), normal(16, 64, seed=1) / 32
    levels = {"fine": 0.5, "noisy": 1.2, "noisier": 1.5, "fault": 6, "after": 9}
    actual = {name: x + level * noise for name, level in levels.items()}
    expected = dict.fromkeys(levels, x)
    found = diff(expected, actual, precision="bfloat16")
    assert (found.verdict, found.first_bad, found.bad) == ("inconclusive", None, [])
    assert found.suspect == "fault"
    assert "tenspan replay" in str(found)
    assert not found


def test_an_exact_baseline_still_allows_float32_rounding_but_no_more():
    expected = normal(16, 64)
    assert diff(expected, np.nextafter(expected, 9), baseline=expected)
    assert not diff(expected, expected.astype(BFLOAT16), baseline=expected)


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        ({"y": normal(4, 8)}, "lacks 'x'"),
        ({"x": normal(5, 8)}, "shape"),
        ({"x": normal(4, 8, seed=1)}, "same input"),
        ({"x": normal(4, 8) * np.nan}, "NaN"),
    ],
)
def test_a_baseline_that_would_excuse_anything_is_refused(baseline, cause):
    with pytest.raises(ValueError, match=cause):
        diff({"x": normal(4, 8)}, {"x": normal(4, 8)}, baseline=baseline)


def test_a_nan_in_the_expected_dump_is_not_blamed_on_the_baseline():
    found = one(np.float32([np.nan, 1]), np.float32([1, 1]), baseline=np.float32([1, 1]))
    assert "NaN" in found.problem


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        (lambda rows: rows, True),
        (lambda rows: rows + 0.5, True),
        (lambda rows: rows * 0 - 100, False),
        (lambda rows: (rows + 100) / 2 - 100, False),
        (lambda rows: np.vstack([rows[:-1], rows[-1, ::-1]]), False),
    ],
)
@pytest.mark.parametrize("masks", [[], [-np.inf] * 48, [-1e9] * 48])
def test_logits_on_a_large_offset_are_judged_without_it(change, passes, masks):
    logits = np.random.default_rng(0).normal(-100, 2, (8, 2000))
    expected, actual = (
        ts.asarray(np.hstack([rows, [masks] * 8], dtype=np.float32))
        for rows in (logits, change(logits))
    )
    assert diff({"logits": expected}, {"logits": actual.astype("bfloat16")}).ok == passes


@pytest.mark.parametrize(("error", "verdict"), [(0, "pass"), (0.1, "pass"), (1, "inconclusive")])
def test_logits_whose_offset_hides_their_error_do_not_pass(error, verdict):
    """Pythia's logits lie near 1,060, but for a few dead tokens. Without rope they are 1.6 off."""
    logits = 1060 + 3 * normal(2, 5000)
    logits[:, -20:] = 0
    actual = (logits + error * normal(2, 5000, seed=1)).astype(np.float16)
    assert diff({"logits": logits}, {"logits": actual}).verdict == verdict


@pytest.mark.parametrize("last", [0, -1e4])
@pytest.mark.parametrize(("offset", "verdict"), [(-100, "pass"), (1060, "inconclusive")])
def test_logits_that_their_own_rounding_ruins_do_not_pass(offset, verdict, last):
    """Near 1,060, bfloat16 has steps of 8, which would hide a skipped layer too."""
    logits = offset + 3 * normal(2, 5000)
    logits[:, -20:] = last
    rounded = ts.asarray(logits).astype("bfloat16")
    assert diff({"logits": logits}, {"logits": rounded}).verdict == verdict


def test_an_outlier_that_an_activation_brings_out_is_no_proof_of_a_fault():
    before = 8 * normal(64, 4096) - 60
    before[3, 5] = 0.2
    rounded = before + 0.2 * normal(64, 4096, seed=1)
    rounded[3, 5] = 0.5
    floor = 0.2 * np.sign(normal(64, 4096, seed=2))
    expected, actual = (
        {"fc": t, "act": np.maximum(t, 0.2) - 0.2 + floor} for t in (before, rounded)
    )
    found = diff(expected, actual, precision="bfloat16")
    assert "element (3, 5)" in found.tensor("act").problem
    assert found.verdict == "inconclusive"


def test_one_of_two_requests_is_a_pattern():
    expected = np.random.default_rng(0).normal(size=(2, 1, 64)).astype(np.float32)
    actual = expected.copy()
    actual[1] += np.random.default_rng(1).normal(0, 0.02, 64)
    dumps = ({"embed": np.ones((2, 1, 8), np.float32), "mlp": t} for t in (expected, actual))
    assert diff(*dumps).verdict == "fail"


@pytest.mark.parametrize(("error", "verdict"), [(6e-4, "inconclusive"), (0.03, "fail")])
def test_attention_may_amplify_float32s_rounding_in_one_row(error, verdict):
    """A correct Pythia has a row that is 6e-4 off, after tensors that are 2e-7 off."""
    expected = {"qkv": normal(1, 4, 512), "dense": normal(1, 4, 512, seed=1)}
    actual = {name: t * (1 + 2e-7 * normal(*t.shape, seed=2)) for name, t in expected.items()}
    actual["dense"][0, 3] += error * normal(512, seed=3)
    assert diff(expected, actual).verdict == verdict


def test_one_of_two_rows_is_no_pattern():
    """A rotary table in bfloat16 is exact at position 0, so position 1 has all of its error."""
    angles = np.arange(2)[None, :, None] * 1e4 ** -(np.arange(32) / 32)
    expected = np.cos(angles).astype(np.float32)
    rounded = ts.asarray(expected).to(dtype=ts.bfloat16).to(dtype=ts.float32)
    dumps = ({"embed": np.ones((1, 2, 8), np.float32), "rotary": t} for t in (expected, rounded))
    assert diff(*dumps).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([[0.006, -0.003]], [[0.0064, -0.0032]]),
        ([[0.5, -0.5], [0.4, 0.1], [0.01, 0.0108]], [[0.5, -0.5], [0.4, 0.1], [0.0096, 0.0112]]),
    ],
    ids=["a scale", "a tie"],
)
def test_two_logits_of_a_classifier_show_no_pattern(expected, actual):
    """Each is a sum of larger terms, so rounding moves it by far more than its own last digit."""
    features = np.random.default_rng(0).normal(size=(len(expected), 64)).astype(np.float32)
    wide = {"pooler": features, "classifier": np.float32(expected)}
    narrow = {"pooler": features, "classifier": np.float32(actual)}
    narrow = {name: ts.asarray(t).to(dtype=ts.bfloat16) for name, t in narrow.items()}
    assert diff(wide, narrow).verdict != "fail"


@pytest.mark.parametrize("where", [np.s_[5], np.s_[:, 5]])
@pytest.mark.parametrize(("factor", "verdict"), [(3.4, "pass"), (7, "fail")])
def test_a_baseline_allows_more_in_one_row_or_column(where, factor, verdict):
    """Eager and fused attention in bfloat16 differ by up to 3.4 times there."""
    expected = np.sign(normal(16, 64))
    noise = 1e-3 * np.sign(normal(16, 64, seed=1))
    larger = noise.copy()
    larger[where] *= factor
    assert diff(expected, expected + larger, baseline=expected + noise).verdict == verdict


@pytest.mark.parametrize(("width", "verdict"), [(10, "inconclusive"), (50, "fail")])
def test_the_best_log_probs_are_no_offset_with_a_shape_on_it(width, verdict):
    expected = np.linspace([-3.6], [-4.4], width, axis=1, dtype=np.float32)
    actual = (expected + 0.08 * (-1) ** np.arange(width)).astype(BFLOAT16)
    assert diff(expected, actual).verdict == verdict


def test_the_best_tokens_probability_is_no_bad_element():
    logits = normal(5000)
    logits[7] = 9
    errors = 0.08 * normal(5000, seed=1)
    errors[7] = 0.15
    expected, actual = (np.exp(row) / np.exp(row).sum() for row in (logits, logits + errors))
    assert diff(expected, actual.astype(BFLOAT16)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("rows", "size", "times", "passes"),
    [(1, 0.004, 4, True), (1, 0.004, 7, False), (1, 0.01, 4, False), (16, 0.004, 4, False)],
)
def test_a_lone_row_may_be_further_from_a_baseline_within_plain_rounding(rows, size, times, passes):
    expected, error = normal(rows, 512), size * normal(rows, 512, seed=1)
    baseline, port = ((expected + n * error).astype(BFLOAT16) for n in (1, times))
    assert diff(expected, port, baseline=baseline).ok == passes
