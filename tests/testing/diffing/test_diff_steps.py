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


def test_a_whole_output_may_differ_after_the_only_logits():
    def dump(seed, tokens):
        return {"logits": steps(seed)[:1], "tokens": np.int64([tokens])}

    found = diff(dump(0, range(9)), dump(1, [0, *range(50, 58)]), baseline=dump(2, range(9)))
    assert found.verdict == "inconclusive"


@pytest.mark.parametrize("stored", [np.int64, np.float32])
@pytest.mark.parametrize(("last", "verdict"), [(47832, "pass"), (47833, "inconclusive")])
def test_ids_that_are_stored_as_floats_pass_only_if_they_are_equal(stored, last, verdict):
    expected = {"tokens": stored([30262, 20198, 47832])}
    actual = {"tokens": np.float32([30262, 20198, last])}
    assert diff(expected, actual).verdict == verdict
    assert diff(expected, actual, baseline=dict(expected)).verdict == verdict
