"""Each rule of verify, on either side of its limit."""

import json
import math

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tests.support.runs import (
    END,
    edited,
    kinds,
    log_softmax,
    parts,
    places,
    put,
    sample,
    shift,
    toy_model,
    toy_run,
)

JUDGING = ["exact", "fp32", "w8a8"]
NAN, INF = math.nan, math.inf


@pytest.fixture
def golden():
    return toy_run()


def single(tokens, prompt=(1, 1), *, max_new_tokens=None, end_id=None, **values):
    run = tt.Run([prompt], max_new_tokens=max_new_tokens, end_id=end_id)
    run.add(0, tokens, **values)
    return run


@pytest.mark.parametrize("policy", JUDGING)
class TestWhatTensorRTLLMLetsPass:
    def test_a_missing_request(self, golden, policy):
        run = edited(golden, lambda _: False, at=1)
        assert places(tt.verify(golden, run, policy)) == [("missing", 1, 0, None)]

    def test_a_missing_beam(self, policy):
        golden = sample("beam4_fp32")
        run = edited(golden, lambda _: False, at=(2, 3))
        assert places(tt.verify(golden, run, policy)) == [("missing", 2, 3, None)]

    def test_a_wrong_echo(self, policy):
        run = single([1, 7, 5], includes_prompt=True)
        (failure,) = tt.verify(single([5]), run, policy).failures
        assert (failure.kind, failure.expected, failure.actual) == ("prompt", 1, 7)

    @pytest.mark.parametrize(("tokens", "kind"), [([5, 8], "token"), ([5, 9, 3], "length")])
    def test_anything_from_the_end_token_on(self, policy, tokens, kind):
        golden = single([5, 9], end_id=9, max_new_tokens=2)
        assert kinds(tt.verify(golden, single(tokens), policy)) == {kind}

    def test_the_second_half_of_a_speculative_run(self, golden, policy):
        _, expected = tt.make_drafts(golden, 6)
        run = edited(expected, put("tokens", -1, END), at=2, keep=())
        last = len(run[2].tokens) - 1
        assert places(tt.verify(expected, run, policy)) == [("token", 2, 0, last)]

    def test_garbage_as_a_sample(self, policy):
        random = np.random.default_rng(0)
        run = toy_run(steps=16, choose=lambda _: random.integers(END), temperature=1.0)
        assert kinds(tt.verify(tt.score(toy_model, run), run, policy)) == {"sampler"}

    def test_the_log_probs_of_a_beam(self, policy):
        golden = sample("beam4_fp32")
        run = edited(golden, shift("log_probs", 5, -7), at=(2, 3))
        assert places(tt.verify(golden, run, policy))[0] == ("log_probs", 2, 3, 5)

    @pytest.mark.parametrize(
        ("name", "index", "step"),
        [("logits", (2, 0), 2), ("context_logits", (0, 0), -3), ("log_probs", 2, 2)],
    )
    def test_nan_on_both_sides(self, golden, policy, name, index, step):
        both = edited(golden, put(name, index, NAN), at=1)
        report = tt.verify(both, both, policy)
        assert places(report) == [(name, 1, 0, step)]
        assert "NaN" not in json.dumps(report.to_dict()["stats"])
        assert "<html" in report.to_html()

    def test_a_finite_logit_for_a_masked_one(self, golden, policy):
        masked = edited(golden, put("logits", (3, END), -INF), at=0)
        assert tt.verify(masked, masked, policy)
        for pair in ((masked, golden), (golden, masked)):
            assert places(tt.verify(*pair, policy)) == [("logits", 0, 0, 3)]

    def test_too_few_logits(self, golden, policy):
        run = edited(golden, lambda found: found.update(logits=found["logits"][:-1]), at=3)
        assert places(tt.verify(golden, run, policy)) == [("shape", 3, 0, None)]
        assert places(tt.verify(run, golden, policy)) == [("shape", 3, 0, None)]
        run = edited(golden, lambda found: found.update(logits=found["logits"][:0]))
        assert kinds(tt.verify(golden, run, policy)) == {"shape"}


@pytest.mark.parametrize("policy", [*JUDGING, "differs"])
def test_a_check_of_nothing_fails(golden, policy):
    assert kinds(tt.verify(golden, golden.blank(), policy)) == {"missing"}
    assert kinds(tt.verify(golden.blank(), golden, policy)) == {"missing"}
    assert kinds(tt.verify(tt.Run(), tt.Run(), policy)) == {"missing"}
    assert not tt.verify(single([]), single([]), policy)
    assert kinds(tt.verify(golden, golden, policy, flaky=list(golden))) == {"coverage"}


