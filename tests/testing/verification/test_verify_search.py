"""Beam searches, correct and faulty, against a recorded and against a scored golden."""

import copy

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.engine import reference
from tests.support.runs import (
    PROMPTS,
    decode,
    edited,
    emit,
    kinds,
    log_softmax,
    parts,
    sample,
    toy_model,
)
from tests.support.searches import ENDS, STEPS, WIDTH, noisy, search, searched, without_ends


@pytest.fixture(params=["recorded", "scored"])
def verify(request):
    def check(run, policy="fp32", sequences=None, **options):
        golden = tt.score(toy_model, run) if request.param == "scored" else searched(**options)
        return tt.verify(golden, run, policy, sequences=sequences)

    return check


@pytest.mark.parametrize("ends", [(), ENDS])
@pytest.mark.parametrize("length_penalty", [0, 2 / 3, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_correct_search_with_rounding_passes(verify, ends, length_penalty, seed):
    options = {"ends": ends, "length_penalty": length_penalty}
    verify(searched(model=noisy(seed, 0.04), **options), "bf16", **options).check()


@pytest.mark.parametrize("keep", [(), ["cum_log_prob"], ["log_probs"], ["logits"]])
@pytest.mark.parametrize("drops_end", [False, True])
def test_a_correct_search_passes_whatever_it_returns(verify, keep, drops_end):
    def cut(beams):
        return [tokens[: len(tokens) - (drops_end and tokens[-1] in ENDS)] for tokens in beams]

    options = {"ends": ENDS, "length_penalty": 1}
    verify(edited(searched(cut, **options), keep=keep), **options).check()
    best = searched(lambda beams: cut(beams)[:2], **options)
    verify(edited(best, keep=keep), sequences=2, **options).check()


def random_beams(beams):
    return np.random.default_rng(beams[0]).integers(0, 49, (WIDTH, STEPS)).tolist()


FAULTS = {
    "random tokens": {"change": random_beams},
    "worst first": {"change": reversed},
    "two ranks swapped": {"change": lambda beams: [beams[n] for n in (0, 2, 1, 3)]},
    "a penalty": {"penalty": 3.0},
    "one wrong last token": {"change": lambda beams: [*beams[:3], [*beams[3][:-1], 49]]},
    "the best beam lost": {"change": lambda beams: beams[1:], "width": WIDTH + 1},
}


@pytest.mark.parametrize("keep", [None, ["log_probs"], ()])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_faulty_search_with_true_log_probs_fails(verify, fault, keep):
    assert kinds(verify(edited(searched(**fault), keep=keep))) & {"sampler", "token"}


def test_beams_of_different_lengths_must_share_one_length_penalty(verify):
    assert "sampler" in kinds(verify(searched(reversed, ends=ENDS), ends=ENDS))
    wrong = searched(ends=ENDS, length_penalty=2, stated=0)
    assert "length_penalty=0" in str(verify(wrong, ends=ENDS, stated=0))


def test_a_beam_that_is_cut_short_fails(verify):
    run = searched(lambda beams: [*beams[:3], beams[3][:-1]], ends=[49])
    assert "length" in kinds(verify(run, ends=[49]))


def test_a_search_that_stops_a_step_early_fails_though_it_leaves_out_its_end_tokens(verify):
    def cut(beams):
        return [tokens[:-1] for tokens in beams]

    options = {"ends": ENDS, "length_penalty": 1}
    assert {len(each.tokens) < STEPS for each in searched(**options).outputs.values()} == {0, 1}
    assert kinds(verify(searched(cut, **options), **options)) & {"length", "sampler"}


@pytest.mark.parametrize("length_penalty", [0, 0.7])
def test_a_search_that_ends_more_candidates_may_stop_inside_the_goldens_beams(length_penalty):
    prompts = [[3, n] for n in range(24)]
    options = {"ends": ENDS, "length_penalty": length_penalty, "prompts": prompts}
    run = searched(without_ends, may_end=2 * WIDTH, **options)
    assert length_penalty or any(not output.tokens for output in run.outputs.values())
    report = tt.verify(searched(**options), run, "bf16")
    report.check()
    assert any("as if by an end token" in each.message for each in report.divergences)


def test_a_search_that_never_ends_a_beam_fails(verify):
    run = searched(ends=ENDS, stated=0).blank()
    for request, prompt in run.prompts.items():
        for beam, tokens in enumerate(search(prompt, ends=ENDS, finishes=False)):
            emit(run, request, tokens, beam)
    assert "the sequence that ends here" in str(verify(run, ends=ENDS, stated=0))


def test_a_lost_beam_fails_even_without_golden_logits():
    golden = edited(searched(), keep=["log_probs"])
    assert "lost the golden's beam 0" in str(tt.verify(golden, searched(penalty=3.0), "fp32"))


@pytest.mark.parametrize("log_prob", [7.0, -0.01, -0.4, -6.0])
@pytest.mark.parametrize("junk", [[(1, 3)], [(1, beam) for beam in range(4)]])
def test_junk_from_the_first_step_fails_even_without_golden_logits(log_prob, junk):
    golden, random = sample("beam4_fp32"), np.random.default_rng(0)
    run = golden.blank()
    for key in golden:
        values = parts(golden[key])
        if key in junk:
            values = {"tokens": random.integers(100, 300, 24), "log_probs": np.full(24, log_prob)}
            values["cum_log_prob"] = 24 * log_prob
        run.add(key[0], beam=key[1], **values)
    assert {failure.request for failure in tt.verify(golden, run, "fp32").failures} == {1}


def test_a_golden_with_a_penalty_shows_that_the_search_has_one():
    run = searched(model=noisy(1, 0.06), penalty=3.0)
    report = tt.verify(searched(penalty=3.0), run, "bf16")
    assert (report.ok, bool(report.divergences)) == (True, True)


def tiny_model(family):
    torch, transformers = needs("torch"), needs("transformers")
    torch.manual_seed(0)
    ids = {"vocab_size": 16, "pad_token_id": 0, "eos_token_id": 1}
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(decoder_start_token_id=0, **ids, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
        model.lm_head.weight = torch.nn.Parameter(torch.randn(16, 32) * 2)
    else:
        sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(bos_token_id=2, **ids, **sizes)
        )
    model.generation_config.eos_token_id = [1, 5, 9]
    return model.eval()


def transformers_search(model, run, **options):
    torch = needs("torch")
    for request, prompt in run.prompts.items():
        result = model.generate(
            torch.tensor([prompt]),
            num_beams=WIDTH,
            num_return_sequences=WIDTH,
            max_new_tokens=run.max_new_tokens,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
        log_probs = model.compute_transition_scores(
            result.sequences, result.scores, result.beam_indices
        )
        start = 1 if model.config.is_encoder_decoder else len(prompt)
        for beam, tokens in enumerate(result.sequences[:, start:].tolist()):
            count = int((result.beam_indices[beam] >= 0).sum())
            run.add(request, tokens[:count], beam=beam, log_probs=log_probs[beam, :count])
    return run


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_search_of_transformers_passes_and_its_ban_on_repeats_does_not(family):
    model, lengths = tiny_model(family), set()
    blank = tt.Run([[3, 4, 6], [8], [11, 12, 13, 14]], max_new_tokens=8, end_id=[1, 5, 9])
    for length_penalty, early_stopping in (
        (0.0, False),
        (1.0, True),
        (2.0, "never"),
        (-1.0, False),
    ):
        options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
        run = transformers_search(model, blank.blank(), **options)
        lengths |= {len(run[key].tokens) for key in run}
        scored = tt.score(model, run)
        tt.verify(scored, run, "fp32").check()
        scored.length_penalty = length_penalty
        tt.verify(scored, run, "exact").check()
    assert len(lengths) > 1
    run = transformers_search(model, blank.blank(), no_repeat_ngram_size=1, length_penalty=2.0)
    assert "sampler" in kinds(tt.verify(tt.score(model, run), run, "fp32"))


@pytest.mark.parametrize("count", [6, 24])
def test_greedy_decoding_does_not_pass_as_the_best_beam(count):
    options = {"prompts": [[2, n] for n in range(count)]}
    greedy, golden = searched(width=1, **options), searched(**options)
    found = tt.verify(golden, greedy, "fp32", sequences=1).verdict
    assert found == "fail" or (found == "inconclusive" and count == 6)
    for policy in ("bf16", "exact"):
        report = tt.verify(tt.score(toy_model, greedy), greedy, policy, sequences=1)
        assert report.verdict == "inconclusive"
        assert "all the beams" in report.doubts[0]
    best = searched(lambda beams: beams[:1], noisy(0, 0.04), **options)
    tt.verify(golden, best, "bf16", sequences=1).check()
    tt.verify(tt.score(toy_model, best), best, "bf16", sequences=1).check()


def test_best_beams_that_are_often_worse_than_the_goldens_do_not_pass():
    options = {"prompts": [[2, n] for n in range(50)], "ends": ENDS, "stated": 1.0}
    golden = searched(length_penalty=1.0, **options)
    narrow = searched(lambda beams: beams[:1], length_penalty=0.0, **options)
    report = tt.verify(golden, narrow, "fp32", sequences=1)
    assert report.verdict == "inconclusive"
    assert "length_penalty" in report.doubts[0]
    best = searched(lambda beams: beams[:1], length_penalty=1.0, **options)
    tt.verify(golden, best, "fp32", sequences=1).check()


@pytest.mark.parametrize("fault", [{"width": 2}, {"width": 6}, {"penalty": 0.5}])
@pytest.mark.parametrize("sequences", [1, 2])
def test_best_beams_that_change_more_than_rounding_explains_do_not_pass(fault, sequences):
    options = {"prompts": [[2, n] for n in range(24)]}
    golden = searched(**options)
    run = searched(lambda beams: beams[:sequences], **fault, **options)
    assert any(run[request, 0].tokens != golden[request, 0].tokens for request in run.prompts)
    assert not tt.verify(golden, run, "fp32", sequences=sequences)


@pytest.mark.parametrize(("policy", "size"), [("fp32", 1e-5), ("fp16", 0.005), ("bf16", 0.04)])
@pytest.mark.parametrize("seed", range(3))
def test_best_beams_that_rounding_changes_pass_with_a_note(policy, size, seed):
    options = {"prompts": [[2, n] for n in range(24)]}
    best = searched(lambda beams: beams[:1], noisy(seed, size), **options)
    (report := tt.verify(searched(**options), best, policy, sequences=1)).check()
    assert "check all the beams" in str(report)


def test_copies_of_one_request_lose_their_best_beam_only_once():
    def verdict(prompts):
        greedy = searched(prompts=prompts, width=1)
        return tt.verify(searched(prompts=prompts), greedy, "fp32", sequences=1).verdict

    lost = [prompt for n in range(12) if verdict([prompt := [2, n]]) == "inconclusive"]
    assert verdict(lost[:4]) == "fail"
    assert verdict(lost[:1] * 4) == "inconclusive"


@pytest.mark.parametrize(
    ("fault", "trait"),
    [
        ({"ends": ENDS, "finishes": False}, "a minimum length"),
        ({"ends": ENDS, "least": 6}, "a minimum length"),
        ({"bans_pairs": True}, "a ban on repeats"),
    ],
)
def test_a_search_that_never_does_what_the_goldens_often_does_cannot_pass(fault, trait):
    """The coarse policy's slack lets every single lost beam be a near tie."""
    model = looping if "bans_pairs" in fault else toy_model
    options = {"prompts": [[2, n] for n in range(16)], "ends": fault.get("ends", ())}
    golden = searched(model=model, **options)
    report = tt.verify(golden, searched(model=model, **options | fault), "w4a16")
    assert report.verdict == "inconclusive"
    assert trait in report.doubts[-1]
    tt.verify(golden, searched(model=noisy(0, 0.3, model), **options), "w4a16").check()


def looping(tokens):
    return toy_model(tokens) + 4 * np.eye(50, dtype="f4")[[tokens[0], *tokens[:-1]]]


def test_all_the_beams_show_no_less_than_the_best_one():
    options = {"prompts": [[2, n] for n in range(24)]}
    golden, run = searched(**options), searched(width=6, change=lambda b: b[:WIDTH], **options)
    assert not tt.verify(golden, run, "fp32")


def test_two_beams_may_differ_only_in_the_end_tokens_that_they_leave_out(verify):
    ends = tuple(range(0, 48, 2))
    options = {"ends": ends, "prompts": [[2, n] for n in range(24)], "length_penalty": 0.7}
    run = searched(lambda beams: without_ends(beams, ends), **options)
    assert any(len({tuple(run[n, b].tokens) for b in range(WIDTH)}) < WIDTH for n in run.prompts)
    verify(run, **options).check()
    twice = searched(lambda beams: [beams[0], *beams[:3]], **options)
    assert "never gives a sequence twice" in str(verify(twice, **options))


@pytest.mark.heavy
@pytest.mark.parametrize(("rank", "verdict"), [(3, "inconclusive"), (200, "fail")])
def test_a_beam_may_stop_unseen_only_where_an_end_token_is_a_candidate(rank, verdict):
    """transformers ends a beam only among its best two candidates, and vLLM among four."""
    model, options = copy.deepcopy(reference()), {"max_new_tokens": 6, "beam_width": 2}
    free = tt.record(model, [[5, 9, 33]], **options)
    model.generation_config.eos_token_id = int(np.argsort(-free[0, 1].logits.to_numpy()[5])[rank])
    golden = tt.record(model, [[5, 9, 33]], precisions=["fp32"], **options).compact()
    assert golden[0, 1].tokens == free[0, 1].tokens
    run = golden.blank()
    for beam, length in enumerate([6, 5]):
        run.add(0, golden[0, beam].tokens[:length], beam=beam)
    assert tt.verify(golden, run, "fp32").verdict == verdict


@pytest.mark.heavy
def test_a_calibrated_check_fails_beams_that_stop_early_and_names_the_stops_it_would_excuse():
    model, options = copy.deepcopy(reference()), {"max_new_tokens": 6, "beam_width": 2}
    model.generation_config.eos_token_id = 111
    golden = tt.record(model, [[5, 9, 33], [40, 41]], precisions=["fp32"], **options).compact()
    assert {output.tokens[-1] == 111 for output in golden.outputs.values()} == {False, True}
    run = golden.blank()
    for (request, beam), output in golden.outputs.items():
        run.add(request, output.tokens[:-1], beam=beam, log_probs=output.log_probs[:-1])
    report = tt.verify(golden, run, "fp32")
    assert "length" in kinds(report)
    assert "a beam that is cut short where an end token is a candidate" in report.blind_to


@pytest.mark.heavy
def test_a_length_penalty_that_loses_only_a_lower_beam_is_named():
    model = copy.deepcopy(reference(initializer_range=0.02))
    model.lm_head.weight.data *= 25
    model.generation_config.eos_token_id = [5, 30, 55, 80, 105, 130]
    prompts = np.random.default_rng(43).integers(3, 300, (1, 10)).tolist()
    options = {"max_new_tokens": 12, "beam_width": 4}
    golden = tt.record(model, prompts, precisions=["fp32"], **options)
    for penalty in (0, 1):
        other = tt.record(model, prompts, precisions=(), length_penalty=penalty, **options)
        run = golden.blank()
        for (request, beam), output in other.outputs.items():
            run.add(request, output.tokens, beam=beam, log_probs=output.log_probs)
        assert [run[key].tokens != golden[key].tokens for key in golden] == [0, 0, 0, penalty]
        report = tt.verify(golden, run, "fp32")
        assert any("length_penalty" in name for name in report.blind_to) == penalty


@pytest.mark.parametrize("keep", [None, ["log_probs"]])
@pytest.mark.parametrize("policy", ["exact", "fp32", "bf16"])
def test_ended_beams_that_come_twice_do_not_pass_without_their_end_tokens(verify, policy, keep):
    def doubled(beams):
        return without_ends([b for b in beams for _ in range(1 + (b[-1] in ENDS))][:WIDTH])

    options = {"ends": ENDS, "prompts": [[3, n] for n in range(12)]}
    assert verify(edited(searched(without_ends, **options), keep=keep), policy, **options)
    assert not verify(edited(searched(doubled, **options), keep=keep), policy, **options)


def test_an_engines_own_golden_shows_how_many_equal_beams_there_may_be():
    ends = tuple(range(0, 48, 2))
    options = {"ends": ends, "prompts": [[2, n] for n in range(24)], "length_penalty": 0.7}
    golden = searched(lambda beams: without_ends(beams, ends), **options)
    tt.verify(golden, edited(golden), "bf16").check()
    run = searched(lambda beams: without_ends([beams[0], *beams[:3]], ends), **options)
    assert not tt.verify(golden, run, "bf16")


def as_a_server(run, fields, change=list):
    """`change` damages a beam's tokens, and leaves its values as they were."""
    served = run.blank()
    for (request, beam), output in run.outputs.items():
        rows = log_softmax(output.logits.to_numpy())
        tops = [{int(t): row[t] for t in np.argsort(-row)[:10]} for row in rows]
        values = {"log_probs": output.log_probs, "top_log_probs": tops}
        served.add(request, change(output.tokens), beam=beam, **{n: values[n] for n in fields})
    return served


BOTH = ("log_probs", "top_log_probs")


@pytest.mark.parametrize(
    ("in_golden", "in_run", "verdict"),
    [
        (BOTH, BOTH, "fail"),
        (["log_probs"], BOTH, "fail"),
        (BOTH, ["log_probs"], "fail"),
        (BOTH, ["top_log_probs"], "inconclusive"),
        (["log_probs"], ["log_probs"], "inconclusive"),
    ],
)
def test_wrong_last_tokens_with_right_values_do_not_pass_an_own_golden(in_golden, in_run, verdict):
    golden = as_a_server(searched(), in_golden)
    tt.verify(golden, as_a_server(searched(model=noisy(0, 0.04)), in_run), "bf16").check()
    best = searched(lambda beams: beams[:1])
    run = as_a_server(best, in_run, lambda tokens: [*tokens[:-1], 49])
    assert tt.verify(golden, run, "bf16", sequences=1).verdict == verdict


def test_a_token_that_its_own_entries_contradict_fails_anywhere_after_a_divergence():
    golden, best = as_a_server(searched(), ["log_probs"]), searched(lambda beams: beams[:1])
    run = as_a_server(best, BOTH, lambda tokens: [*tokens[:5], 49, *tokens[6:]])
    failures = tt.verify(golden, run, "fp16", sequences=1).failures
    assert {(each.kind, each.step) for each in failures} == {("log_probs", 5)}


def test_a_pass_says_that_log_probs_alone_cannot_judge_a_diverging_token():
    golden, run = searched(), searched(model=noisy(0, 0.3))
    for fields in (["log_probs"], BOTH):
        report = tt.verify(as_a_server(golden, fields), as_a_server(run, fields), "w8a16")
        assert (report.verdict, bool(report.divergences)) == ("pass", True)
        assert ("a beam with wrong tokens" in str(report)) == (fields != BOTH)


def test_equal_beams_that_stop_early_fail_where_there_is_no_end_token(verify):
    report = verify(searched(lambda beams: [beams[0][:-1]] * WIDTH))
    assert kinds(report) >= {"sampler", "length"}


@pytest.mark.parametrize(("change", "found"), [(list, set()), (reversed, {"sampler"})])
def test_beams_that_fill_the_context_are_ranked_too(change, found):
    run = searched(change, prompts=PROMPTS[:1])
    run.max_new_tokens = STEPS + 5
    golden = tt.score(toy_model, run)
    golden.meta["full_context"] = len(PROMPTS[0]) + STEPS
    assert kinds(tt.verify(golden, run, "fp32")) == found


@pytest.mark.parametrize(("change", "found"), [(list, set()), (reversed, {"sampler"})])
def test_beams_with_logits_alone_are_ranked_by_those(verify, change, found):
    """The policy allows each beam's sum an error that is far above the gaps between them."""
    run = edited(searched(change), keep=["logits"])
    assert kinds(verify(run, "w8a8")) == found


@pytest.mark.parametrize(("change", "found"), [(list, set()), (reversed, {"sampler"})])
def test_beams_may_leave_a_golden_that_has_logits_alone(change, found):
    golden = edited(searched(), keep=["logits"])
    run = edited(searched(change, model=noisy(1, 0.05)), keep=["logits"])
    report = tt.verify(golden, run, "w8a8")
    assert (kinds(report), bool(report.divergences)) == (found, True)


def with_entries(run):
    listed = run.blank()
    for (request, beam), output in run.outputs.items():
        rows = log_softmax(np.asarray(output.logits))
        best = [{int(t): row[t] for t in np.argsort(-row)[:10]} for row in rows]
        listed.add(
            request, output.tokens, beam=beam, log_probs=output.log_probs, top_log_probs=best
        )
    return listed


def test_the_entries_of_an_engines_own_golden_show_the_candidates_of_its_search():
    golden = with_entries(searched())
    run = golden.blank()
    for request, prompt in golden.prompts.items():
        starts = np.argsort(-toy_model(prompt)[-1])[:WIDTH].tolist()
        beams = [[start, *decode([*prompt, start], STEPS - 1)] for start in starts]
        for beam, tokens in enumerate(beams):  # Each goes on greedily, and none takes over another.
            emit(run, request, tokens, beam)
    assert "would have dropped it" in str(tt.verify(golden, with_entries(run), "fp16"))
    for seed in range(8):
        tt.verify(golden, with_entries(searched(model=noisy(seed, 0.04))), "bf16").check()


def test_a_golden_without_canaries_still_names_what_a_search_could_get_wrong():
    run = searched()
    report = tt.verify(tt.score(toy_model, run), run, "fp32")
    assert report
    assert "could pass too: a search that picks other" in " ".join(str(report).split())


@pytest.mark.heavy
def test_fixed_limits_name_the_faults_of_a_search_too():
    run = tt.record(reference(), [[5, 6, 7]], max_new_tokens=6, beam_width=3, precisions=())
    report = tt.verify(tt.score(reference(), run, precisions="bf16"), run, "fp32")
    assert not report.calibrated
    assert any("picks other candidates" in name for name in report.blind_to)
