"""Samplers whose faults cancel in the whole run's summed log-prob."""

import numpy as np
import pytest

from tenspan import testing as tt
from tenspan.testing.verification.cuts import Cut
from tests.support.runs import edited, kinds, log_softmax, sampler, toy_model, toy_run
from tests.support.samples import prompts, sampled, sampled_from, scored


@pytest.mark.parametrize("temperature", [0.02, 0.1, 1.0])
def test_independent_samples_pass_even_where_they_are_equal(temperature):
    draw = sampler(1, temperature)
    run = sampled(lambda *_: draw, prompts(3) * 2, 4, 8, temperature=temperature)
    assert (run[0, 0].tokens == run[0, 1].tokens) == (temperature < 1)
    scored(run).check()


@pytest.mark.parametrize(
    ("seed", "shape"),
    [
        (lambda request, beam: request, (prompts(3), 4)),
        (lambda request, beam: 9 * request + min(beam, 2), (prompts(3), 4)),
        (lambda request, beam: 5, (prompts(1) * 3, 1)),
        (lambda request, beam: request, (prompts(40), 2, 2)),
    ],
    ids=["all", "two of four", "equal prompts", "too short to fail alone"],
)
def test_samples_that_share_a_seed_fail(seed, shape):
    report = scored(sampled(lambda *key: sampler(seed(*key)), *shape))
    assert kinds(report) == {"sampler"}
    assert "share a random seed" in str(report)


def test_differs_wants_the_samples_to_differ_from_each_other():
    golden = toy_run(steps=24)
    for seed, found in ((lambda r, beam: r, {"sampler"}), (lambda r, beam: 9 * r + beam, set())):
        run = sampled(lambda *key, seed=seed: sampler(seed(*key)), golden.prompts, 2)
        assert kinds(tt.verify(golden, run, "differs", sequences=2)) == found


def test_requests_that_are_too_cold_and_too_hot_in_turn_fail():
    draws = sampler(0, 0.55), sampler(1, 1.5)
    report = scored(sampled(lambda request, _: draws[request % 2], prompts(24)))
    assert abs(report.stats["sampling_sigmas"]) < 4
    assert kinds(report) == {"sampler"}
    assert "some requests" in str(report)


def test_one_greedy_request_among_many_is_named():
    draw = sampler(0)
    report = scored(sampled(lambda r, _: np.argmax if r == 7 else draw, prompts(24), steps=56))
    assert abs(report.stats["sampling_sigmas"]) < 4
    assert 7 in {failure.request for failure in report.failures}


def test_one_token_that_has_no_chance_fails():
    draw = sampler(0)
    run = sampled(lambda *_: draw, prompts(8))
    run = edited(run, lambda found: found["tokens"].__setitem__(-1, 49), at=3, keep=())
    assert [(f.kind, f.request, f.step) for f in scored(run).failures] == [("sampler", 3, 23)]


def test_one_rare_draw_at_a_low_temperature_is_no_fault():
    run = tt.Run([[0]], max_new_tokens=10, temperature=1.0)
    run.add(0, [0] * 9 + [1])  # The chance of some such draw is 1%.
    golden = tt.score(lambda tokens: np.log([[0.999, 0.001]] * len(tokens)), run)
    report = tt.verify(golden, run, "fp32")
    assert (report.ok, report.stats["sampling_sigmas"] < -9) == (True, True)


def peaked(tokens):
    return 4 * toy_model(tokens)


def test_greedy_tokens_fail_as_soon_as_other_draws_are_due():
    verdicts = set()
    for count in range(1, 7):
        run = sampled_from(peaked, lambda _: np.argmax, count)
        report = tt.verify(tt.score(peaked, run), run, "fp32")
        assert not report or "greedy decoding could pass too" in str(report)
        verdicts.add(report.verdict)
    assert verdicts == {"pass", "fail"}


