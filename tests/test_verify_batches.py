"""Outputs are compared in batches, which must not change what is found of each."""

import tracemalloc

import numpy as np
import pytest
from oracles import cast, widened
from run_kit import edited, kinds, log_softmax, places, put, toy_run

import tenspan as ts
from tenspan import testing as tt
from tenspan.testing.checking import comparing


def runs_of(pairs, device="cpu"):
    golden = tt.Run([[1, 2]] * len(pairs))
    run = golden.blank()
    for request, (actual, expected) in enumerate(pairs):
        for side, logits in ((run, actual), (golden, expected)):
            side.add(request, expected.argmax(-1), logits=ts.asarray(logits, device=device))
    return golden, run


def noisy(rows, columns, name, rng):
    expected = rng.normal(0, 3, (rows, columns)).astype("f4")
    expected[range(rows), rng.integers(0, 1000, rows)] = 20
    return cast(expected + rng.normal(0, 0.002, expected.shape), name), expected


@pytest.mark.parametrize("vocab_size", [None, 1001])
def test_each_output_gets_its_own_figures(device, vocab_size, monkeypatch):
    monkeypatch.setattr(comparing, "BATCH_ROWS", 200)
    rng = np.random.default_rng(0)
    outputs = [(rows, 2048, "bfloat16") for rows in (90, 1, 70, 250)]
    outputs += [(80, 2048, "float32"), (60, 2051, "float32"), (100, 2051, "float32")]
    pairs = [noisy(*output, rng) for output in outputs]
    best = pairs[2][1][33].argmax()
    pairs[2][0][33, best] -= 7
    report = tt.verify(*runs_of(pairs, device), "bf16", vocab_size=vocab_size)
    assert places(report) == [("logits", 2, 0, 33)]

    kl, covariance, variance = [], 0, 0
    for pair in pairs:
        a, e = (widened(x)[:, :vocab_size] for x in pair)
        kl += list((np.exp(log_softmax(e)) * (log_softmax(e) - log_softmax(a))).sum(-1))
        centred = e - e.mean(-1, keepdims=True)
        covariance, variance = covariance + (centred * a).sum(), variance + (centred * e).sum()
    assert report.stats["max_kl"] == pytest.approx(max(kl), rel=1e-5)
    assert report.stats["mean_kl"] == pytest.approx(np.mean(kl), abs=1e-7)
    assert report.stats["scale"] == pytest.approx(abs(covariance / variance - 1), abs=1e-6)


def test_exact_names_the_first_mismatch_of_each_output(device):
    pairs = [noisy(50, 1500, "float32", np.random.default_rng(seed)) for seed in range(3)]
    pairs = [(expected.copy(), expected) for _, expected in pairs]
    pairs[1][0][7, 1200:] -= 1
    pairs[2][0][49, 1499] -= 1
    report = tt.verify(*runs_of(pairs, device))
    assert places(report) == [("logits", 1, 0, 7), ("logits", 2, 0, 49)]
    assert [failure.message.split()[1] for failure in report.failures] == ["1200", "1499"]


def test_a_report_keeps_a_few_numbers_for_a_row():
    rows, requests = 1000, 20
    golden, run = runs_of([(np.eye(4, dtype="f4")[np.zeros(rows, int)],) * 2] * requests)
    tracemalloc.start()
    try:
        report = tt.verify(golden, run, "bf16")
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert report
    assert kept < 40 * rows * requests  # its token, factor, KL divergence and slope


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize(("scale", "found"), [(1, set()), (1.03, {"scale"})])
def test_finite_masks_do_not_hide_a_scale(device, mask, scale, found):
    actual, expected = noisy(40, 1003, "float32", np.random.default_rng(1))
    actual *= scale
    actual[:, -3:] = expected[:, -3:] = mask
    assert kinds(tt.verify(*runs_of([(actual, expected)] * 2, device), "bf16")) == found


@pytest.mark.parametrize("policy", ["exact", "bf16"])
def test_faults_that_both_sides_share_still_fail(policy):
    golden = toy_run()
    assert "token" in kinds(tt.verify(golden, golden, policy, vocab_size=1))
    filler = edited(golden, put("tokens", 3, -1), at=1, keep=())
    assert places(tt.verify(filler, filler, policy)) == [("token", 1, 0, 3)]
    infinite = edited(golden, put("log_probs", 2, np.inf), at=1)
    assert places(tt.verify(infinite, infinite, policy)) == [("log_probs", 1, 0, 2)]
