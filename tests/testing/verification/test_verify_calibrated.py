"""verify against the noise of twins, on engines that really decode in 16 bits."""

import collections
import copy
import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support import engine, models
from tests.support.common import needs
from tests.support.engine import (
    DTYPES,
    PROMPTS,
    VOCABULARY,
    cause,
    generate,
    in_dtype,
    narrow,
    reference,
    verdicts,
)
from tests.support.models import decoder
from tests.support.runs import kinds, sampler

pytestmark = pytest.mark.heavy

ALL_FIELDS = ("top_log_probs", "log_probs", "logits", "context_logits")


@functools.cache
def recorded():
    options = {"max_new_tokens": engine.STEPS, "ignore_eos": True, "precisions": list(DTYPES)}
    return tt.record(reference(), PROMPTS, **options)


@pytest.mark.parametrize("field", ALL_FIELDS[:3])
@pytest.mark.parametrize("precision", DTYPES)
def test_a_correct_engine_is_as_noisy_as_its_twin(precision, field):
    run = generate(narrow(DTYPES[precision]), [field])
    for report in (verdicts(run, precision), tt.verify(recorded().compact(), run, precision)):
        report.check()
        # In float32 this engine has the reference's own arithmetic, and may have no error at all.
        assert (0 if precision == "fp32" else 0.6) < report.noise_ratio < 1.4
        assert "times" in str(report).splitlines()[1]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", DTYPES)
def test_the_engine_and_the_reference_may_run_on_the_gpu(precision):
    run = generate(in_dtype(reference(), DTYPES[precision], "cuda"), ALL_FIELDS)
    for device in ("cuda", "cpu"):
        golden = tt.score(reference(), run, precisions=[precision], device=device)
        for each in (golden, golden.compact()):
            (report := tt.verify(each, run, precision)).check()
            assert report.calibrated
            assert precision == "fp32" or 0.6 < report.noise_ratio < 1.4


@pytest.mark.parametrize(("coarse", "claimed"), [("bfloat16", "fp16"), ("float16", "fp32")])
def test_a_coarser_engine_than_claimed_fails_and_is_told_what_it_is(coarse, claimed):
    report = tt.verify(recorded(), generate(narrow(coarse)), claimed)
    assert report.verdict == "fail"
    assert report.noise_ratio > 5
    assert f"passes under {'bf16' if claimed == 'fp16' else 'fp16'}" in cause(report)


def scaled_layer():
    model = copy.deepcopy(narrow())
    model.model.layers[1].mlp.down_proj.weight.data *= 1.2
    return model


def wrong_rope_base():
    model = copy.deepcopy(narrow())
    model.model.rotary_emb.inv_freq **= 1.25
    return model


