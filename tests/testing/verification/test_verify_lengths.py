"""Where an output must stop, against a recorded and against a scored golden."""

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.runs import (
    END,
    PROMPTS,
    decode,
    edited,
    emit,
    kinds,
    places,
    sampler,
    toy_model,
)

FREE = [decode(prompt, 12) for prompt in PROMPTS]
ENDS = [FREE[1][3], FREE[3][2]]


def engine(stops=ENDS, *, drops_end=False, steps=12, **settings):
    run = tt.Run(PROMPTS, **{"max_new_tokens": 12, "end_id": ENDS} | settings)
    for request, prompt in run.prompts.items():
        tokens = decode(prompt, steps, stops=stops)
        emit(run, request, tokens[: len(tokens) - (drops_end and tokens[-1] in stops)])
    return run


@pytest.fixture(params=["recorded", "scored"])
def verify(request):
    def check(run, policy="fp32", **settings):
        scored = request.param == "scored"
        return tt.verify(tt.score(toy_model, run) if scored else engine(**settings), run, policy)

    return check


@pytest.mark.parametrize("policy", ["exact", "fp32", "w8a8"])
@pytest.mark.parametrize("drops_end", [False, True])
def test_an_engine_that_honours_every_end_token_passes(verify, policy, drops_end):
    run = engine(drops_end=drops_end)
    assert {engine()[key].tokens[-1] for key in run} >= set(ENDS)
    report = verify(run, policy)
    assert (report.ok, report.divergences) == (True, [])


@pytest.mark.parametrize("stops", [[], ENDS[:1], ENDS[1:]])
def test_running_past_any_end_token_fails(verify, stops):
    assert kinds(verify(engine(stops))) == {"length"}


@pytest.mark.parametrize("drops_end", [False, True])
def test_an_output_that_is_cut_short_fails(verify, drops_end):
    assert kinds(verify(engine(steps=2, drops_end=drops_end))) <= {"length", "coverage"}
    assert "length" in kinds(verify(engine(steps=2, drops_end=drops_end)))


def test_with_ignore_eos_every_output_has_its_full_length(verify):
    settings = {"stops": [], "ignore_eos": True}
    assert verify(engine(**settings), **settings)
    assert kinds(verify(engine(ignore_eos=True), **settings)) == {"length"}


@pytest.mark.parametrize("end_id", [None, ENDS])
def test_without_max_new_tokens_only_an_end_token_finishes_an_output(end_id):
    run = engine(steps=2, max_new_tokens=None, end_id=end_id)
    assert kinds(tt.verify(tt.score(toy_model, run), run, "fp32")) == {"length"}
    ended = engine([tokens[4] for tokens in FREE], max_new_tokens=None, end_id=[t[4] for t in FREE])
    assert tt.verify(tt.score(toy_model, ended), ended, "fp32")


def near_tie(tokens, **settings):
    """At every step, the tokens 0 and 1 and the end token 2 are close."""
    golden = tt.Run([[1, 1]] * len(tokens), end_id=2, **settings)
    run = golden.blank()
    for request, (expected, actual) in enumerate(tokens):
        rows = np.float32([[1, 0.9, 0.8 + 0.3 * (token == 2), -9] for token in expected])
        golden.add(request, expected, logits=rows)
        run.add(request, actual)
    return tt.verify(golden, run, "bf16")


@pytest.mark.parametrize(
    ("tokens", "ok"),
    [
        ([([0, 0, 0, 0], [0, 1, 2])], True),
        ([([0, 0, 0, 0], [0, 1, 2, 0])], False),
        ([([0, 0, 0, 0], [0, 0])], True),  # It chose the end token, and left it out.
        ([([0, 0, 0, 0], [0, 0]), ([0, 2], [0, 2])], False),  # This engine does send it.
        ([([0, 0, 0, 0], [0, 1]), ([0, 2], [0])], True),
        ([([0, 0, 0, 0], [0, 1]), ([0, 2], [0, 2])], False),
    ],
)
def test_stopping_at_or_after_a_near_tie(tokens, ok):
    assert kinds(near_tie(tokens, max_new_tokens=4)) == (set() if ok else {"length"})