def without_the_crossing_token(seed, top_p):
    random = np.random.default_rng(seed)

    def pick(row):
        order = np.argsort(-row)
        probs = np.exp(log_softmax(row))[order]
        probs[1:][probs.cumsum()[1:] > top_p] = 0
        return random.choice(order, p=probs / probs.sum())

    return pick


@pytest.mark.parametrize(
    ("settings", "choose"),
    [
        ({"top_k": 8}, lambda seed: sampler(seed, top_k=7)),
        ({"top_p": 0.8}, lambda seed: without_the_crossing_token(seed, 0.8)),
    ],
)
def test_a_cut_that_is_one_token_short_fails(settings, choose):
    assert kinds(scored(sampled_from(toy_model, choose, 32, 48, **settings))) == {"sampler"}


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.8}], ids=str)
@pytest.mark.parametrize("temperature", [0.005, 0.05, 0.7])
def test_rounding_that_is_as_large_as_the_temperature_is_no_fault(temperature, settings):
    def rounded(tokens):
        return toy_model(tokens)[-1] + np.random.default_rng(tokens).normal(0, 0.07, 50)

    settings = settings | {"temperature": temperature}
    run = tt.Run([[1, n] for n in range(6)] * 8, max_new_tokens=32, **settings)
    for request, prompt in run.prompts.items():
        tokens, pick = [], sampler(request, **settings)
        while len(tokens) < 32:
            tokens.append(int(pick(rounded(prompt + tokens))))
        run.add(request, tokens)
    tt.verify(tt.score(toy_model, run), run, "bf16").check()


@pytest.mark.parametrize("cut", [{}, {"top_k": 20}, {"top_p": 0.98}])
def test_a_default_cut_that_is_left_on_fails(cut):
    def choose(request):
        random = np.random.default_rng(request)

        def pick(row):
            order = np.argsort(-row)[: cut.get("top_k")]
            probs = np.exp(log_softmax(row))[order]
            probs[np.cumsum(probs) - probs >= cut.get("top_p", 2)] = 0
            return random.choice(order, p=probs / probs.sum())

        return pick

    run = sampled_from(toy_model, choose, 48, steps=56)
    report = tt.verify(tt.score(toy_model, run), run, "fp32")
    assert report.ok == (not cut)
    assert all("top_k or top_p" in failure.cause for failure in report.failures)


@pytest.mark.parametrize("min_p", [0, 0.05])
def test_a_min_p_that_is_left_on_fails(min_p):
    def choose(request):
        draw = sampler(request, 0.7)
        return lambda row: draw(np.where(np.exp((row - row.max()) / 0.7) < min_p, -np.inf, row))

    report = scored(sampled_from(toy_model, choose, 8, temperature=0.7))
    assert kinds(report) == ({"sampler"} if min_p else set())


def test_rounding_at_a_tight_cut_makes_no_sampler_too_cold():
    def rounded(tokens):
        return toy_model(tokens) / 2 + np.random.default_rng(tokens).normal(0, 0.15, 50)

    run = sampled_from(rounded, lambda n: sampler(n, top_p=0.3), 50, 60, top_p=0.3)
    report = tt.verify(tt.score(lambda tokens: toy_model(tokens) / 2, run), run, "w8a8")
    assert (report.stats["sampling_sigmas"] > 4, report.failures) == (True, [])


def test_a_first_token_that_is_always_the_best_fails():
    def choose(request):
        random, steps = np.random.default_rng(request), iter(range(99))
        return lambda row: np.argmax(row + random.gumbel(size=len(row)) * (next(steps) > 0))

    run = sampled_from(toy_model, choose, 48)
    (failure,) = tt.verify(tt.score(toy_model, run), run, "fp32").failures
    assert "first token is chosen greedily" in failure.cause