FAULTS = {
    "every step": (scaled_layer, {}),
    "rope base": (wrong_rope_base, {}),
    "off by one": (narrow, {"inputs": engine.next_position}),
    "decode steps only": (narrow, {"inputs": engine.lost_slot}),
    "from position 30 on": (narrow, {"inputs": engine.window_of(30)}),
    "block boundaries, every 16": (narrow, {"inputs": engine.wrong_at_block_starts}),
    "temperature of 1.0": (narrow, {"process": lambda row, seen: row / 1.04}),
    "repetition penalty of about 1.2": (narrow, {"process": engine.penalised}),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_fails_with_its_cause(words):
    model, options = FAULTS[words]
    report = verdicts(generate(model(), **options))
    assert words in cause(report)
    assert "small" not in cause(report)


def listed_most(run):
    """The token that is in the most top_log_probs."""
    listed = (token for key in run for step in run[key].top_log_probs for token in step)
    return collections.Counter(listed).most_common(1)[0][0]


@pytest.mark.parametrize("field", ["top_log_probs", "logits"])
@pytest.mark.parametrize("size", [0.6, 3.0, 20.0])
def test_a_logit_bias_on_one_token_is_named(size, field):
    token = listed_most(generate(narrow()))

    def biased(row, seen):
        row[token] += size
        return row

    found = cause(verdicts(generate(narrow(), [field], process=biased)))
    named = re.match(rf"a logit bias of about (\S+) on token {token} is", found)
    assert named, found
    assert float(named[1]) == pytest.approx(size, rel=0.15)


@pytest.mark.parametrize(("size", "verdict"), [(0, "pass"), (0.5, "inconclusive")])
def test_a_logit_bias_does_not_pass_where_prompts_share_a_template(size, verdict):
    templated = [[n, *PROMPTS[-1]] for n in (3, 4, 5)]
    options = {"prompts": [*templated, *PROMPTS[:-1], *(p[::-1] for p in PROMPTS)], "steps": 3}
    plain = generate(narrow(), **options)
    steps = [set(top) for key in plain for top in plain[key].top_log_probs]
    token = min(steps[0] & steps[3] & steps[6], key=lambda t: sum(t in each for each in steps))
    assert sum(token in each for each in steps) == len(templated)

    def biased(row, seen):
        row[token] += size
        return row

    report = verdicts(generate(narrow(), process=biased, **options))
    assert report.verdict == verdict
    assert (f"token {token} is typically off" in str(report)) == (size > 0)


@pytest.mark.parametrize("keep", [["top_log_probs"], []])
def test_rounding_may_choose_a_far_token_among_many_rivals(keep):
    folder = Path(__file__).parents[2] / "data" / "heavy_tails"
    golden, given = tt.Run.load(folder / "golden"), tt.Run.load(folder / "eager")
    run = given.blank()
    for request in given.prompts:
        output = given[request]
        run.add(request, output.tokens, **{name: getattr(output, name) for name in keep})
    report = tt.verify(golden, run, "bf16")
    assert report.stats["margin"] > 1
    assert report.failures == []


def test_the_second_best_token_fails_where_it_has_no_rivals():
    """One such choice is enough, at 12 to 16 times the error of a real engine."""
    run = generate(narrow(), ["logits"])
    golden, wrong = tt.score(reference(), run), []
    for request in run.prompts:
        exact, rounded = (each[request].logits.to_numpy() for each in (golden, run))
        best = np.argsort(-exact, 1)[:, :10]
        gaps = exact.max(1, keepdims=True) - np.take_along_axis(exact, best, 1)
        errors = np.take_along_axis(rounded - exact, best, 1).std(1)
        gaps /= np.maximum(errors, np.median(errors))[:, None]
        for step in np.flatnonzero((gaps[:, 1] > 12) & (gaps[:, 1] < 16) & (gaps[:, 2] > 24)):
            tokens = [*run[request].tokens[:step], int(best[step, 1])]
            wrong.append(tt.Run([run.prompts[request]], max_new_tokens=len(tokens)))
            wrong[-1].add(0, tokens)
    # At some step, a twin may happen to be twice as noisy as this engine.
    assert sum(kinds(verdicts(each)) == {"token"} for each in wrong) > len(wrong) / 2


def test_each_field_is_judged_by_itself():
    right = generate(narrow(), ALL_FIELDS)
    verdicts(right).check()
    run = right.blank()
    for key in right:
        output = right[key]
        context = output.context_logits.astype("float32").to_numpy(copy=True)
        context[2] = context[3]
        run.add(
            key[0],
            output.tokens,
            logits=output.logits,
            log_probs=output.log_probs.to_numpy() * 1.5,
            context_logits=context,
        )
    assert kinds(verdicts(run)) == {"log_probs", "context_logits"}


def test_a_check_that_could_not_see_a_gross_fault_is_inconclusive():
    run = generate(narrow(), [], prompts=PROMPTS[:1], steps=1)
    report = verdicts(run)
    assert (report.verdict, report.ok, report.failures) == ("inconclusive", False, [])
    assert "4-bit weights" in report.blind_to
    assert str(report).startswith("INCONCLUSIVE under bf16\nan engine with 4-bit weights")
    assert "top_log_probs" in report.doubts[0]
    assert json.loads(json.dumps(report.to_dict()))["verdict"] == "inconclusive"
    assert "verdict inconclusive" in report.to_html()
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        report.check()


def test_a_model_whose_rounding_hides_everything_cannot_pass():
    """Like Pythia's, its logits are so large that bfloat16 keeps nothing of their differences."""
    model = copy.deepcopy(reference())
    model.lm_head.bias = needs("torch").nn.Parameter(model.lm_head.weight.new_full((300,), 2000))
    report = verdicts(generate(in_dtype(model, "bfloat16")), model=model)
    assert report.verdict == "inconclusive"
    assert "finer precision" in report.doubts[0]


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("Mistral", {"sliding_window": 24}, "a fault in the sliding window of 24 tokens"),
        ("Mistral", {"sliding_window": None}, None),
        ("Qwen2", {"sliding_window": 24, "use_sliding_window": False}, None),
        (
            "Llama",
            {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 24}},
            "a fault in the rope scaling beyond 24 tokens",
        ),
    ],
)
@pytest.mark.parametrize("policy", ["fp16", "w8a8"])
def test_what_acts_only_on_longer_sequences_is_named(family, changes, name, policy, tmp_path):
    model = decoder(family, **changes)
    # Neither a long output nor bare tokens show what the pass over a long prompt does.
    for length, steps, has_values in ((12, 24, True), (31, 4, False), (31, 4, True)):
        golden = tt.record(model, [list(range(3, 3 + length))], max_new_tokens=steps)
        golden.compact().save(tmp_path / "golden")
        run = golden.blank()
        run.add(0, golden[0].tokens, logits=golden[0].logits if has_values else None)
        report = tt.verify(tt.Run.load(tmp_path / "golden"), run, policy)
        is_named = name and not (length > 30 and has_values)
        assert [each for each in report.blind_to if "24 tokens" in each] == [name] * bool(is_named)


