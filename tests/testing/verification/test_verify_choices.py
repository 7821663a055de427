"""Greedy tokens that are wrong too often, though rounding could explain each one."""

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.engine import generate, in_dtype, reference

pytestmark = pytest.mark.heavy

PROMPTS = np.random.default_rng(0).integers(3, 300, (16, 12)).tolist()


def second_best_within(reach):
    def choose(row):
        second, best = np.argsort(row)[-2:]
        return second if row[best] - row[second] < reach else best

    return choose


def verified(fields, policy="bf16", prompts=PROMPTS, **options):
    run = generate(in_dtype(reference(), "bfloat16"), fields, prompts=prompts, **options)
    return tt.verify(tt.score(reference(), run, precisions=["bf16"]).compact(), run, policy)


def test_many_choices_within_the_margin_fail():
    report = verified(["log_probs"], choose=second_best_within(0.25))
    (failure,) = report.failures
    assert failure.kind == "sampler"
    assert "not chosen greedily" in failure.cause


def test_a_margin_of_the_users_own_replaces_that_test():
    verified(["log_probs"], tt.Policy("bf16", margin=1), choose=second_best_within(0.25)).check()


def test_copies_of_one_request_count_once():
    report = verified(["log_probs"], prompts=PROMPTS[:1] * 16, choose=second_best_within(0.25))
    assert report.failures == []


@pytest.mark.parametrize(("fields", "has_note"), [(["log_probs"], True), (["logits"], False)])
def test_a_correct_engine_passes_and_is_told_what_rows_would_show(fields, has_note):
    (report := verified(fields)).check()
    assert ("a very cold sampler" in str(report)) == has_note
