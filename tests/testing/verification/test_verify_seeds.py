"""Samplers whose steps or requests share their random numbers."""

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.runs import kinds, log_softmax, sampler, toy_model
from tests.support.samples import sampled_from, scored


def gumbel_noise(request):
    noise = np.random.default_rng(request).gumbel(size=50)
    return lambda row: np.argmax(row + noise)


def one_uniform_number(order_of, span):
    def choose(request):
        point = np.random.default_rng(request).uniform(*span)

        def pick(row):
            order = order_of(row)
            return order[np.searchsorted(np.exp(log_softmax(row))[order].cumsum(), point)]

        return pick

    return choose


@pytest.mark.parametrize(
    "choose",
    [
        gumbel_noise,
        one_uniform_number(lambda row: np.arange(len(row)), (0, 1)),
        one_uniform_number(lambda row: np.argsort(-row), (0.55, 0.7)),
    ],
    ids=["Gumbel noise", "by id", "by rank"],
)
def test_a_generator_that_is_seeded_at_every_step_fails(choose):
    report = scored(sampled_from(toy_model, choose, 8, 48))
    assert kinds(report) == {"sampler"}
    assert "seeded anew" in str(report)


@pytest.mark.parametrize(
    "order_of", [lambda row: np.arange(len(row)), lambda row: (-row).argsort()]
)
@pytest.mark.parametrize(("steps", "verdict"), [(1, "pass"), (2, "fail"), (4, "fail")])
def test_a_random_number_must_not_last_for_several_steps(order_of, steps, verdict):
    def choose(request):
        points = iter(np.random.default_rng(request).random(48).repeat(steps))

        def pick(row):
            order = order_of(row)
            return order[np.searchsorted(np.exp(log_softmax(row))[order].cumsum(), next(points))]

        return pick

    assert scored(sampled_from(toy_model, choose, 8, 48)).verdict == verdict


def with_one_seed(seed, temperature=1.0):
    """`sampler` takes one number a step and sorts the tokens, as llama.cpp does."""
    return scored(sampled_from(toy_model, lambda _: sampler(seed, temperature), 32, 12))


def test_one_seed_for_all_the_prompts_is_no_fault():
    reports = [with_one_seed(seed) for seed in range(8)]
    assert {report.verdict for report in reports} == {"pass", "inconclusive"}
    assert all(report or "its own seed" in report.doubts[0] for report in reports)


@pytest.mark.parametrize("steps", [4, 8])
def test_one_seed_is_no_fault_in_short_outputs(steps):
    runs = (sampled_from(toy_model, lambda _, n=n: sampler(n), 48, steps) for n in range(8))
    assert "fail" not in {scored(run).verdict for run in runs}


def test_one_vector_of_noise_for_all_the_prompts_is_no_fault():
    """Prompts that end alike then draw alike, as with torch.multinomial and one seed."""

    def race(seed, temperature=1.0):
        random = np.random.default_rng(seed)
        return lambda row: (row / temperature + random.gumbel(size=len(row))).argmax()

    def model(tokens):
        own = np.float32(np.random.default_rng(tokens[1]).normal(size=50))
        return 2 * toy_model([1, 1, *tokens[2:]]) + own

    def verdict(choose):
        run = sampled_from(model, choose, 16, 16)
        return tt.verify(tt.score(model, run), run, "fp32").verdict

    # These two seeds happen to favour the best tokens.
    assert {verdict(lambda _, n=n: race(n)) for n in (23, 61)} == {"inconclusive"}
    assert verdict(lambda request: race(request, 0.5)) == "fail"


def test_one_seed_is_named_where_outputs_are_too_short_to_show_it():
    report = scored(sampled_from(toy_model, lambda _: np.argmax, 48, 1))
    assert "were given one seed" in report.failures[0].cause


def test_one_seed_for_all_the_prompts_lets_no_gross_fault_pass():
    assert {with_one_seed(seed, 0.001).verdict for seed in range(4)} == {"fail"}
    assert not any(with_one_seed(seed, 3.0) for seed in range(4))