@pytest.mark.parametrize(
    ("length", "size", "verdict"),
    [(2000, 1, "pass"), (2000, 4, "inconclusive"), (2000, 20, "fail"), (30, 4, "fail")],
)
def test_errors_that_a_long_float16_sum_explains_are_inconclusive(length, size, verdict):
    """llama.cpp's flash attention gives 4 times the noise at position 2,000."""
    model = reference(max_position_embeddings=4096)
    prompt = np.random.default_rng(0).integers(3, 300, length).tolist()
    rounded = generate(in_dtype(model, "float16"), ["logits"], prompts=[prompt])
    golden = tt.score(model, rounded, precisions=["fp16"])
    exact = golden[0].logits.to_numpy()
    run = rounded.blank()
    run.add(0, rounded[0].tokens, logits=exact + size * (rounded[0].logits.to_numpy() - exact))
    report = tt.verify(golden, run, "fp16")
    assert report.verdict == verdict
    assert ("sums in float16" in str(report)) == (verdict == "inconclusive")


def test_a_pass_under_exact_says_that_it_tried_no_canaries():
    assert "exact tries no canaries" in str(tt.verify(recorded(), recorded()))


def test_what_a_check_is_blind_to_really_passes_it():
    options = {"prompts": PROMPTS[-1:], "steps": 3}
    report = verdicts(generate(narrow(), ["log_probs"], **options))
    assert "a temperature of 1.05" in report.blind_to
    warm = generate(narrow(), ["log_probs"], process=lambda row, seen: row / 1.05, **options)
    assert not verdicts(warm).failures
    assert verdicts(generate(narrow())).blind_to == ["a norm epsilon 1e-4 too large"]


def test_tokens_alone_are_judged_by_margins():
    report = verdicts(generate(narrow(), []))
    assert (report.verdict, report.noise_ratio) == ("pass", None)
    assert "a temperature of 1.05" in report.blind_to
    assert kinds(verdicts(generate(wrong_rope_base(), []))) == {"token"}


def test_limits_that_the_user_gave_still_apply():
    run, golden = generate(narrow(), ["logits"]), recorded()
    strict = tt.verify(golden, run, tt.Policy("bf16", max_kl=1e-7))
    assert (strict.calibrated, kinds(strict)) == (True, {"logits"})
    assert not tt.verify(golden, run, tt.Policy("bf16", noise_ratio=0.3))
    assert tt.verify(golden, run, tt.Policy("fp16", noise_ratio=15))
    fitted = tt.verify(golden, run, tt.Policy.fit(golden, run))
    assert (fitted.verdict, fitted.calibrated) == ("pass", False)


def test_without_noise_the_fixed_table_is_used_and_named():
    run = generate(narrow())
    report = tt.verify(recorded(), run, "w8a8")
    assert (report.calibrated, report.noise_ratio) == (False, None)
    assert "a temperature of 1.05" in report.blind_to
    assert "the golden has no noise for w8a8" in str(report)
    assert not tt.verify(recorded().compact(noise=False), run, "bf16").calibrated
    with pytest.raises(ValueError, match="--precision w8a8"):
        tt.verify(recorded(), run, tt.Policy("w8a8", noise_ratio=3))


def test_low_coverage_is_inconclusive():
    report = tt.verify(recorded(), generate(narrow()), "bf16", flaky=[(n, 0) for n in range(5)])
    assert report.coverage < 0.25
    assert report.verdict == "inconclusive"
    assert "score(model, run)" in report.doubts[0]


@pytest.mark.parametrize("settings", [{"temperature": 1.3}, {"temperature": 0.8, "top_p": 0.9}])
def test_a_sampled_run_is_judged_from_a_compact_golden(settings):
    fields = ["top_log_probs", "log_probs"]
    verdicts(generate(narrow(), fields, choose=sampler(0, **settings), **settings)).check()
    cold = sampler(0, **settings | {"temperature": 0.4})
    assert kinds(verdicts(generate(narrow(), fields, choose=cold, **settings))) == {"sampler"}


