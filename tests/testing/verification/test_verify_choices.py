"""Greedy tokens that are wrong too often, though rounding could explain each one."""

import copy
import functools

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.common import needs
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


def test_one_swap_of_two_tokens_counts_once_in_prompts_of_one_template():
    model = copy.deepcopy(reference())
    model.lm_head.weight.data[:] *= 0.3
    model.lm_head.bias = needs("torch").nn.Parameter(needs("torch").zeros(300))
    model.lm_head.weight.data[[7, 8]] = 0
    model.lm_head.bias.data[:] = 1040
    model.lm_head.bias.data[[7, 8]] = needs("torch").tensor([1060.2, 1067.8])  # Both round to 1064.
    run = generate(in_dtype(model, "bfloat16"), [], prompts=PROMPTS)
    assert run[0].tokens == [7] * 16
    assert tt.verify(tt.score(model, run, precisions=["bf16"]), run, "bf16").failures == []


@pytest.mark.parametrize(("fields", "has_note"), [(["log_probs"], True), (["logits"], False)])
def test_a_correct_engine_passes_and_is_told_what_rows_would_show(fields, has_note):
    (report := verified(fields)).check()
    assert ("a very cold sampler" in str(report)) == has_note


def picked_from(whole, pick):
    """`pick(entries, token)` gives those of a step's ten entries that a server would report."""
    run = whole.blank()
    for (request, _), output in whole.outputs.items():
        rows = [sorted(row.items(), key=lambda pair: -pair[1]) for row in output.top_log_probs]
        picked = [dict(pick(row, token)) for row, token in zip(rows, output.tokens, strict=True)]
        run.add(request, output.tokens, top_log_probs=picked, log_probs=output.log_probs)
    return run


def with_entries(pick, fields=(), policy="bf16", **options):
    narrow, fields = in_dtype(reference(), "bfloat16"), ["top_log_probs", *fields]
    run = picked_from(generate(narrow, fields, prompts=PROMPTS, **options), pick)
    return tt.verify(tt.score(reference(), run, precisions=["bf16"]).compact(), run, policy)


def best_only(entries, token):
    return entries[:1]


def chosen_only(entries, token):
    return [pair for pair in entries if pair[0] == token]


@pytest.mark.parametrize("pick", [best_only, chosen_only])
def test_one_entry_a_step_hides_no_more_than_log_probs_do(pick):
    report = with_entries(pick, choose=second_best_within(0.25))
    assert "sampler" in {failure.kind for failure in report.failures}
    (report := with_entries(pick)).check()
    assert "a very cold sampler" in str(report)


def test_a_log_prob_below_the_one_listed_entry_is_a_lesser_choice():
    with_entries(best_only, ["log_probs"]).check()
    report = with_entries(best_only, ["log_probs"], choose=second_best_within(0.05))
    assert any("below the best of the run's own" in each.message for each in report.failures)


@pytest.mark.parametrize(("reach", "cause"), [(0.05, "another pass"), (2, "not chosen by the")])
def test_lesser_choices_within_rounding_may_come_from_another_pass(reach, cause):
    report = verified(["top_log_probs"], choose=second_best_within(reach))
    assert "sampler" in {failure.kind for failure in report.failures}
    assert all(cause in failure.cause for failure in report.failures)


def test_fixed_limits_see_less_in_one_entry_than_in_ten():
    policy = tt.Policy("bf16", mean_kl=2e-3, max_kl=1, mean_log_prob=9, max_log_prob=9, margin=9)
    few, many = (with_entries(pick, policy=policy) for pick in (chosen_only, lambda row, _: row))
    assert set(few.blind_to) > set(many.blind_to)


@functools.cache
def with_coarse_logits(offset):
    """Pythia's logits lie near 1,000, where bfloat16 leaves many tokens level with the best."""
    torch, model = needs("torch"), copy.deepcopy(reference(initializer_range=0.1))
    model.lm_head.bias = torch.nn.Parameter(torch.full((300,), float(offset)))
    whole = generate(in_dtype(model, "bfloat16"), prompts=PROMPTS, steps=32)
    return tt.score(model, whole, precisions=["bf16"]).compact(), whole


def cut_to(count, golden, whole):
    return tt.verify(golden, picked_from(whole, lambda entries, _: entries[:count]), "bf16")


@pytest.mark.parametrize("count", [2, 5, 10])
def test_the_lift_of_tokens_that_tie_for_the_best_is_no_penalty(count):
    assert cut_to(count, *with_coarse_logits(600)).failures == []


def test_two_greedy_entries_are_the_best_two_as_three_are_the_best_three():
    two, three = (cut_to(count, *with_coarse_logits(600)).noise_ratio for count in (2, 3))
    assert two == pytest.approx(three, rel=0.15)


def test_an_end_token_that_is_forced_at_the_last_step_is_named():
    golden = tt.Run([[1, 2]], max_new_tokens=3, end_id=9)
    golden.add(0, [4, 5, 6], logits=9 * np.eye(10, dtype=np.float32)[[4, 5, 6]])
    run = golden.blank()
    run.add(0, [4, 5, 9])
    (failure,) = tt.verify(golden, run, "bf16").failures
    assert "forced_eos_token_id" in failure.cause


@pytest.mark.parametrize("appended", [8, 7])
@pytest.mark.parametrize("owner", ["golden", "run"])
def test_an_engine_that_appends_to_its_prompts_is_named(owner, appended):
    tokens = list(range(10, 18))
    golden = tt.Run([[1, 2], [3]], max_new_tokens=8)
    run = golden.blank()
    for request, prompt in {"golden": golden, "run": run}[owner].prompts.items():
        golden.add(request, tokens)
        run.add(request, tokens)
        prompt += tokens[:appended]
    failures = tt.verify(golden, run).failures
    assert [(each.kind, "list(prompt)" in each.cause) for each in failures] == [
        ("prompt", True)
    ] * 2
