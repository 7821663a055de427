"""verify on the runs of real models."""

import json

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tests.support.runs import GOLDENS, edited, kinds, log_softmax, parts, sample


@pytest.mark.parametrize(
    ("golden", "run", "policy", "coverage"),
    [
        ("fp32", "batched", "exact", 1),
        ("fp32", "batched", "fp32", 1),
        ("beam4_fp32", "beam4_batched", "exact", 1),
        ("beam4_fp32", "beam4_batched", "fp32", 1),
        ("fp32", "fp16", "fp16", 0.93),
        ("fp32", "bf16", "bf16", 0.51),
        ("bf16.scored", "bf16", "bf16", 1),
        ("beam4_fp32", "beam4_bf16", "bf16", 0.64),
        ("beam4_bf16.scored", "beam4_bf16", "bf16", 1),
        ("t5_fp32", "t5_bf16", "bf16", 1),
        ("fp32", "w8", "w8a16", 0.69),
        ("sampled.scored", "sampled", "fp32", 1),
    ],
)
def test_correct_runs_pass(golden, run, policy, coverage):
    report = tt.verify(sample(golden), sample(run), policy)
    report.check()
    assert report.coverage == pytest.approx(coverage, abs=0.005)
    assert bool(report.divergences) == (coverage < 1)


@pytest.mark.parametrize(
    ("golden", "run", "policy", "cause", "failing"),
    [
        ("fp32", "bug_mask", "fp32", "padding", None),
        ("beam4_fp32", "beam4_bug_mask", "fp32", "padding", {"log_probs"}),
        ("t5_fp32", "t5_bug_mask", "fp32", "padding", None),
        ("fp32", "bug_position_decode", "fp32", "positions", None),
        ("fp32", "bug_position_decode", "bf16", "positions", None),
        ("fp32", "fp16_bug_kv_slot", "fp16", "cache", None),
        ("fp32", "bf16_bug_temperature", "bf16", "temperature of 0.899", {"scale"}),
        ("fp32", "bf16_bug_penalty", "bf16", "penalty", {"sampler", "token", "coverage"}),
        ("sampled_bug_cold.scored", "sampled_bug_cold", "fp32", "lower temperature", {"sampler"}),
        ("fp32", "bf16", "exact", "passes under bf16", None),
        ("fp32", "bf16", "fp16", "passes under bf16", None),
        ("fp32", "fp16", "fp32", "passes under fp16", None),
        ("beam4_fp32", "beam4_bf16", "exact", "passes under bf16", None),
    ],
)
def test_failures_name_their_cause(golden, run, policy, cause, failing):
    report = tt.verify(sample(golden), sample(run), policy)
    assert not report
    assert failing in (None, kinds(report))
    (named,) = {failure.cause for failure in report.failures if failure.kind != "coverage"}
    assert cause in named
    assert named in str(report).splitlines()[1]
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)).keys() == {
        *("ok", "verdict", "calibrated", "noise_ratio", "blind_to", "doubts"),
        *("failures", "divergences", "coverage", "stats"),
    }


def test_a_wrong_cache_slot_is_traced_to_its_request():
    report = tt.verify(sample("fp32"), sample("fp16_bug_kv_slot"), "fp16")
    assert {failure.request for failure in report.failures} == {5, None}


def test_tokens_alone_show_the_padding_fault():
    report = tt.verify(sample("fp32"), edited(sample("bug_mask"), keep=()), "bf16")
    assert "padding" in report.failures[0].cause