@pytest.mark.parametrize("counts_prompt", [False, True])
@pytest.mark.parametrize("penalty", [0, 1.5])
def test_a_penalty_in_the_sampler_alone_fails(penalty, counts_prompt):
    def choose(request, beam):
        draw, seen = sampler(request), [*range(20)] * counts_prompt

        def pick(row):
            seen.append(draw(row - penalty * np.isin(range(len(row)), seen)))
            return seen[-1]

        return pick

    report = scored(sampled(choose, [[*range(20), n] for n in range(16)]))
    assert report.ok == (not penalty)
    assert all("penalty is left on" in failure.cause for failure in report.failures)


@pytest.mark.parametrize(
    ("errors", "settings"), [([0.15, 0, 0, 0, 0], {}), ([0, 0, -0.03, 0.03, 0], {"top_k": 3})]
)
def test_many_samples_of_one_context_share_one_rounding_error(errors, settings):
    row, settings = np.array([1, 0.2, -0.5, -0.52, -2]), {"temperature": 0.7} | settings

    def failures(**changes):
        run = tt.Run([[0, 1]] * 3000, max_new_tokens=1, **settings)
        draw = sampler(0, **settings | changes)
        for request in run.prompts:
            run.add(request, [int(draw(row + errors))])
        return kinds(tt.verify(tt.score(lambda _: np.stack([row, row]), run), run, "bf16"))

    assert failures() == set()
    assert failures(temperature=3) == {"sampler"}


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.8), (5, 1.0), (12, 0.6), (3, 0.0)])
def test_the_gap_to_a_cut_is_the_least_error_that_lets_a_token_in(top_k, top_p):
    row = np.sort(np.random.default_rng(0).normal(0, 2, 30))[::-1]
    ranked, cut = row[: top_k or None], Cut(row, top_k, top_p)
    ahead = np.cumsum(np.exp(log_softmax(ranked)))[:-1]
    with np.errstate(divide="ignore"):
        odds = np.log(ahead / (1 - ahead)) - np.log(top_p) + np.log(1 - top_p)
    expected = np.maximum(ranked - row[:, None], [-np.inf, *odds]).min(1)
    np.testing.assert_allclose(cut.gaps(row), expected, atol=1e-9)
    assert cut.least == ranked[(ahead < top_p).sum()]


def ending(tokens):
    """Token 0 has a chance of 0.9 after seven tokens, and none elsewhere."""
    rows = np.tile(np.float32([-40, 0, 0, 0, 0]), (len(tokens), 1))
    rows[6:7, 0] = np.log(4 * 9)
    return rows


@pytest.mark.parametrize("ends_later", [False, True])
@pytest.mark.parametrize(("count", "verdict"), [(2, "pass"), (3, "inconclusive"), (6, "fail")])
def test_outputs_that_do_not_end_are_judged_by_the_chance_of_that(count, verdict, ends_later):
    """Each of `count` outputs goes on at a chance of 0.1. One more may then end."""
    starts = [[1] * (n + 2) for n in range(count)]
    run = tt.Run([*starts, [2]] if ends_later else starts, end_id=0, temperature=1)
    run.max_new_tokens = 7 if ends_later else 6
    for request, prompt in run.prompts.items():
        tokens = np.random.default_rng(request).integers(1, 5, run.max_new_tokens).tolist()
        if prompt == [2]:
            tokens[-1] = 0
        run.add(request, tokens, logits=ending(prompt + tokens)[len(prompt) - 1 : -1])
    report = tt.verify(tt.score(ending, run), run, "fp32")
    assert report.verdict == verdict
    assert (f"chance of {10.0**-count:.1g}" in str(report)) == (verdict != "pass")