def test_without_max_new_tokens_a_divergent_output_may_outgrow_the_golden():
    assert near_tie([([0, 0, 2], [0, 1, 0, 0, 2])])
    assert kinds(near_tie([([0, 0, 2], [0, 1, 0])])) == {"length"}


def test_a_golden_that_runs_past_its_end_token_shows_that_the_engine_may():
    assert near_tie([([0, 2, 0, 0], [0, 2, 1, 0])], max_new_tokens=4)


def test_empty_outputs_compare_nothing():
    golden = tt.Run(PROMPTS, max_new_tokens=8, end_id=5)
    run = golden.blank()
    for request in golden.prompts:
        golden.add(request, [5])
        run.add(request, [])
    assert kinds(tt.verify(golden, run, tt.Policy("fp32", min_coverage=0))) == {"coverage"}
    assert "length" in kinds(tt.verify(tt.score(toy_model, run), run, "fp32"))


def sampled(end_id, stops, steps=30, cut=0, bans=()):
    run = tt.Run([[n, 1] for n in range(48)], max_new_tokens=30, end_id=end_id, temperature=1.0)
    draw = sampler(0)
    for request, prompt in run.prompts.items():
        choose = lambda row: draw(np.where(np.isin(range(len(row)), bans), -99, row))  # noqa: E731
        tokens = decode(prompt, steps, choose, stops)
        emit(run, request, tokens[: len(tokens) - cut * (tokens[-1] in stops)])
    return tt.verify(tt.score(toy_model, run), run, "fp32")


def test_a_sampler_must_stop_as_often_as_the_model_says():
    assert sampled(ENDS, ENDS)
    assert sampled(ENDS, ENDS, cut=1)
    assert "length" in kinds(sampled(ENDS, ENDS, steps=3))
    assert "length" in kinds(sampled(ENDS, ENDS, bans=ENDS))
    assert "length" in kinds(sampled(ENDS, []))


def seldom_ending(tokens):
    """Token 0 has a chance of 1/6 at position 12, and elsewhere of 1e-7, in a tail of 2e-4."""
    rows = np.tile(np.log(np.float32([1e-7] + [0.25] * 4 + [9e-8] * 2000)), (len(tokens), 1))
    rows[12:13, 0] = np.log(0.2)
    return rows


def cut_samples(lengths, shown=()):
    """Outputs of these lengths, of which the `shown` ones then have an end token."""
    run = tt.Run([[1, n] for n in range(len(lengths))], max_new_tokens=16, end_id=0, temperature=1)
    for request, length in enumerate(lengths):
        tokens = np.random.default_rng(request).integers(1, 5, length).tolist()
        run.add(request, tokens + [0] * (request in shown))
    return tt.verify(tt.score(seldom_ending, run), run, "fp32")


@pytest.mark.parametrize("is_shown", [False, True])
@pytest.mark.parametrize(
    ("short", "verdict"),
    [([11, 11], "pass"), ([5], "inconclusive"), ([0], "inconclusive"), ([5, 6], "fail")],
)
def test_samples_may_only_stop_where_an_end_token_has_a_chance(short, verdict, is_shown):
    """The whole run draws one of the rare ends once in 100,000 times."""
    report = cut_samples(short + [16] * 6, range(len(short) * is_shown))
    assert report.verdict == verdict
    assert ("cut short" in str(report)) == (verdict != "pass")


def test_a_sampler_that_keeps_one_end_token_must_keep_them_all():
    assert cut_samples([11, 11, 16, 16], shown=[0, 1])
    (failure,) = cut_samples([11, 11, 16, 16], shown=[0]).failures
    assert (failure.kind, failure.request) == ("length", 1)


