"""Loops and copies of a request, whose steps repeat their errors."""

import re

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support import engine
from tests.support.common import needs
from tests.support.engine import PROMPTS, generate, narrow, reference, verdicts

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("size", [0.03, 0.05])
def test_a_loop_neither_makes_nor_hides_a_fault_of_quantisation(size):
    model = reference(initializer_range=size, tie_word_embeddings=True)
    prompts = np.random.default_rng(0).integers(3, 300, (16, 12)).tolist()
    run = generate(engine.with_zero_points(model, 4), ["log_probs"], prompts=prompts, steps=32)
    assert min(len(set(run[key].tokens)) for key in run) < 4
    assert verdicts(run, "w4a16", model).failures == []
    run = generate(engine.with_zero_points(model, 2), prompts=prompts[:8], steps=32)
    assert any("the typical error is" in f.message for f in verdicts(run, "w4a16", model).failures)


def test_copies_of_a_greedy_request_are_no_further_evidence():
    def limit(prompts):
        report = verdicts(generate(narrow(), prompts=prompts))
        return re.search(r"noise_ratio +\S+ +limit (\S+)", str(report))[1]

    assert limit(PROMPTS[:1] * 6) == limit(PROMPTS[:1]) != limit(PROMPTS)


def with_errors_times(factors, golden, request):
    """The golden's logits, with a multiple of a bfloat16 engine's errors at each step."""
    torch, prompt, output = needs("torch"), golden.prompts[request], golden[request]
    with torch.no_grad():
        rounded = narrow()(torch.tensor([prompt + output.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    exact = output.logits.to_numpy()
    return exact + np.float32(factors)[..., None] * (rounded.float().numpy() - exact)


def test_a_loop_that_repeats_one_error_is_no_evidence_of_a_fault():
    """The same error in steps that follow different tokens is."""
    varied = np.random.default_rng(0).integers(3, 300, 64).tolist()
    for tokens, fails in (([7] * 64, False), (varied, True)):
        run = tt.Run([[7] * 8], max_new_tokens=64, ignore_eos=True, temperature=1.0)
        run.add(0, tokens)
        golden = tt.score(reference(), run, precisions=["bf16"])
        (run := run.blank()).add(0, tokens, logits=with_errors_times(2.6, golden, 0))
        failures = tt.verify(golden, run, "bf16").failures
        assert any("typical error" in each.message for each in failures) == fails


def test_a_fault_in_the_later_turns_of_a_loop_counts_in_full():
    loops = np.random.default_rng(0).integers(3, 300, (4, 6)).tolist()
    run = tt.Run(loops, max_new_tokens=60, ignore_eos=True, temperature=1.0)
    for request, loop in enumerate(loops):
        run.add(request, loop * 10)
    golden, run = tt.score(reference(), run, precisions=["bf16"]), run.blank()
    for request, loop in enumerate(loops):
        logits = with_errors_times(np.where(np.arange(60) < 20, 1, 2.4), golden, request)
        run.add(request, loop * 10, logits=logits)
    report = tt.verify(golden, run, "bf16")
    assert report.noise_ratio > 1.5
    assert any("typical error" in each.message for each in report.failures)