def search(model, golden, **options):
    torch, run = needs("torch"), golden.blank()
    for request, prompt in golden.prompts.items():
        result = model.generate(
            torch.tensor([prompt]),
            num_beams=3,
            num_return_sequences=3,
            length_penalty=0.0,
            max_new_tokens=golden.max_new_tokens,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
        scores = model.compute_transition_scores(
            result.sequences, result.scores, result.beam_indices
        )
        for beam, tokens in enumerate(result.sequences[:, -golden.max_new_tokens :].tolist()):
            run.add(request, tokens, beam=beam, log_probs=scores[beam])
    return run


@pytest.mark.parametrize("has_encoder", [False, True])
def test_a_beam_search_is_judged(has_encoder):
    model = reference()
    if has_encoder:
        sizes = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2}
        ids = {"eos_token_id": None, "forced_eos_token_id": None, "decoder_start_token_id": 2}
        heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
        names = {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "init_std": 0.15}
        config = needs("transformers").BartConfig(vocab_size=300, **sizes, **ids, **heads, **names)
        model = models.seeded("BartForConditionalGeneration", config)
    golden = tt.record(model, PROMPTS, max_new_tokens=8, beam_width=3, ignore_eos=True)
    correct = search(in_dtype(model, "bfloat16"), golden)
    faulty = search(
        in_dtype(model, "bfloat16"), golden, repetition_penalty=3.0, no_repeat_ngram_size=1
    )
    wrong = in_dtype(model, "bfloat16")
    wrong.get_input_embeddings().weight.data *= 1.3
    for report in (verdicts(correct, model=model), tt.verify(golden.compact(), correct, "bf16")):
        report.check()
        assert 0.5 < report.noise_ratio < 1.5
    assert verdicts(faulty, model=model).verdict == "fail"
    assert tt.verify(golden.compact(), search(wrong, golden), "bf16").verdict == "fail"


def test_a_model_with_a_short_window_of_its_own_can_pass():
    model = reference("Mistral", sliding_window=3)
    verdicts(generate(in_dtype(model, "bfloat16")), model=model).check()


@pytest.mark.parametrize(
    "change", [lambda tail: tail.flip(0), lambda tail: tail - 1e4, lambda tail: tail - np.inf]
)
def test_unlikely_logits_are_checked_too(change):
    def process(row, seen):
        tail, row = row.argsort(descending=True)[100:], row.clone()
        row[tail] = change(row[tail])
        return row

    assert "logits" in kinds(verdicts(generate(narrow(), ["logits"], process=process)))


def test_one_masked_logit_is_seen_by_a_compact_golden_too():
    def process(row, seen):
        return row.index_fill(0, row.argmin(), -np.inf) if len(seen) == 8 else row

    (failure,) = verdicts(generate(narrow(), ["logits"], process=process)).failures
    assert (failure.step, failure.message) == (2, "tokens masked (-inf) on one side only: 1")


def test_a_note_names_the_last_ids_if_none_was_ever_likely():
    model = copy.deepcopy(reference())
    model.lm_head.weight.data[-20:] = 0
    run = generate(in_dtype(model, "bfloat16"))
    likely = max(token for key in run for row in run[key].top_log_probs for token in row)
    assert likely < VOCABULARY - 20
    assert f"no token from id {likely + 1} on" in str(verdicts(run, model=model))


@pytest.mark.parametrize("decimals", [3, 4, 5])
def test_log_probs_printed_with_few_decimals_are_no_fault(decimals):
    exact = generate(narrow("float32"))
    run = exact.blank()
    for request in exact.prompts:
        tops = [
            {t: round(v, decimals) for t, v in top.items()} for top in exact[request].top_log_probs
        ]
        run.add(request, exact[request].tokens, top_log_probs=tops)
    verdicts(run, "fp32").check()


def test_fixed_limits_that_a_gross_canary_passes_are_inconclusive():
    report = tt.verify(
        recorded(),
        generate(narrow(), ["log_probs"]),
        tt.Policy("w8a8", **dict.fromkeys(["margin", "max_log_prob", "mean_log_prob"], 50)),
    )
    assert (report.verdict, report.calibrated) == ("inconclusive", False)
    assert "4-bit weights" in report.blind_to