@pytest.mark.parametrize(("count", "verdict"), [(1, "pass"), (2, "inconclusive"), (4, "fail")])
def test_samples_that_are_forked_after_their_first_token(count, verdict):
    """Each of 4 tokens is as likely, so the four samples of a prompt agree once in 64 times."""

    def even(tokens):
        return np.zeros((len(tokens), 4), np.float32)

    rng = np.random.default_rng(0)
    run = tt.Run([[1] * (n + 1) for n in range(count)], max_new_tokens=6, temperature=1)
    for request in run.prompts:
        for beam in range(4):
            tokens = [request, beam, *rng.integers(0, 4, 4).tolist()]
            run.add(request, tokens, beam=beam, logits=even(tokens))
    report = tt.verify(tt.score(even, run), run, "fp32")
    assert report.verdict == verdict
    assert ("start with the same token" in str(report)) == (verdict != "pass")


def by_halves(tokens):
    return np.tile(np.log(np.float32([4, 2, 1, 1])), (len(tokens), 1))


@pytest.mark.parametrize(("steps", "verdict"), [(8, "pass"), (16, "inconclusive"), (24, "fail")])
def test_one_greedy_output_is_judged_by_its_own_chance(steps, verdict):
    """The best token has a chance of a half, and each of 8 outputs is one more try."""
    run = tt.Run([[1] * (n + 1) for n in range(8)], max_new_tokens=steps, temperature=1)
    for request in run.prompts:
        pick = np.argmax if request == 5 else sampler(request, 1.0)
        rows = by_halves(range(steps))
        run.add(request, [int(pick(row)) for row in rows], logits=rows)
    report = tt.verify(tt.score(by_halves, run), run, "fp32")
    assert report.verdict == verdict
    assert ("request 5, beam 0 draws hardly any" in str(report)) == (verdict != "pass")


def test_a_shared_first_token_counts_though_it_lies_at_the_cut():
    """Rounding could drop the last token that top_p keeps, but cannot make it likely."""

    def model(tokens):
        return np.tile(np.log(np.float32([60, 30, 5.001, 4.999])), (len(tokens), 1))

    run = tt.Run([[1], [2]], max_new_tokens=3, temperature=1, top_p=0.92)
    for request, beam in np.ndindex(2, 4):
        run.add(request, [2, *divmod(beam, 2)], beam=beam, logits=model(range(3)))
    report = tt.verify(tt.score(model, run), run, "bf16")
    assert any("start with the same token" in failure.message for failure in report.failures)


def test_ties_at_the_end_of_top_k_let_a_token_past_top_p():
    """Of the best 3, the first two have 86%. With all three that nearly tie, they have 67%."""
    logits = np.log([8.0, 4.0, 2.0, 1.99, 1.98, 0.1])
    cut = Cut(logits, 3, 0.7)
    assert cut.least == logits[1]
    gaps = cut.gaps_with_ties(logits)
    assert gaps[2] == pytest.approx(np.log(2 / 1.98))
    assert gaps[5] > 2


@pytest.mark.parametrize("top_p", [1.0, 0.999])
def test_a_token_beyond_top_k_must_rise_all_the_way_whatever_ties_lie_between(top_p):
    logits = np.array([0.0, -1.0, -1.5, -2.0])
    np.testing.assert_allclose(Cut(logits, 2, top_p).gaps_with_ties(logits[2:]), [0.5, 1.0])


@pytest.mark.parametrize(
    ("walk", "top_k", "top_p"),
    [(list, 0, 0.9), (sorted, 0, 0.9), (list, 8, 0.9), (np.flip, 0, 0.7)],
    ids=["by rank", "by id", "after top_k", "upwards"],
)
def test_a_sampler_that_does_not_normalise_after_the_cut_fails(walk, top_k, top_p):
    random = np.random.default_rng(0)

    def choose(row):
        order, probs = np.argsort(-row)[: top_k or None], np.exp(log_softmax(row))
        probs /= probs[order].sum()
        kept = walk(order[: np.searchsorted(probs[order].cumsum(), top_p) + 1])
        return kept[min(np.searchsorted(probs[kept].cumsum(), random.random()), len(kept) - 1)]

    report = scored(sampled(lambda *_: choose, prompts(48), top_k=top_k, top_p=top_p))
    assert any("not normalised" in failure.cause for failure in report.failures)


