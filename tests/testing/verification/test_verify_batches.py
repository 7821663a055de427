"""Outputs are compared in batches, which must not change what is found of each."""

import tracemalloc

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tenspan.testing.verification import batches
from tests.support.oracles import cast, widened
from tests.support.runs import edited, kinds, log_softmax, places, put, shift, toy_model, toy_run


@pytest.fixture
def batches_of(monkeypatch):
    return lambda rows: monkeypatch.setattr(batches, "BATCH_ROWS", rows)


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
def test_each_output_gets_its_own_metrics(device, vocab_size, batches_of):
    batches_of(200)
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


def memory(requests, steps, scale):
    """For each row, the bytes that the report keeps; then all those needed beyond it."""
    logits = np.random.default_rng(0).normal(0, 3, (steps, 4)).astype("f4")
    golden = tt.Run([[1, 2]] * requests)
    run = golden.blank()
    for request in golden.prompts:
        for side, rows in ((golden, logits), (run, scale * logits)):
            side.add(request, logits.argmax(-1), logits=rows, log_probs=log_softmax(rows).max(-1))
    tt.verify(golden, run, "bf16")  # imports what it needs
    tracemalloc.start()
    try:
        report = tt.verify(golden, run, "bf16")
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report.ok == (scale == 1)
    return kept / (requests * steps), peak - kept


@pytest.mark.parametrize(
    ("requests", "steps", "scale", "row_bytes"),
    [(400, 500, 1, 16), (400, 500, 1.1, 16), (1, 200_000, 1, 40)],
)
def test_scratch_is_one_batch_and_a_few_numbers_a_row(requests, steps, scale, row_bytes):
    kept, scratch = memory(requests, steps, scale)
    assert kept < 44  # The page needs a token, a factor, a KL divergence and two log-probs.
    one_batch = memory(40, 500, scale)[1]
    assert one_batch < 2**21
    assert scratch < one_batch + row_bytes * requests * steps


@pytest.mark.parametrize("policy", ["exact", "bf16"])
@pytest.mark.parametrize(
    ("edit", "failure"),
    [
        (put("logits", (7, 0), -np.inf), ("logits", 1, 0, 7)),
        (put("logits", slice(4, 8), np.nan), ("logits", 1, 0, 4)),
        (shift("logits", (slice(5, 8), 0), 9), ("logits", 1, 0, 5)),
        (put("context_logits", (2, 0), np.nan), ("context_logits", 1, 0, -1)),
        (put("tokens", 5, 49), ("sampler", 1, 0, 5)),
    ],
)
def test_a_fault_in_a_later_piece_keeps_its_step(policy, edit, failure, batches_of):
    golden = toy_run()
    run = edited(golden, edit, at=1)
    cases = [(golden, run), (tt.score(toy_model, run), run), (edited(golden, keep=()), run)]
    cases.append((golden, edited(run, keep=())))
    whole = [tt.verify(*case, policy) for case in cases]
    assert failure in places(whole[0])
    batches_of(2)
    for case, expected in zip(cases, whole, strict=True):
        report = tt.verify(*case, policy)
        assert places(report) == places(expected)
        assert [f.message for f in report.failures] == [f.message for f in expected.failures]
        stats = (np.array(list(each.stats.values()), float) for each in (report, expected))
        np.testing.assert_allclose(*stats, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("plain_rows", "is_named"), [(200, True), (1200, False)])
def test_a_temperature_is_judged_by_rows_from_the_whole_run(plain_rows, is_named):
    expected = np.random.default_rng(0).normal(0, 3, (3000, 20)).astype("f4")
    pairs = [(expected[:plain_rows],) * 2, (expected[plain_rows:] / 0.8, expected[plain_rows:])]
    report = tt.verify(*runs_of(pairs), "bf16")
    assert not report
    assert ("a temperature of 0.8 " in str(report)) == is_named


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
