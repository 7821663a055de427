"""Settings that are found by their signatures, below the noise of an engine."""

import copy
import re

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support import engine
from tests.support.common import needs
from tests.support.engine import cause, generate, in_dtype, narrow, reference, verdicts

pytestmark = pytest.mark.heavy


def with_setting(name, value):
    model = copy.deepcopy(narrow())
    for module in model.modules():
        if name in vars(module):
            setattr(module, name, value)
    return model


@pytest.mark.parametrize(
    ("words", "model"),
    [
        ("a norm epsilon that is too high", lambda: with_setting("variance_epsilon", 3e-4)),
        ("1.03 times the attention scale", lambda: with_setting("scaling", 1.03 * 32**-0.5)),
        ("a rope base that is too high", lambda: in_dtype(reference(rope_theta=12e3), "bfloat16")),
    ],
)
def test_a_setting_of_the_model_that_is_a_little_off_is_named(words, model):
    assert words in cause(verdicts(generate(model())))


@pytest.mark.parametrize("fixed", [False, True])
def test_a_penalty_is_named_from_log_probs_alone(fixed):
    run = generate(narrow(), ["log_probs"], process=engine.penalised)
    golden = tt.score(reference(), run, precisions=[] if fixed else ["bf16"])
    assert "penalty" in cause(tt.verify(golden, run, "fp16" if fixed else "bf16"))


def test_a_long_run_finds_no_signature_in_correctly_quantised_weights():
    torch, model = needs("torch"), engine.with_zero_points(reference(), 4)
    tokens = torch.tensor(np.random.default_rng(0).integers(3, 300, (64, 12)))
    run = tt.Run(tokens.tolist(), max_new_tokens=64, ignore_eos=True)
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    found = model.generate(tokens, attention_mask=tokens > 0, max_new_tokens=64, **options)
    for request, rows in enumerate(torch.stack(found.logits, 1)):
        run.add(request, found.sequences[request, 12:].tolist(), logits=rows)
    tt.verify(tt.score(reference(), run, precisions=["w4a16"]), run, "w4a16").check()


@pytest.mark.parametrize("is_by_count", [False, True], ids=["presence", "frequency"])
def test_a_penalty_that_is_subtracted_is_found_below_the_noise(is_by_count):
    prompts = np.random.default_rng(0).integers(3, 300, (8, 12)).tolist()

    def process(row, seen):
        counts = row.new_tensor(np.bincount(seen[12:], minlength=len(row)))
        return row - 0.25 * (counts if is_by_count else counts > 0)

    model = engine.with_zero_points(reference(), 8)
    report = verdicts(generate(model, prompts=prompts, steps=32, process=process), "w8a16")
    assert report.noise_ratio < 1.2
    assert re.match(r"a (presence|frequency).* penalty of about 0\.[23]", cause(report))


def test_a_penalty_in_some_requests_fails_or_is_named():
    prompts = np.random.default_rng(0).integers(3, 300, (16, 12)).tolist()

    def process(row, seen):
        return engine.penalised(row, seen) if seen[:12] in prompts[::4] else row

    run = generate(narrow(), prompts=prompts, process=process)
    for policy, is_missed in (("bf16", False), ("w4a16", True)):
        report = verdicts(run, policy)
        is_named = any("penalty of 1.1 in a quarter" in name for name in report.blind_to)
        assert (not report.failures, is_named) == (is_missed, is_missed)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (lambda row, seen: engine.penalised(row, seen, 1.1), "a repetition penalty of about 1.1"),
        (lambda row, seen: row / 1.1, "a temperature of 1.1"),
    ],
    ids=["penalty", "temperature"],
)
def test_a_mild_setting_in_one_request_of_many_is_found_there(setting, words):
    prompts = np.random.default_rng(0).integers(3, 300, (12, 12)).tolist()

    def process(row, seen):
        return setting(row, seen) if seen[:12] == prompts[5] else row

    model = engine.with_zero_points(reference(), 8)
    report = verdicts(generate(model, prompts=prompts, steps=32, process=process), "w8a16")
    assert cause(report).startswith(words)
    assert [(each.request, "follow those of" in each.message) for each in report.failures] == [
        (5, True)
    ]


def test_values_that_are_normalised_after_a_mild_top_p_fail():
    def process(row, seen):
        ranked = row.softmax(-1).sort(descending=True)
        beyond = ranked.indices[ranked.values.cumsum(0) - ranked.values >= 0.95]
        return row.index_fill(0, beyond, -np.inf)

    def best_five(entries):
        return dict(sorted(entries.items(), key=lambda pair: -pair[1])[:5])

    whole = generate(narrow(), process=process, steps=32)
    run = whole.blank()
    for request in run.prompts:
        rows = [best_five(row) for row in whole[request].top_log_probs]
        rows = [{token: value for token, value in row.items() if value > -np.inf} for row in rows]
        run.add(request, whole[request].tokens, top_log_probs=rows)
    assert "top_p of 0.95" in str(verdicts(run).failures)