def test_drafts_keep_the_noise():
    for golden in (recorded(), recorded().compact()):
        _, expected = tt.make_drafts(golden, 4)
        for temperature in (1, 1.1):
            whole, run = (
                generate(narrow("float32"), process=lambda row, _, t=temperature: row / t),
                expected.blank(),
            )
            for request in expected.prompts:
                count = len(expected[request].tokens)
                run.add(
                    request,
                    whole[request].tokens[:count],
                    top_log_probs=whole[request].top_log_probs[:count],
                )
            report = tt.verify(expected, run, "bf16")
            assert (report.calibrated, report.ok) == (True, temperature == 1)


def test_an_engine_may_stop_at_the_models_end_token_without_stating_it():
    model, whole = copy.deepcopy(reference()), generate(narrow("float32"), prompts=PROMPTS[:1])
    model.generation_config.eos_token_id = end = whole[0].tokens[5]
    count = whole[0].tokens.index(end) + 1
    run = tt.Run(PROMPTS[:1], max_new_tokens=16)
    run.add(0, whole[0].tokens[:count], top_log_probs=whole[0].top_log_probs[:count])
    verdicts(run, "fp32", model).check()


def test_a_stop_after_a_divergence_is_inconclusive_if_no_end_token_is_shown():
    golden = copy.copy(recorded())
    unused = set(range(300)).difference(*(golden[key].tokens for key in golden))
    golden.ignore_eos, golden.end_id = False, max(unused)
    run, policy = golden.blank(), tt.Policy("bf16", margin=100)
    for request in golden.prompts:
        tokens = golden[request].tokens
        run.add(request, tokens if request else [*tokens[:5], tokens[5] ^ 1])
    report = tt.verify(golden, run, policy)
    assert report.verdict == "inconclusive"
    assert "stops without an end token" in report.doubts[0]


@pytest.mark.parametrize("diverges", [False, True])
def test_a_stop_after_a_divergence_is_named_if_the_engine_leaves_out_its_end_tokens(diverges):
    model = copy.deepcopy(reference())
    model.generation_config.eos_token_id = end = recorded()[1].tokens[9]
    golden = tt.record(model, PROMPTS, max_new_tokens=16)
    run = golden.blank()
    for request in golden.prompts:
        tokens = [token for token in golden[request].tokens if token != end]
        run.add(request, [*tokens[:3], tokens[3] ^ 1] if diverges and not request else tokens)
    report = tt.verify(golden, run, tt.Policy("bf16", margin=100))
    assert report.failures == []
    assert any("cut short" in name for name in report.blind_to) == diverges


@pytest.mark.parametrize("policy", ["exact", "bf16"])
def test_sampled_tokens_alone_are_inconclusive_under_any_policy(policy):
    run = generate(reference(), [], choose=sampler(0), temperature=1.0)
    report = tt.verify(tt.score(reference(), run, precisions=["bf16"]), run, policy)
    assert report.verdict == "inconclusive"
    assert "top_log_probs" in report.doubts[0]
    (report := tt.verify(tt.score(reference(), run, precisions=()), run, policy)).check()
    assert "only the draws were judged" in str(report)


@pytest.mark.parametrize(
    ("total", "fails"),
    [
        (sum, False),
        (lambda values: needs("torch").tensor(values).bfloat16().cumsum(0)[-1].item(), False),
        (lambda values: sum(values[:-1]), True),
        (lambda values: sum(values) + values[0], True),
    ],
    ids=["right", "in bfloat16", "without the last", "the first twice"],
)
def test_a_sum_must_be_that_of_the_runs_own_log_probs_however_coarse_the_engine(total, fails):
    given = generate(narrow(), ["log_probs"])
    run = given.blank()
    for request in run.prompts:
        values = given[request].log_probs.tolist()
        run.add(request, given[request].tokens, log_probs=values, cum_log_prob=total(values))
    assert ("its own log_probs" in str(verdicts(run, "w4a16"))) == fails


def test_log_probs_must_fit_the_runs_own_entries_after_a_divergence():
    folder = Path(__file__).parents[2] / "data" / "calibrated"
    golden, given = tt.Run.load(folder / "golden"), tt.Run.load(folder / "bf16")
    diverging = {each.request for each in tt.verify(golden, given, "bf16").divergences}
    for wrong, failing in ((0.0, set()), (-3.0, {"log_probs"})):
        run = golden.blank()
        for request in run.prompts:
            tokens, entries = given[request].tokens, given[request].top_log_probs
            values = [each[token] for token, each in zip(tokens, entries, strict=True)]
            if request in diverging:
                values[-1] += wrong
            run.add(request, tokens, log_probs=values, top_log_probs=entries)
        assert kinds(tt.verify(golden, run, "bf16")) == failing