def by_id(numbers):
    return lambda row: np.searchsorted(np.exp(log_softmax(row)).cumsum(), next(numbers))


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (0.4, 0.999)])
def test_a_random_number_with_a_part_of_its_range_fails(low, high):
    numbers = iter(np.random.default_rng(0).uniform(low, high, 16 * 24))
    (failure,) = scored(sampled(lambda *_: by_id(numbers), prompts(16))).failures
    assert "the range" in failure.cause


@pytest.mark.parametrize("seed", range(12))
def test_one_seed_for_every_request_favours_no_ids(seed):
    def choose(*_):
        return by_id(iter(np.random.default_rng(seed).random(12)))

    assert "the range" not in str(scored(sampled(choose, prompts(32), steps=12)))


def test_a_sampler_that_normalises_after_the_cut_passes():
    scored(sampled(lambda *key: sampler(key, top_p=0.9), prompts(32), top_p=0.9)).check()


@pytest.mark.parametrize("count", [3, 7, 9, 11])
def test_draws_among_tokens_that_all_tie_are_neither_hot_nor_cold(count):
    def model(tokens):
        return np.tile(np.float32([0] * count + [-np.inf] * 3), (len(tokens), 1))

    run = sampled_from(model, sampler, 8)
    report = tt.verify(tt.score(model, run), run, "fp32")
    assert (report.failures, report.stats["sampling_sigmas"]) == ([], 0)


def of_chances(*chances):
    return lambda tokens: np.tile(np.log(np.float32(chances)), (len(tokens), 1))


def test_a_correct_sampler_passes_in_long_outputs():
    """The evidence against a greedy output is then too great for a float's exponent."""
    model, random = of_chances(*[0.1] * 10), np.random.default_rng(0)
    rows = model(range(800)) + np.linspace(0, 0.01, 10, dtype="f")
    run = tt.Run([[1]], max_new_tokens=800, temperature=1)
    run.add(0, random.integers(10, size=800), logits=rows)
    tt.verify(tt.score(lambda tokens: rows[: len(tokens)], run), run, "fp32").check()


@pytest.mark.parametrize(("steps", "verdict"), [(30, "pass"), (60, "inconclusive"), (130, "fail")])
def test_a_top_p_that_drops_the_token_which_crosses_it(steps, verdict):
    chances = np.array([0.2, 0.19, 0.18, 0.17, 0.16, 0.1])
    model, kept = of_chances(*chances), chances[:3]
    run = tt.Run([[1]], max_new_tokens=steps, temperature=1, top_p=0.6)
    tokens = np.random.default_rng(0).choice(3, steps, p=kept / kept.sum())
    run.add(0, tokens, logits=model(tokens))
    report = tt.verify(tt.score(model, run), run, "fp32")
    assert report.verdict == verdict, str(report)
    assert ("keeps one token too few" in " ".join(str(report).split())) == (verdict != "pass")


@pytest.mark.parametrize(("count", "verdict"), [(0, "pass"), (2, "inconclusive"), (4, "fail")])
def test_a_few_random_tokens_do_not_pass_though_each_is_possible(count, verdict):
    row = np.append(np.linspace(0, -6, 40), np.full(10, -12.0))  # The last ten share 1e-5.
    draw, run = sampler(0), tt.Run(prompts(12), max_new_tokens=32, temperature=1.0)
    for request in run.prompts:
        tokens = [int(draw(row)) for _ in range(32)]
        tokens[5] = 40 + request if request < count else tokens[5]
        run.add(request, tokens, log_probs=log_softmax(row)[tokens])
    report = tt.verify(tt.score(lambda seen: np.tile(row, (len(seen), 1)), run), run, "fp32")
    assert report.verdict == verdict
    assert ("takes a random token" in str(report)) == (count > 0)