def by_the_rules(golden, run):
    """The statistics as the manual defines them, in float64."""
    margins, errors, kl, agreement, fits = [0], [], [], [], {"logits": [], "context_logits": []}
    for request, prompt in golden.prompts.items():
        e, a = parts(golden[request]), parts(run[request])
        differing = np.flatnonzero(np.not_equal(e["tokens"], a["tokens"]))
        shared = differing[0] if len(differing) else 24
        for name, count in (("context_logits", len(prompt)), ("logits", shared + 1)):
            expected, actual = e[name][:count].astype("f8"), a[name][:count].astype("f8")
            f = np.clip(abs(expected.max(1)) / 32, 1, 8)
            f[0] *= 4 if name == "context_logits" or len(prompt) == 1 else 1
            p, q = log_softmax(expected), log_softmax(actual)
            kl += list((np.exp(p) * (p - q)).sum(1) / f**2)
            agreement += list(p.argmax(1) == q.argmax(1))
            fits[name].append([(x - x.mean(1, keepdims=True)).ravel() for x in (expected, actual)])
        errors += list(abs(e["log_probs"] - a["log_probs"])[:shared] / f[:shared])
        if shared < 24:
            margins.append((expected[-1].max() - expected[-1, a["tokens"][shared]]) / f[-1])
    pairs = [np.hstack(fits["logits"]), np.hstack(fits["logits"] + fits["context_logits"])]
    return {
        "margin": max(margins),
        "max_log_prob": max(errors),
        "mean_log_prob": np.mean(errors),
        "max_kl": max(kl),
        "mean_kl": np.mean(kl),
        "scale": max(abs(x @ y / (x @ x) - 1) for x, y in pairs),
        "top1_agreement": np.mean(agreement),
        "kl_p90": np.percentile(kl, 90, method="higher"),
    }


@pytest.mark.parametrize("name", ["bf16", "bug_mask", "bug_position_decode"])
def test_the_statistics_are_those_of_the_rules(name, device):
    def move(found):
        for field in ("log_probs", "logits", "context_logits"):
            found[field] = ts.asarray(found[field]).to(device)

    golden, run = sample("fp32"), sample(name)
    stats, expected = tt.verify(golden, edited(run, move), "bf16").stats, by_the_rules(golden, run)
    assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_the_sampling_metric_is_that_of_the_rules():
    run = sample("sampled_bug_cold")
    p = log_softmax(np.load(GOLDENS / "sampled_bug_cold.scored" / "logits_generation.npy")[:, 0])
    drawn = np.take_along_axis(p, np.array([run[r].tokens for r in range(8)])[..., None], 2).sum()
    mean = (np.exp(p) * p).sum(-1)
    sigmas = (drawn - mean.sum()) / np.sqrt(((np.exp(p) * p**2).sum(-1) - mean**2).sum())
    report = tt.verify(sample("sampled_bug_cold.scored"), run, "fp32")
    assert report.stats["sampling_sigmas"] == pytest.approx(sigmas)
    assert "4.3σ" in str(report)


def test_fitted_limits_are_a_multiple_of_a_correct_runs_metrics():
    golden, correct = sample("fp32"), sample("bf16")
    policy, metrics = tt.Policy.fit(golden, correct, slack=2), by_the_rules(golden, correct)
    for name in ("max_log_prob", "mean_log_prob", "max_kl", "mean_kl"):
        assert getattr(policy, name) == pytest.approx(2 * metrics[name], rel=1e-3)
    assert (policy.margin, policy.scale) == (policy.max_log_prob, 0.015)
    assert tt.verify(golden, correct, policy)
    for name in ("bug_mask", "bug_position_decode", "bf16_bug_temperature"):
        assert not tt.verify(golden, sample(name), policy)


def test_limits_that_cannot_be_fitted_come_from_a_preset():
    policy = tt.Policy.fit(sample("fp32"), sample("fp16"))  # it holds no logits
    assert (policy.name, policy.max_kl) == ("fp16", 1.5e-3)
    assert not tt.verify(sample("fp32"), sample("fp16_bug_kv_slot"), policy)


def test_nothing_is_fitted_to_a_broken_run_or_to_no_errors():
    golden = sample("fp32")
    with pytest.raises(ValueError, match="sampler"):
        tt.Policy.fit(golden, sample("bf16_bug_penalty"))
    with pytest.raises(ValueError, match="no errors"):
        tt.Policy.fit(golden, edited(golden, keep=()))
    with pytest.raises(ValueError, match="slack"):
        tt.Policy.fit(golden, golden, slack=0.5)


@pytest.mark.parametrize("name", ["batched", "fp16", "bf16", "w8"])
def test_a_run_passes_limits_that_equal_its_own_metrics(name):
    golden, correct = sample("fp32"), sample(name)
    tt.verify(golden, correct, tt.Policy.fit(golden, correct, slack=1)).check()
