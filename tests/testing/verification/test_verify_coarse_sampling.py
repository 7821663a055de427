"""Sampled runs of engines whose rounding would hide a faulty sampler from the golden."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.engine import generate, in_dtype, reference, verdicts, with_zero_points
from tests.support.runs import kinds, log_softmax, sampler

pytestmark = pytest.mark.heavy

PROMPTS = np.random.default_rng(0).integers(3, 300, (12, 12)).tolist()
HOT, CUT, SEED = "a sampler at temperature", "an ignored top_k", "seeded at every step"


@functools.cache
def quantised():
    return with_zero_points(reference(), 4)


def sampled(field, choose, **stated):
    run = generate(quantised(), [field], prompts=PROMPTS, steps=32, choose=choose, **stated)
    return verdicts(run, "w4a16")


def is_blind(report, fault):
    return any(fault in name for name in report.blind_to)


@pytest.mark.parametrize("field", ["top_log_probs", "logits"])
@pytest.mark.parametrize(("stated", "used"), [(0.7, 1.0), (1.0, 1.4)])
def test_the_runs_own_values_show_a_hotter_sampler(field, stated, used):
    (report := sampled(field, sampler(0, stated), temperature=stated)).check()
    assert not is_blind(report, HOT)
    (failure,) = sampled(field, sampler(0, used), temperature=stated).failures
    assert "a higher temperature" in failure.cause


@pytest.mark.parametrize(
    ("field", "failing"),
    [("top_log_probs", {"sampler"}), ("logits", {"sampler"}), ("log_probs", set())],
)
def test_only_the_runs_own_rows_show_a_fixed_seed(field, failing):
    points = iter(np.random.default_rng(0).random(len(PROMPTS)).repeat(32))

    def choose(row):
        return np.searchsorted(np.exp(log_softmax(row / 0.7)).cumsum(), next(points))

    assert kinds(sampled(field, choose, temperature=0.7)) == failing


@pytest.mark.parametrize("field", ["top_log_probs", "logits"])
@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.6}])
def test_coarse_rounding_excuses_no_draw_beyond_the_runs_own_cut(cut, field):
    narrow = in_dtype(reference(), "bfloat16")
    for applied, failing in ((cut, set()), ({"top_k": 6}, {"sampler"})):
        run = generate(narrow, [field], choose=sampler(0, **applied), temperature=1.0, **cut)
        assert kinds(verdicts(run, "w4a16")) == failing


def test_a_cut_beyond_the_listed_tokens_is_seen_or_named():
    stated = {"temperature": 1.0, "top_k": 50}
    assert kinds(sampled("logits", sampler(0), **stated)) == {"sampler"}
    report = sampled("top_log_probs", sampler(0), **stated)
    assert is_blind(report, CUT)
    assert is_blind(report, SEED)
    (report := sampled("logits", sampler(0, top_k=50), **stated)).check()
    assert not is_blind(report, CUT)
    assert not is_blind(report, SEED)


@pytest.mark.parametrize(
    ("hidden", "shown", "stated"),
    [
        ("top_k", "top_p", {"top_k": 200, "top_p": 0.3}),
        ("top_p", "top_k", {"top_k": 2, "top_p": 0.999}),
    ],
)
def test_a_cut_that_the_other_one_hides_is_named(hidden, shown, stated):
    def with_only(name):
        return sampled("logits", sampler(0, **{name: stated[name]}), temperature=1.0, **stated)

    assert kinds(with_only(hidden)) == {"sampler"}
    (report := with_only(shown)).check()
    assert is_blind(report, f"an ignored {hidden}")
    assert not is_blind(report, f"an ignored {shown}")


def test_a_cut_that_hardly_a_draw_would_cross_is_named_even_where_one_would_fail():
    run = generate(reference(), ["logits"], choose=sampler(0, top_k=150), temperature=1, top_k=150)
    rows = np.concatenate([run[key].logits.to_numpy() for key in run])
    assert 0.1 < sum(np.exp(np.sort(log_softmax(row))[:-150]).sum() for row in rows) < 2
    assert is_blind(verdicts(run, "fp32"), CUT)


@pytest.mark.parametrize(("top_p", "is_hidden"), [(0.99, True), (0.7, False)])
def test_a_cut_too_mild_to_show_whether_the_rest_is_normalised_is_named(top_p, is_hidden):
    stated = {"temperature": 1.0, "top_p": top_p}
    run = generate(reference(), ["logits"], prompts=PROMPTS, choose=sampler(0, **stated), **stated)
    (report := verdicts(run, "fp32")).check()
    assert is_blind(report, "gives the rest to its last") == is_hidden
    assert is_blind(report, "best token")


@pytest.mark.parametrize(("steps", "is_hidden"), [(4, True), (16, False)])
def test_too_few_steps_to_show_the_range_of_the_random_number_are_named(steps, is_hidden):
    run = generate(reference(), prompts=PROMPTS, steps=steps, choose=sampler(0), temperature=1.0)
    assert is_blind(verdicts(run, "fp32"), "half of its range") == is_hidden


@pytest.mark.parametrize(("steps", "verdict"), [(5, "pass"), (64, "inconclusive"), (65, "fail")])
def test_a_sampler_that_is_greedy_at_some_steps_is_seen_or_named(steps, verdict):
    """With 64 steps every output is greedy at the same ones, which looks like one seed for all."""
    draws = itertools.cycle([sampler(0), sampler(1), sampler(2), np.argmax])
    options = {"prompts": PROMPTS, "steps": steps, "temperature": 1.0}
    report = verdicts(generate(reference(), choose=lambda row: next(draws)(row), **options), "fp32")
    assert is_blind(report, "greedy at a quarter") == (verdict == "pass")
    assert report.verdict == verdict


def test_log_probs_alone_cannot_vouch_for_a_coarse_engines_sampler():
    report = sampled("log_probs", sampler(0), temperature=1.0)
    assert report.verdict == "inconclusive"
    assert "at least 5 top_log_probs" in report.doubts[0]


@pytest.mark.parametrize("top_k", [3, 0])
def test_many_draws_just_past_a_cut_fail_though_rounding_explains_each(top_k):
    def choose(row):
        """The wrong sampler strays no further than one rounding error might."""
        cut = np.sort(row)[-3] - (0 if top_k else 0.3)
        return draw(np.where(row >= cut, row, -np.inf))

    # Its model must add no rounding to that, which would differ from one processor to the next.
    draw, model = sampler(0), in_dtype(reference(), "bfloat16" if top_k else "float32")
    options = {"prompts": PROMPTS, "steps": 48, "temperature": 1.0, "top_k": 3}
    report = verdicts(generate(model, ["log_probs"], choose=choose, **options))
    assert ["lie far below" in f.message for f in report.failures] == [True] * (not top_k)


@pytest.mark.parametrize("temperature", [0.8, 1.0])
def test_a_cut_that_is_left_on_leaves_too_few_draws_outside_the_list(temperature):
    report = sampled("top_log_probs", sampler(0, temperature, top_k=10), temperature=temperature)
    (failure,) = report.failures
    assert "top_k or top_p" in failure.cause
    assert is_blind(report, "that is left on")


def test_the_draw_of_a_token_that_rounding_lifted_is_no_sign_of_a_temperature():
    model = reference(initializer_range=0.3)
    prompts = np.random.default_rng(0).integers(3, 300, (24, 10)).tolist()
    options = {"prompts": prompts, "steps": 24, "choose": sampler(0), "temperature": 1.0}
    run = generate(with_zero_points(model, 4), ["log_probs"], **options)
    assert verdicts(run, "w4a16", model).failures == []


@pytest.mark.parametrize(("steps", "is_named"), [(16, True), (128, False)])
def test_a_cut_that_is_left_on_is_named_if_too_few_draws_are_due_beyond_it(steps, is_named):
    options = {"prompts": PROMPTS, "steps": steps, "choose": sampler(0), "temperature": 1.0}
    (report := verdicts(generate(reference(), **options), "fp16")).check()
    assert is_blind(report, "that is left on") == is_named


@pytest.mark.parametrize(("steps", "is_seen"), [(2, False), (32, True)])
def test_a_colder_sampler_is_seen_or_named(steps, is_seen):
    def report(used):
        settings = {"prompts": PROMPTS, "steps": steps, "choose": sampler(0, used)}
        return verdicts(generate(quantised(), ["logits"], temperature=1.0, **settings), "w4a16")

    assert bool(report(1 / 1.4).failures) == is_seen
    assert is_blind(report(1.0), f"{HOT} 0.71") != is_seen


@pytest.mark.parametrize("is_drawn", [False, True])
def test_an_end_token_that_no_output_drew_is_named(is_drawn):
    run = generate(quantised(), ["logits"], prompts=PROMPTS, steps=4, choose=sampler(0, 1.0))
    drawn = [token for key in run for token in run[key].tokens]
    only_last = next(t for key in run if drawn.count(t := run[key].tokens[-1]) == 1)
    run.temperature, run.ignore_eos = 1.0, False
    run.end_ids = (only_last if is_drawn else min(set(range(len(drawn) + 1)) - set(drawn)),)
    assert is_blind(verdicts(run, "w4a16"), "never draws an end token") != is_drawn


@pytest.mark.parametrize("is_shown", [False, True])
def test_a_stop_without_an_end_token_is_named_though_one_had_a_chance(is_shown):
    whole = generate(reference(), prompts=PROMPTS[:4], choose=sampler(0), temperature=1.0)
    entries, tokens = whole[0].top_log_probs, whole[0].tokens
    step = next(n for n in range(4, 16) if -3 < entries[n].get(tokens[n], -9) < -1)
    run = tt.Run(PROMPTS[:4], max_new_tokens=16, end_id=tokens[step], temperature=1.0)
    for request in run.prompts:
        own = whole[request].tokens
        length = own.index(tokens[step]) + is_shown if tokens[step] in own else 16
        run.add(request, own[:length], top_log_probs=whole[request].top_log_probs[:length])
    (report := verdicts(run, "fp32")).check()
    assert is_blind(report, "cut short") != is_shown


@pytest.mark.parametrize("top_k", [2, 5])
def test_a_top_k_may_keep_any_number_of_coarse_logits_that_tie(top_k):
    """As transformers samples from Pythia in bfloat16, whose logits have steps of 8."""
    random = np.random.default_rng(0)
    table = (1060 + random.normal(0, 0.8, (50, 5000))).astype(np.float32) - 4
    table[:, :50][np.arange(50), random.integers(0, 50, 50)] += 8
    run = tt.Run([[n] for n in range(16)], max_new_tokens=16, temperature=1, top_k=top_k)
    for request, (token,) in run.prompts.items():
        for _ in range(16):
            row = log_softmax(table[token % 50].astype(ml_dtypes.bfloat16).astype(float))
            chances = np.exp(row) * (row >= np.sort(row)[-top_k])
            token = random.choice(5000, p=chances / chances.sum())
            best = np.argsort(-row)[:10].tolist()
            run.add(request, [token], top_log_probs=[{each: row[each] for each in best}])
    golden = tt.score(lambda tokens: table[np.remainder(tokens, 50)], run)
    assert tt.verify(golden, run, "w4a16").failures == []