@pytest.mark.parametrize("is_scored", [False, True])
def test_a_forced_first_token_is_required_and_not_judged_by_its_margin(is_scored):
    def started_with(token):
        run = tt.Run(PROMPTS[:1], max_new_tokens=4)
        emit(run, 0, [token, *decode([*PROMPTS[0], token], 3)])
        return run

    forced = int(toy_model(PROMPTS[0])[-1].argsort()[5])
    for token, found in ((forced, []), (FREE[0][0], [("token", 0, 0, 0)])):
        run = started_with(token)
        golden = tt.score(toy_model, run) if is_scored else edited(started_with(forced))
        golden.meta["forced_tokens"] = [forced]
        assert places(tt.verify(golden, run, "fp32")) == found


def test_a_scored_run_that_states_no_limit_is_told_so():
    emit(run := tt.Run([[3]], end_id=END), 0, decode([3], 4))
    (failure,) = tt.verify(tt.score(toy_model, run), run, "fp32").failures
    assert failure.message.endswith("would go on, and the run states no max_new_tokens")


@pytest.mark.parametrize(("length", "is_named"), [(250, True), (251, True), (252, False)])
def test_an_output_that_stops_at_a_round_total_names_the_engines_context(length, is_named):
    golden, run = (tt.Run([[3] * length], max_new_tokens=12) for _ in range(2))
    golden.add(0, list(range(12)))
    run.add(0, list(range(6)))
    (failure,) = tt.verify(golden, run).failures
    assert ("context may be full at 256 tokens" in (failure.cause or "")) == is_named


def test_an_engine_that_bans_the_end_tokens_to_ignore_them_is_told_so():
    run = tt.Run(PROMPTS, max_new_tokens=12, end_id=ENDS, ignore_eos=True)

    def best_other(row):
        return next(token for token in np.argsort(-row) if token not in ENDS)

    for request, prompt in run.prompts.items():
        emit(run, request, decode(prompt, 12, best_other))
    for golden in (engine((), ignore_eos=True), tt.score(toy_model, run)):
        failures = tt.verify(golden, run, "fp32").failures
        assert {"may ban those" in failure.cause for failure in failures} == {True}


def test_an_output_cannot_end_before_its_forced_token():
    run = tt.Run(PROMPTS[:2], max_new_tokens=12, end_id=FREE[0][0])
    run.add(0, [])
    run.add(1, FREE[1])
    golden = tt.score(toy_model, run)
    assert ("length", 0, 0, 0) not in places(tt.verify(golden, run, "fp32"))
    golden.meta["forced_tokens"] = FREE[1][:1]
    assert ("length", 0, 0, 0) in places(tt.verify(golden, run, "fp32"))


@pytest.mark.parametrize(("left_out", "found"), [(0, set()), (1, set()), (2, {"log_probs"})])
def test_a_sum_may_leave_out_the_forced_token(left_out, found):
    run = tt.Run(PROMPTS[:1], max_new_tokens=4)
    tokens = [9, *decode([*PROMPTS[0], 9], 3)]
    emit(golden := run.blank(), 0, tokens)
    golden.meta["forced_tokens"] = [9]
    total = np.asarray(golden[0].log_probs)[left_out:].sum()
    run.add(0, tokens, logits=golden[0].logits, cum_log_prob=total)
    assert kinds(tt.verify(golden, run, "fp32")) == found


def test_a_forced_token_with_a_log_prob_of_zero_is_named():
    run = tt.Run(PROMPTS[:1], max_new_tokens=4)
    emit(golden := run.blank(), 0, [9, *decode([*PROMPTS[0], 9], 3)])
    golden.meta["forced_tokens"] = [9]
    run.add(0, golden[0].tokens, log_probs=[0, *np.asarray(golden[0].log_probs)[1:]])
    assert (
        "forced first token has a log-prob of 0" in tt.verify(golden, run, "fp32").failures[0].cause
    )