def test_extra_outputs_and_other_prompts(golden):
    run = edited(golden, keep=())
    run.add("stray", [1])
    run.add(0, [1], beam=1)
    run.prompts[2][-1] += 1
    assert places(tt.verify(golden, run)) == [
        ("unexpected", "stray", 0, None),
        ("unexpected", 0, 1, None),
        ("prompt", 2, None, None),
    ]


def test_fields_names_exactly_what_the_run_holds(golden):
    run = edited(golden, keep=["log_probs", "cum_log_prob"])
    assert tt.verify(golden, run)
    assert tt.verify(golden, run, fields=["log_probs"])
    assert kinds(tt.verify(golden, run, fields=["log_probs", "logits"])) == {"missing"}
    assert kinds(tt.verify(golden, run, fields=[])) == {"unexpected"}
    assert "not compared: logits, context_logits" in str(tt.verify(run, golden))


@pytest.mark.parametrize("name", ["log_probs", "logits", "context_logits", "cum_log_prob"])
def test_a_value_that_only_some_outputs_hold(golden, name):
    run = edited(golden, lambda found: found.update({name: None}), at=1)
    assert places(tt.verify(golden, run)) == [("missing", 1, 0, None)]
    assert places(tt.verify(run, golden)) == [("missing", 1, 0, None)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("policy", JUDGING)
@pytest.mark.parametrize(("index", "value"), [((2, 0), NAN), ((2, 0), INF), (2, -INF), (2, INF)])
def test_a_broken_golden_row_fails_a_run_that_holds_no_logits(golden, policy, index, value):
    broken = edited(golden, put("logits", index, value), at=1)
    run = edited(golden, keep=["log_probs"])
    for tried in (run, edited(run, put("tokens", 2, 0), at=1)):
        assert ("logits", 1, 0, 2) in places(tt.verify(broken, tried, policy))


def test_padded_logits_need_vocab_size(golden):
    def pad(found):
        for name in ("logits", "context_logits"):
            found[name] = np.pad(found[name], ((0, 0), (0, 14)), constant_values=99)

    assert "shape" in kinds(tt.verify(golden, edited(golden, pad)))
    assert tt.verify(golden, edited(golden, pad), "fp32", vocab_size=50)


def test_flaky_outputs_are_skipped_and_counted(golden):
    run = edited(golden, put("tokens", 0, END), at=1)
    report = tt.verify(golden, run, flaky=[(1, 0)])
    assert (report.ok, report.coverage) == (True, 0.75)


@pytest.mark.parametrize("counts_end", [True, False])
def test_the_last_end_token_may_be_left_out(counts_end):
    golden = single([5, 9], end_id=9, log_probs=[-1, -3], cum_log_prob=-4)
    run = single([5], log_probs=[-1], cum_log_prob=-4 if counts_end else -1)
    report = tt.verify(golden, run, "fp32")
    assert (report.ok, report.coverage) == (True, 1)
    assert kinds(tt.verify(single([5, 9]), single([5]))) == {"length"}


@pytest.mark.parametrize(
    ("tokens", "failing"),
    [
        ([1, 0, 0, 0], set()),
        ([1, 2], set()),
        ([1, 0], {"length"}),
        ([1, 0, 0, 0, 2], {"length"}),
        ([1, 0, -1, -1], {"token"}),
        ([1, 0, 3, 0], {"token"}),
    ],
)
def test_after_a_divergence_an_output_must_still_be_whole(tokens, failing):
    golden = single([0] * 4, max_new_tokens=4, end_id=2, logits=[[1, 0.9, -5]] * 4)
    assert kinds(tt.verify(golden, single(tokens), "bf16")) == failing


@pytest.mark.parametrize(
    ("best", "prompt", "factor"),
    [(10, [1, 1], 1), (-64, [1, 1], 2), (1000, [1, 1], 8), (10, [1], 4), (96, [1], 12)],
)
@pytest.mark.parametrize("share", [0.99, 1.01])
def test_limits_grow_with_the_size_of_the_logits(best, prompt, factor, share):
    error = 0.5 * factor * share
    golden = single([0], prompt, logits=[[best, best - error]], log_probs=[-1.0])
    report = tt.verify(golden, single([1], prompt), "bf16")
    (found,) = report.failures or report.divergences
    assert (report.ok, found.step, found.expected, found.actual) == (share < 1, 0, 0, 1)
    assert (found.margin, report.stats["margin"]) == pytest.approx((error, 0.5 * share))
    assert tt.verify(golden, single([0], prompt, log_probs=[-1 - error]), "bf16").ok == (share < 1)


def test_a_divergence_fails_under_exact_or_without_golden_logits():
    assert kinds(tt.verify(single([0], logits=[[1.0, 1.0]]), single([1]))) == {"token"}
    assert kinds(tt.verify(single([0]), single([1]), "w8a8")) == {"token"}
    assert kinds(tt.verify(single([0], logits=[[1.0, 1.0]]), single([-1]), "w8a8")) == {"token"}


@pytest.mark.parametrize("share", [0.99, 1.01])
def test_means_and_sums_may_exceed_their_limit_by_one_largest_error(share):
    golden = single([0] * 10, log_probs=np.zeros(10), cum_log_prob=0)
    error = share * 2 * (0.1 + 0.5 / 10)  # f is 2 without golden logits
    for values in ({"log_probs": np.full(10, -error)}, {"cum_log_prob": -10 * error}):
        report = tt.verify(golden, single([0] * 10, **values), "bf16")
        assert places(report)[:1] in (
            [],
            [("log_probs", None, None, None)],
            [("log_probs", 0, 0, None)],
        )
        assert report.ok == (share < 1)


@pytest.mark.parametrize("share", [0.99, 1.01])
def test_the_limits_on_kl(share):
    expected, actual = np.array([[2.0, 0, -1]] * 4), np.array([[2.0, 0.5, -1]] * 4)
    kl = (np.exp(log_softmax(expected)) * (log_softmax(expected) - log_softmax(actual)))[0].sum()
    pair = single([0] * 4, logits=expected), single([0] * 4, logits=actual)
    by_max = tt.Policy("w8a8", max_kl=kl / share)
    by_mean = tt.Policy("w8a8", max_kl=2 * kl, mean_kl=kl / share - 2 * kl / 4)
    assert places(tt.verify(*pair, by_max)) == [("logits", 0, 0, 0)] * (share > 1)
    assert places(tt.verify(*pair, by_mean)) == [("logits", None, None, None)] * (share > 1)


@pytest.mark.parametrize("share", [0.99, 1.01])
def test_the_tolerances_of_exact(share):
    values = {"logits": np.array([[10.0, 0]]), "log_probs": np.array([-2.0]), "cum_log_prob": -2.0}
    golden = single([0], **values)
    for name, allowed in {"logits": [[0.02, 0.01]], "log_probs": 0.15, "cum_log_prob": 0.3}.items():
        run = single([0], **{name: values[name] + share * np.array(allowed)})
        assert tt.verify(golden, run).ok == (share < 1)
    assert tt.verify(golden, single([0], logits=[[10.5, 0]]), tt.Policy("exact", atol=0.5))


def test_an_offset_is_no_error_but_a_scale_is(golden):
    assert tt.verify(golden, edited(golden, shift("logits", ..., 3)), "fp32")
    run = edited(golden, lambda found: found.update(logits=found["logits"] * 1.011))
    report = tt.verify(golden, run, "bf16")  # the prompts' rows do not dilute it
    assert (kinds(report), report.stats["scale"]) == ({"scale"}, pytest.approx(0.011, rel=1e-3))


@pytest.mark.parametrize("policy", ["bf16", "differs"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_nan_fails_even_where_nothing_is_compared(policy, value):
    golden = single([0, 0], logits=[[1, 0.9]] * 2)
    for name, values in {"logits": [[0.95, 0.95], [value, 0]], "log_probs": [-1, value]}.items():
        assert (name, 0, 0, 1) in places(
            tt.verify(golden, single([1, 0], **{name: values}), policy)
        )
    assert kinds(tt.verify(golden, single([1, 0], cum_log_prob=value), policy)) == {"log_probs"}


def test_a_greedy_token_must_be_a_maximum_of_the_runs_own_logits():
    golden = single([0, 0], logits=[[1, 0.99]] * 2)
    policy = tt.Policy("w8a8", scale=INF)
    assert tt.verify(golden, single([1, 1], logits=[[1, 1], [1, 1]]), policy)
    run = single([1, 1], logits=[[1, 1], [1, 0.99]])
    assert places(tt.verify(golden, run, policy)) == [("sampler", 0, 0, 1)]
    penalised = single([0, 1], logits=[[1, 0.99]] * 2)
    assert tt.verify(penalised, penalised, "fp32")


def test_too_little_compared_fails_and_names_the_remedy():
    golden, run = single([0] * 5, logits=[[1, 0.9]] * 5), single([1] * 5)
    report = tt.verify(golden, run, "bf16")
    assert (kinds(report), report.coverage) == ({"coverage"}, 0.2)
    assert "score(" in str(report)
    assert tt.verify(golden, run, tt.Policy("bf16", min_coverage=0.2))


def test_differs_wants_every_output_to_diverge(golden):
    run = toy_run(choose=np.argmin, temperature=1.0)
    run = edited(run, put("tokens", slice(None), [7] * 8))
    assert tt.verify(golden, run, "differs")
    same = edited(run, put("tokens", slice(None), golden[2].tokens), at=2)
    assert places(tt.verify(golden, same, "differs")) == [("token", 2, 0, None)]
    short = edited(run, lambda found: found.update(tokens=[7]), at=2, keep=())
    assert kinds(tt.verify(golden, short, "differs")) == {"length"}


class TestSearch:
    def search(self, *beams, log_probs=True):
        run = tt.Run([[1, 1]])
        for beam, tokens in enumerate(beams):
            run.add(0, tokens, beam=beam, log_probs=np.negative(tokens) if log_probs else None)
        return run

    def test_a_beam_is_judged_on_the_nearest_golden_beam(self):
        golden, run = self.search([1, 2, 9], [4, 5, 3]), self.search([4, 5, 7], [1, 2, 9])
        run = edited(run, put("log_probs", 2, -3), at=(0, 0))  # All the beams tie at -12.
        report = tt.verify(golden, run, "fp32")
        assert (report.ok, report.coverage, len(report.divergences)) == (True, 1, 1)
        assert kinds(tt.verify(golden, run, "exact")) == {"token"}
        wrong = edited(run, shift("log_probs", 1, 1), at=(0, 0))
        assert places(tt.verify(golden, wrong, "fp32"))[0] == ("log_probs", 0, 0, 1)

    def test_a_pass_owns_up_to_a_beam_that_nothing_judged(self):
        golden = self.search([1, 2], [4, 5])
        assert "1 at step 0" in str(tt.verify(golden, self.search([1, 2], [7, 5]), "bf16"))
        assert "at step 0" not in str(tt.verify(golden, self.search([1, 2], [4, 7]), "bf16"))

    def test_without_log_probs_a_divergence_fails(self):
        golden = self.search([1, 2], [4, 5])
        tied = self.search([1, 8], [4, 5])
        assert tt.verify(tied, self.search([4, 5], [1, 8], log_probs=False), "bf16")
        run = self.search([1, 2], [4, 6], log_probs=False)
        assert places(tt.verify(golden, run, "bf16")) == [("token", 0, 1, 1)]

    def test_swapped_requests_share_no_prefix_and_still_fail(self):
        golden = sample("beam4_fp32")
        run = golden.blank()
        for request, beam in golden:
            run.add({4: 7, 7: 4}.get(request, request), beam=beam, **parts(golden[request, beam]))
        report = tt.verify(golden, run, "bf16")
        assert {failure.request for failure in report.failures} == {4, 7}
        assert "swapped" in report.failures[0].cause

    def test_equal_beams_fail(self):
        golden, run = self.search([1, 2], [4, 5]), self.search([1, 2], [1, 2])
        assert places(tt.verify(golden, run, "bf16")) == [("sampler", 0, 1, None)]

    def test_a_search_may_rewrite_its_stream(self, tmp_path):
        golden, run = self.search([1, 2], [4, 5]), self.search([4], [1], log_probs=False)
        for beam in range(2):
            run.add(0, golden[0, beam].tokens, beam=beam, cumulative=True)
        run.save(tmp_path)
        assert tt.verify(golden, run)

    def test_sequences_are_the_best_beams_or_copies(self):
        golden, best = self.search([1, 2], [4, 5], [6, 7]), self.search([1, 2], [4, 5])
        assert tt.verify(golden, best, sequences=2).coverage == 1
        assert kinds(tt.verify(golden, best)) == {"missing"}
        assert kinds(tt.verify(golden, golden, sequences=2)) == {"unexpected"}
        assert tt.verify(self.search([1, 2]), self.search([1, 2], [1, 2]), sequences=2)
        assert places(tt.verify(self.search([1, 2]), best, sequences=2)) == [("token", 0, 1, 0)]


class TestCauses:
    def causes(self, golden, run):
        report = tt.verify(golden, run, "fp16")
        (cause,) = {f.cause for f in report.failures if f.request is not None}
        return cause

    @pytest.mark.parametrize("names", [["tokens"], ["tokens", "log_probs", "logits"], ["logits"]])
    def test_swapped_requests(self, golden, names):
        def take(request):
            return lambda found: found.update({n: getattr(golden[request], n) for n in names})

        run = edited(edited(golden, take(2), at=1, keep=names), take(1), at=2)
        causes = {f.request: f.cause for f in tt.verify(golden, run, "fp16").failures}
        assert causes[1] == "swapped requests: request 1 has the output of request 2"
        assert causes[2] == "swapped requests: request 2 has the output of request 1"

    @pytest.mark.parametrize("name", ["logits", "log_probs", "context_logits", "tokens"])
    @pytest.mark.parametrize("by", [1, -1])
    def test_rows_one_step_off(self, golden, name, by):
        run = edited(golden, lambda f: f.update({name: np.roll(f[name], by, 0)}), keep=[name])
        assert "one step off" in self.causes(golden, run)

    @pytest.mark.filterwarnings("error")
    def test_equal_infinite_log_probs_raise_no_warning(self):
        golden = edited(toy_run(), put("log_probs", 2, -np.inf), keep=["log_probs", "logits"])
        run = edited(golden, shift("log_probs", 4, -3), at=1)
        assert ("log_probs", 1, 0, 4) in places(tt.verify(golden, run, "bf16"))

    def test_a_temperature_in_the_log_probs(self, golden):
        def heat(found):
            found["log_probs"] = log_softmax(found.pop("logits") / 0.7).max(1)

        run = edited(golden, heat, keep=["logits"])
        assert "temperature of 0.7 " in self.causes(golden, run)

    def test_plain_noise_gets_no_cause(self, golden):
        random = np.random.default_rng(1)

        def disturb(found):
            found["log_probs"] += random.normal(0, 5, 8)

        assert self.causes(golden, edited(golden, disturb, keep=["log_probs"])) is None


def test_the_report_shows_tokens_as_harmless_text():
    class Tokenizer:
        def decode(self, ids):
            return "".join([" cat", "\x1b[2J"][token] for token in ids)

    golden = single([0, 0], logits=[[3.0, 1.0]] * 2)
    report = tt.verify(golden, single([0, 1]), "bf16", tokenizer=Tokenizer())
    line = r"request 0, step 1: token: expected ' cat' (0), got '\x1b[2J' (1), margin 2;"
    with pytest.raises(AssertionError) as raised:
        report.check()
    assert line in str(raised.value)
    assert "got 7," in str(tt.verify(golden, single([0, 7]), "bf16", tokenizer=Tokenizer()))


def test_the_presets():
    names = ("margin", "max_log_prob", "mean_log_prob", "max_kl", "mean_kl", "scale")
    assert {
        p: [getattr(tt.Policy(p), n) for n in names]
        for p in ("fp32", "fp16", "bf16", "w8a16", "w8a8")
    } == {
        "fp32": [1e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-4],
        "fp16": [0.08, 0.08, 0.012, 1.5e-3, 7e-5, 1e-3],
        "bf16": [0.5, 0.5, 0.1, 0.1, 6e-3, 0.01],
        "w8a16": [0.8, 0.8, 0.12, 0.25, 0.012, 0.015],
        "w8a8": [1.5, 3, 0.4, 1, 0.12, 0.2],
    }
    policy = tt.Policy("bf16", margin=0.25)
    assert eval(repr(policy), vars(tt)) == policy != tt.Policy("bf16")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: tt.verify(g, g, "fp7"), ValueError, "choose from exact"),
        (lambda g: tt.verify(g, "folder"), TypeError, "Run.load"),
        (lambda g: tt.verify(g, g, fields=["logit"]), ValueError, "no field 'logit'"),
        (lambda g: tt.verify(g, g, sequences=0), ValueError, "sequences"),
        (lambda g: tt.verify(g, g, flaky=[1]), TypeError, "pairs"),
        (lambda g: tt.verify(g, g, flaky=[(9, 0)]), ValueError, "request 9"),
        (lambda g: tt.verify(g, g, vocab_size=51), ValueError, "only 50 columns"),
        (lambda g: tt.verify(g, g, tokenizer=3), TypeError, "decode"),
        (lambda g: tt.verify(g, g.blank(temperature=1)), ValueError, "score"),
        (lambda g: tt.Policy("bf16", max_kl=NAN), ValueError, "max_kl"),
        (lambda g: tt.Policy("bf16", maxkl=1), TypeError, "no limit 'maxkl'"),
        (lambda g: tt.Policy("bf16", atol=1), ValueError, "no limit 'atol'"),
        (lambda g: tt.Policy("exact", min_coverage=2), ValueError, "from 0 to 1"),
    ],
)
def test_wrong_options_are_named(golden, call, error, words):
    with pytest.raises(error, match=words):
        call(golden)


def test_a_report_holds_no_logits():
    with ts.track_allocations() as log:
        report = tt.verify(toy_run(), toy_run(), "fp32")
    assert report.ok
    assert not log.live
