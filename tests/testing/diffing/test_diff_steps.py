"""Dumps of a decode loop's own steps, which remember no inputs."""

import ml_dtypes
import numpy as np
import pytest

from tenspan.testing import diff

STEPS, VOCABULARY, TIE = 10, 1200, 3
LAYOUTS = {
    "with tokens": lambda rows: {
        f"{name}#{n + 1}".removesuffix("#1"): t
        for n, row in enumerate(rows)
        for name, t in (("logits", row[None]), ("token", np.argmax(row[None], 1)))
    },
    "numbered": lambda rows: {f"step{n}.logits": row for n, row in enumerate(rows)},
    "steps first": lambda rows: {"logits": rows[:, None]},
    "steps second": lambda rows: {"logits": rows[None], "tokens": rows.argmax(1)},
    "tokens first": lambda rows: {"tokens": rows.argmax(1), "logits": rows},
    "as generate gives them": lambda rows: {
        "attention_mask": np.ones(4, bool),
        "sequences": np.append([7, 8, 9], rows.argmax(1)),
        "scores": rows,
    },
    "the best few": lambda rows: {
        "chosen": rows.argmax(1),
        "top_log_probs": np.sort(rows.astype(np.float32))[:, -5:].astype(rows.dtype) - 5,
    },
    "stacked states": lambda rows: {"hidden": rows[:, 2:], "logits": rows},
    "states, then an output": lambda rows: {
        **{f"hidden{n}": row for n, row in enumerate(rows)},
        "tokens": rows.argmax(1),
    },
    "hidden states": lambda rows: {
        name: t
        for n, row in enumerate(rows)
        for name, t in ((f"hidden{n}", row), (f"token{n}", np.argmax(row[None], 1)))
    },
}
in_each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def normal(seed, rows=STEPS):
    return np.random.default_rng(seed).standard_normal((rows, VOCABULARY), np.float32)


def rounded(rows):
    return rows.astype(ml_dtypes.bfloat16)


def steps(seed, *, flips=False, follows=False):
    """It `flips` the near tie, and `follows` that token if it is not fed the expected one."""
    rows = normal(0) + bool(seed) * 0.006 * normal(seed)
    rows[:, 0] = 6
    rows[TIE, 1] = 6 + (0.04 if flips else -0.04)
    if follows:
        rows[TIE + 1 :] = 0.8 * rows[TIE + 1 :] + 0.3 * normal(9)[TIE + 1 :]
    return rounded(rows) if seed else rows


@in_each_layout
def test_a_port_that_goes_on_from_another_token_is_inconclusive(layout):
    expected, port = layout(steps(0)), layout(steps(1, flips=True, follows=True))
    for found in (diff(expected, port), diff(expected, port, baseline=layout(steps(2)))):
        assert found.verdict == "inconclusive"
        assert "may continue other tokens" in found.doubt


@in_each_layout
def test_a_baseline_that_goes_on_from_another_token_lets_no_fault_pass(layout):
    port, baseline = steps(1), steps(2, flips=True, follows=True)
    port[TIE + 1 :] *= 1.2
    assert diff(layout(steps(0)), layout(port), baseline=layout(baseline)).verdict == "inconclusive"


@in_each_layout
def test_a_changed_top_alone_hides_no_later_step(layout):
    expected, port, baseline = layout(steps(0)), steps(1), layout(steps(2, flips=True))
    assert diff(expected, layout(port), baseline=baseline)
    port[TIE + 1 :] *= 1.5
    assert diff(expected, layout(port), baseline=baseline).verdict == "fail"


@in_each_layout
def test_an_error_that_jumps_with_no_changed_top_fails(layout):
    found = diff(layout(steps(0)), layout(steps(1, follows=True)), baseline=layout(steps(2)))
    assert found.verdict == "fail"


def test_the_best_ids_of_every_step_may_be_in_another_order():
    def dump(seed):
        best = np.argsort(-steps(seed).astype(np.float32))[:, :30]
        pairs = enumerate(zip(steps(seed), best, strict=True), 2)
        return {
            f"{k}#{n}": t for n, pair in pairs for k, t in zip(("logits", "ids"), pair, strict=True)
        }

    found = diff(dump(0), dump(1), baseline=dump(2))
    assert sum(not tensor.ok for tensor in found.tensors) > STEPS / 2
    assert found.verdict == "inconclusive"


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


def test_a_whole_output_may_differ_after_the_only_logits():
    def dump(seed, tokens):
        return {"logits": steps(seed)[:1], "tokens": np.int64([tokens])}

    found = diff(dump(0, range(9)), dump(1, [0, *range(50, 58)]), baseline=dump(2, range(9)))
    assert found.verdict == "inconclusive"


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