@pytest.mark.parametrize(
    ("lengths", "start", "count", "found"),
    [
        ((4, 6), 2, 3, set()),
        ((4, 6), 2, 9, set()),
        ((4, 6), 1, 3, {"length"}),
        ((4, 4), 2, 5, {"length"}),
    ],
)
def test_an_engine_that_stops_for_other_reasons_may_do_so_once_it_diverges(
    lengths, start, count, found
):
    """Tokens 1 and 2 tie at the second step."""

    def outputs(second, *counts):
        run = tt.Run(PROMPTS[:2])
        for request, length in enumerate(counts):
            tokens, rows = [1, 1 if request else second, *[1] * (length - 2)], np.zeros((length, 4))
            rows[:, 1] = rows[1, 2] = 5
            run.add(request, tokens, logits=rows.astype("f4"))
        return run

    report = tt.verify(outputs(1, *lengths), outputs(start, count, lengths[1]), "fp32")
    assert kinds(report) == found
    assert ("of any length could pass" in " ".join(str(report).split())) == (not found)


def endless(count, *, lead=0, second=1, **settings):
    """The first output has `count` tokens. After 4, token 1 leads the end token 3 by `lead`."""
    run = tt.Run(PROMPTS[:2], **settings)
    for request, length in enumerate((count, 8)):
        rows = np.zeros((12, 4), "f4")
        rows[:, 1] = rows[1, 2] = 9
        rows[4, 3] = 9 - lead
        run.add(request, [1, 1 if request else second, *[1] * (length - 2)], logits=rows[:length])
    return run


@pytest.mark.parametrize(
    "settings", [{}, {"max_new_tokens": 8}, {"max_new_tokens": 8, "end_id": 3}]
)
def test_an_own_golden_may_leave_out_its_end_tokens(settings):
    def verdict(golden, run, **options):
        lead = {"lead": options.pop("lead", 0)}
        sides = endless(golden, **lead, **settings), endless(run, **lead, **options, **settings)
        return tt.verify(*sides, "fp32").verdict

    assert verdict(4, 6, second=2) == "pass"
    assert verdict(4, 9, second=2) == ("fail" if settings else "pass")
    assert verdict(4, 6) == "inconclusive"
    assert verdict(6, 4) == ("pass" if "end_id" in settings else "inconclusive")
    assert verdict(4, 6, lead=3) == verdict(6, 4, lead=3) == "fail"


@pytest.mark.parametrize(
    ("settings", "verdict"), [({}, "inconclusive"), ({"max_new_tokens": 8}, "fail")]
)
def test_an_own_golden_whose_outputs_all_go_on_cannot_show_an_end(settings, verdict):
    report = tt.verify(endless(8, **settings), endless(5, second=2, **settings), "fp32")
    assert report.verdict == verdict


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [(-0.9, -0.9, "inconclusive"), (-0.9, -3, "fail"), (-0.1, -0.1, "fail")],
)
def test_log_probs_alone_can_only_rule_out_a_near_tie(ours, theirs, verdict):
    def run(token, log_prob):
        made = tt.Run(PROMPTS[:1], max_new_tokens=4)
        made.add(0, [1, 1, token, 1], log_probs=[-0.1, -0.2, log_prob, -0.1])
        return made

    report = tt.verify(run(1, theirs), run(2, ours), "fp16")
    assert report.verdict == verdict
    assert "store top_log_probs" in " ".join(str(report).split())


@pytest.mark.parametrize(("log_prob", "verdict"), [(-0.7, "inconclusive"), (-0.1, "fail")])
@pytest.mark.parametrize("counts", [(4, 6), (6, 4)])
def test_log_probs_alone_can_only_rule_out_a_tie_with_an_end_token(counts, log_prob, verdict):
    def run(count):
        made = tt.Run(PROMPTS[:2], max_new_tokens=8, end_id=3)
        for request, length in enumerate((count, 8)):
            made.add(request, [1] * length, log_probs=[log_prob] * length)
        return made

    assert tt.verify(*map(run, counts), "fp16").verdict == verdict
