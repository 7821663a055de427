"""What has no counterpart in the golden must not pass for that reason."""

import shutil

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.runs import GOLDENS, edited, kinds, places, put, sample, shift, toy_run


@pytest.mark.parametrize("name", ["log_probs", "logits", "context_logits"])
def test_a_named_field_that_the_golden_lacks_fails(name):
    run = edited(toy_run(), keep=[name])
    golden = edited(toy_run(), lambda found: found.update({name: None}))
    (failure,) = tt.verify(golden, run, "fp32", fields=[name]).failures
    assert (failure.kind, failure.expected) == ("missing", name)


@pytest.mark.parametrize(
    ("in_golden", "in_run"), [("logits", "log_probs"), ("log_probs", "logits")]
)
def test_logits_on_one_side_are_compared_with_log_probs_on_the_other(in_golden, in_run):
    golden, run = edited(toy_run(), keep=[in_golden]), edited(toy_run(), keep=[in_run])
    assert tt.verify(golden, run, "fp32").stats["max_log_prob"] < 1e-6
    doubled = edited(run, lambda found: found.update({in_run: 2 * found[in_run]}))
    assert kinds(tt.verify(golden, doubled, "bf16")) == {"log_probs"}


@pytest.mark.parametrize(
    ("edit", "keep"),
    [
        (put("log_probs", -2, 5), ["log_probs"]),
        (put("log_probs", -2, 0.01), ["log_probs"]),
        (put("log_probs", -2, -9999), ["log_probs"]),
        (put("log_probs", -2, -7), ["log_probs"]),  # The best of 320 tokens has -5.8 or more.
        (put("logits", -1, 0), ["log_probs", "logits"]),
        (lambda found: found.update(cum_log_prob=3), ["cum_log_prob"]),
        (lambda found: found.update(cum_log_prob=-90), ["log_probs", "cum_log_prob"]),
    ],
)
def test_impossible_values_after_a_tolerated_divergence_fail(edit, keep):
    golden, run = sample("fp32"), edited(sample("bf16"), keep=keep)
    report = tt.verify(golden, run, "bf16")
    request = next(found.request for found in report.divergences if found.step < 20)
    assert report.ok
    failures = tt.verify(golden, edited(run, edit, at=request), "bf16").failures
    assert [(f.kind, f.request) for f in failures] == [("log_probs", request)]


@pytest.mark.parametrize("policy", ["exact", "bf16"])
def test_positive_log_probs_fail_when_the_golden_has_them_too(policy):
    run = edited(toy_run(), shift("log_probs", 3, 9), at=1)
    assert places(tt.verify(edited(run), run, policy)) == [("log_probs", 1, 0, 3)]


def test_an_old_folder_that_may_have_lost_its_values_fails(tmp_path):
    ignore = shutil.ignore_patterns("*log*")
    run = tt.Run.load(
        shutil.copytree(GOLDENS / "bug_position_decode", tmp_path / "r", ignore=ignore)
    )
    assert kinds(tt.verify(sample("fp32"), run, "bf16")) == {"missing"}
    assert "missing" not in kinds(tt.verify(sample("fp32"), run, "bf16", fields=[]))


def test_a_pass_says_what_it_cannot_show():
    run = toy_run(choose=np.argmin)
    assert "the run itself" in str(tt.verify(run, run))
    assert "note" not in str(tt.verify(edited(run), run))
    search = sample("beam4_bf16.scored"), sample("beam4_bf16")
    assert "choice of tokens was not judged" in tt.verify(*search, "bf16").to_html()
