"""verify on mixtures of experts, in which rounding may send a token to another expert."""

import numpy as np
import pytest

from tenspan import testing as tt
from tenspan.testing.runs import held_top_rows
from tests.support import engine
from tests.support.engine import DTYPES, generate, in_dtype, reference, verdicts
from tests.support.runs import kinds, sampler

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("seed", range(4))
def test_other_experts_at_a_near_tie_are_no_fault(seed):
    model = reference("Mixtral", num_local_experts=4)
    prompts = np.random.default_rng(seed).integers(3, 300, (6, 20)).tolist()
    verdicts(generate(in_dtype(model, "bfloat16"), prompts=prompts), model=model).check()
    faulty = generate(in_dtype(model, "bfloat16"), prompts=prompts, inputs=engine.next_position)
    assert verdicts(faulty, model=model).verdict == "fail"


@pytest.mark.parametrize("seed", [0, 1, 4, 5])
def test_a_router_that_takes_one_expert_at_a_time_has_the_same_allowance(seed):
    sizes = {"num_hidden_layers": 8, "max_position_embeddings": 256, "initializer_range": 0.06}
    model = reference("Phimoe", num_local_experts=16, **sizes)
    prompts = np.random.default_rng(seed).integers(3, 300, (4, 60)).tolist()
    options = {"model": in_dtype(model, "float16"), "prompts": prompts, "steps": 8}
    assert verdicts(generate(**options), "fp16", model).failures == []
    faulty = generate(**options, inputs=engine.next_position)
    assert verdicts(faulty, "fp16", model).verdict == "fail"


def with_other_experts(model, row):
    """A bfloat16 engine that gives one token of a prompt another expert, as a near tie would."""

    def reroute(module, inputs, output):
        if row < len(experts := output[-1]):
            experts[row, 1] = min({0, 1, 2} - set(experts[row].tolist()))

    model = in_dtype(model, "bfloat16")
    model.model.layers[0].mlp.gate.register_forward_hook(reroute)
    return model


@pytest.mark.parametrize(("shared", "verdict"), [(8, "inconclusive"), (0, "fail")])
def test_other_experts_in_a_shared_system_prompt_are_one_event(shared, verdict):
    model = reference("Mixtral", num_local_experts=4)
    prompts = np.random.default_rng(0).integers(3, 300, (8, 40))
    prompts[:, :shared] = prompts[0, :shared]
    rerouted = with_other_experts(model, 5)
    report = verdicts(generate(rerouted, prompts=prompts.tolist()), model=model)
    assert report.verdict == verdict, report
    assert ("many prompts start alike" in str(report)) == bool(shared)


@pytest.mark.parametrize(("seed", "size"), [(1, 0.4), (0, 0.8)])
def test_steps_that_are_off_as_a_whole_show_no_bias(seed, size):
    model = reference("Mixtral", num_local_experts=4)
    prompts = np.random.default_rng(seed).integers(3, 300, (24, 12)).tolist()
    errors = np.random.default_rng(seed).normal(0, size, 300).astype("f4")

    def process(row, seen):
        return row + row.new_tensor(errors) * (len(seen) == 12 + seen[0] % 4)

    run = generate(in_dtype(model, "bfloat16"), prompts=prompts, steps=4, process=process)
    assert "bias" not in str(verdicts(run, model=model))


def test_a_mixture_of_experts_excuses_only_a_few_steps():
    model = reference("Mixtral", num_local_experts=4)
    run = generate(in_dtype(model, "float16"), inputs=engine.window_of(36))
    assert verdicts(run, "fp16", model).verdict == "fail"


@pytest.mark.parametrize(
    ("seed", "precision"), [(2, "bf16"), (20, "bf16"), (58, "bf16"), (77, "bf16"), (63, "fp16")]
)
def test_other_experts_do_not_fail_a_short_run(seed, precision):
    model, random = reference("Mixtral", num_local_experts=8), np.random.default_rng(seed)
    prompts = [
        random.integers(3, 300, random.integers(4, 30)).tolist()
        for _ in range(random.integers(1, 5))
    ]
    steps = int(random.choice([2, 4, 8, 16, 32]))
    golden = tt.record(
        model, prompts, max_new_tokens=steps, ignore_eos=True, precisions=[precision]
    )
    run = generate(in_dtype(model, DTYPES[precision]), prompts=prompts, steps=steps)
    assert not tt.verify(golden, run, precision).failures


def test_swapped_experts_are_named_where_they_could_pass():
    model = reference("Mixtral", num_local_experts=32)
    for precision, is_blind in (("bf16", True), ("fp32", False)):
        report = verdicts(generate(in_dtype(model, DTYPES[precision]), steps=6), precision, model)
        assert ("two swapped experts" in report.blind_to) == is_blind


def with_one_lifted_token(model, size, fields, **options):
    """Other experts lift a token at one step, by `size` times what 4-bit weights typically do."""
    narrow = in_dtype(model, "bfloat16")
    golden = tt.score(model, generate(narrow), precisions=["bf16"]).compact()
    coarse = np.concatenate([held_top_rows(golden[key]).canaries["weights"] for key in golden])
    lift = size * float(np.median(coarse[:, :10].astype(float).std(1)))

    def process(row, seen):
        row[row.argsort()[-10]] += lift * (len(seen) == 8)
        return row

    return verdicts(generate(narrow, fields, process=process, **options), model=model)


@pytest.mark.parametrize(("size", "fails"), [(6, False), (12, True)])
def test_a_lone_log_prob_may_be_the_one_that_other_experts_lifted(size, fails):
    model = reference("Mixtral", num_local_experts=4, initializer_range=0.06)
    assert ("log_probs" in kinds(with_one_lifted_token(model, size, ["log_probs"]))) == fails


def test_a_cold_sampler_may_draw_the_token_that_other_experts_lifted():
    model = reference("Mixtral", num_local_experts=4)
    options = {"choose": sampler(0, 0.05), "temperature": 0.05}
    assert with_one_lifted_token(model, 6, ["top_log_probs"], **options).failures == []


def test_other_experts_do_not_excuse_a_hotter_sampler():
    model = reference("Mixtral", num_local_experts=4)
    prompts = np.random.default_rng(0).integers(3, 300, (24, 8)).tolist()
    options = {"prompts": prompts, "choose": sampler(0, 1.0), "temperature": 0.7}
    report = verdicts(generate(in_dtype(model, "bfloat16"), **options), model=model)
    assert "a higher temperature" in report.failures[0].cause


def test_samples_of_one_prompt_inherit_one_change_of_experts():
    model = reference("Mixtral", num_local_experts=4)
    prompts = np.random.default_rng(0).integers(3, 300, (4, 40)).repeat(4, 0).tolist()
    options = {"prompts": prompts, "choose": sampler(0), "temperature": 1.0, "steps": 8}
    report = verdicts(generate(with_other_experts(model, 5), **options), model=model)
    assert report.verdict == "inconclusive", report
