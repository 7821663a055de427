"""Samplers whose faults cancel in the whole run's summed log-prob."""

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.runs import decode, edited, emit, kinds, sampler, toy_model, toy_run


def sampled(choose, prompts, samples=1, steps=24, **settings):
    """`choose(request, beam)` gives the function that picks that output's tokens."""
    run = tt.Run(prompts, max_new_tokens=steps, **{"temperature": 1.0} | settings)
    for request, prompt in run.prompts.items():
        for beam in range(samples):
            emit(run, request, decode(prompt, steps, choose(request, beam)), beam)
    return run


def scored(run):
    return tt.verify(tt.score(toy_model, run), run, "fp32")


def prompts(count):
    return [[n, 1] for n in range(count)]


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
