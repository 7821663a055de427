"""Scoring with a function, sampling, and drafts."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tenspan as ts
from tenspan import testing as tt
from tests.support.common import needs
from tests.support.runs import (
    END,
    edited,
    kinds,
    parts,
    places,
    put,
    sample,
    sampler,
    toy_model,
    toy_run,
)


def test_a_scored_golden_holds_the_models_view_of_the_runs_tokens(device):
    run = toy_run(choose=lambda row: np.argsort(row)[-2])
    golden = tt.score(lambda tokens: ts.asarray(toy_model(tokens)).to(device), edited(run, keep=()))
    assert golden.scored
    for key in run:
        for name, value in parts(run[key]).items():
            np.testing.assert_allclose(parts(golden[key])[name], value, rtol=1e-6)


@pytest.mark.parametrize("policy", ["exact", "fp32", "bf16"])
def test_a_scored_golden_judges_every_greedy_token(policy):
    correct = edited(toy_run(), keep=())
    assert tt.verify(tt.score(toy_model, correct), correct, policy)
    run = edited(correct, put("tokens", 7, END), at=2)
    report = tt.verify(tt.score(toy_model, run), run, policy)
    assert places(report) == [("token", 2, 0, 7)]
    row = toy_model(run.prompts[2] + run[2].tokens[:7])[-1]
    assert (report.failures[0].expected, report.failures[0].margin) == (
        row.argmax(),
        pytest.approx(row.max() - row[END]),
    )


def test_scoring_does_not_excuse_an_incomplete_run():
    short = edited(toy_run(), lambda found: found["tokens"].pop(), at=1, keep=())
    assert kinds(tt.verify(tt.score(toy_model, short), short, "bf16")) == {"length"}
    lacking = edited(toy_run(), lambda _: False, at=1)
    assert kinds(tt.verify(tt.score(toy_model, lacking), lacking, "bf16")) == {"missing"}


def test_a_scored_search_without_log_probs_proves_nothing():
    run = edited(sample("beam4_bf16"), keep=())
    assert kinds(tt.verify(sample("beam4_bf16.scored"), run, "bf16")) == {"missing"}


def twice(**settings):
    golden = toy_run()
    run = golden.blank(**settings)
    for request, _ in golden:
        for beam in range(2):
            run.add(request, beam=beam, **parts(golden[request]))
    return run


def failures_when_scored(run):
    return kinds(tt.verify(tt.score(toy_model, run), run, "fp32", sequences=2))


@pytest.mark.parametrize(
    ("settings", "failing"),
    [({}, set()), ({"beam_width": 2}, {"sampler"}), ({"temperature": 1, "top_k": 1}, set())],
)
def test_copies_and_samples_are_not_scored_as_a_search(settings, failing, tmp_path):
    run = twice(**settings)
    for _ in range(3):  # in memory, loaded, and loaded after saving that
        assert (failures_when_scored(run), run.beam_width) == (failing, 2)
        assert run.meta.keys() <= {"scored"}
        run.save(tmp_path)
        run = tt.Run.load(tmp_path)


def test_a_folder_that_does_not_say_it_holds_copies_holds_a_search(tmp_path):
    twice().save(tmp_path)
    with ts.load(path := tmp_path / "run.safetensors") as file:
        stored = json.loads(file.metadata["tenspan.run"])
        assert stored.pop("beams_are_copies") is True
        ts.save(path, file, metadata={"tenspan.run": json.dumps(stored)})
    assert failures_when_scored(tt.Run.load(tmp_path)) == {"sampler"}


def test_what_cannot_be_scored():
    with pytest.raises(ValueError, match="no outputs"):
        tt.score(toy_model, toy_run().blank())
    with pytest.raises(ValueError, match="a row of logits for each"):
        tt.score(lambda tokens: toy_model(tokens)[-1], toy_run())
    with pytest.raises(ValueError, match="token -1"):
        tt.score(toy_model, edited(toy_run(), put("tokens", 7, -1)))


def drawn(stated, used, seed=0, policy="fp32"):
    run = toy_run([[n, 1] for n in range(8)], 40, sampler(seed, **used), **stated)
    return tt.verify(tt.score(toy_model, run), run, policy)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 1},
        {"top_k": 4},
        {"top_p": 0.7},
        {"top_k": 9, "top_p": 0.8},
    ],
)
def test_correct_sampling_passes(settings):
    reports = [drawn({"temperature": 1.0} | settings, settings, seed) for seed in range(4)]
    assert all(reports)
    assert abs(np.mean([report.stats["sampling_sigmas"] for report in reports])) < 1.5


@pytest.mark.parametrize(
    ("stated", "used"),
    [
        ({}, {"temperature": 0.6}),
        ({}, {"temperature": 1.5}),
        ({}, {"top_k": 1}),
        ({}, {"top_p": 0.7}),
        ({"top_k": 3}, {"top_k": 4}),
        ({"top_p": 0.7}, {"top_p": 0.9}),
    ],
)
def test_sampling_by_other_settings_fails(stated, used):
    assert kinds(drawn({"temperature": 1.0} | stated, used)) == {"sampler"}


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.6}])
def test_rounding_may_let_in_a_token_just_past_the_cut(cut):
    stated, used = {"temperature": 1.0} | cut, cut | {"noise": 0.2}
    assert drawn(stated, used, policy="bf16")
    assert kinds(drawn(stated, used, policy="fp32")) == {"sampler"}


def test_a_sampled_run_needs_its_own_scoring():
    first, second = (toy_run(choose=sampler(seed), temperature=1.0) for seed in (0, 1))
    assert "token" in kinds(tt.verify(tt.score(toy_model, first), second, "w8a8"))


@given(st.integers(1, 30), st.integers(0, 1000))
def test_drafts_are_right_up_to_accepted_and_wrong_after(most, seed):
    golden = sample("t5_fp32")
    drafts, expected = tt.make_drafts(golden, most, logits=True, seed=seed)
    assert (drafts[0].tokens, drafts[0].accepted, drafts[0].logits.shape) == ([], 0, (0, 320))
    assert expected[0].tokens == golden[0].tokens
    for request in range(1, 8):
        draft, whole = drafts[request], parts(golden[request])
        count, right = len(draft.tokens), draft.accepted
        assert 1 <= count <= most
        equal = np.equal(draft.tokens, whole["tokens"][1 : count + 1]).tolist()
        assert equal == [True] * right + [False] * (count - right)
        assert all(0 <= token < 320 and token != golden.end_id for token in draft.tokens)
        rows = whole["logits"][1 : count + 1] * np.array(equal)[:, None]
        np.testing.assert_array_equal(draft.logits.to_numpy(), rows)
        cut = parts(expected[request])
        assert len(cut["tokens"]) == right + 2
        for name in ("tokens", "log_probs", "logits"):
            np.testing.assert_array_equal(cut[name], whole[name][: right + 2])
        assert cut["cum_log_prob"] == pytest.approx(cut["log_probs"].sum())
    assert tt.verify(expected, expected, "fp32")


def test_drafts_follow_their_seed_and_cover_none_to_all():
    golden = edited(toy_run(), keep=())
    assert tt.make_drafts(golden, 3, seed=5)[0] == tt.make_drafts(golden, 3, seed=5)[0]
    drafts = [tt.make_drafts(golden, 2, seed=seed)[0][1] for seed in range(40)]
    shapes = {(len(draft.tokens), draft.accepted) for draft in drafts}
    assert shapes == {(1, 0), (1, 1), (2, 0), (2, 1), (2, 2)}
    with pytest.raises(ValueError, match="no logits"):
        tt.make_drafts(golden, 2, logits=True)
    with pytest.raises(ValueError, match="one beam"):
        tt.make_drafts(sample("beam4_fp32"), 2)


@pytest.mark.parametrize(("steps", "count"), [(1, 0), (2, 1)])
def test_drafts_of_very_short_outputs(steps, count):
    drafts, expected = tt.make_drafts(toy_run(steps=steps), 4)
    assert (len(drafts[1].tokens), drafts[1].accepted, len(expected[1].tokens)) == (count, 0, steps)


def test_the_sum_of_a_cut_output_is_not_rounded_to_its_log_probs_dtype():
    golden = tt.Run([[1]])
    golden.add(0, [1, 2], log_probs=np.float16([-64, -0.015625]))
    assert tt.make_drafts(golden, 1)[1][0].cum_log_prob == -64.015625


def test_a_length_penalty_that_cannot_be_saved_is_refused_first():
    with pytest.raises(ValueError, match="length_penalty"):
        tt.record("no-model", [[1]], length_penalty=math.nan)


def test_a_torch_module_that_takes_no_list_of_tokens_is_named():
    (run := tt.Run([[1, 2]])).add(0, [3])
    with pytest.raises(TypeError, match="this Embedding is no Hugging Face model"):
        tt.score(needs("torch").nn.Embedding(8, 8), run)
