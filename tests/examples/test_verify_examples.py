"""The examples of verify on real engines."""

import importlib
import os
import re

import pytest

from tests.support.common import ROOT, needs, needs_program
from tests.support.runs import kinds

pytestmark = pytest.mark.heavy


@pytest.fixture
def example(monkeypatch):
    needs("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def causes(report):
    assert not report
    return " ".join({failure.cause or "" for failure in report.failures})


def test_llama_cpp_passes_and_each_fault_gets_its_cause(example):
    needs_program("llama-quantize")
    needs("gguf")
    half, repeating, quantised, heated, rotated = example("verify_llama_cpp").main().values()
    half.check()
    quantised.check()
    assert "decode steps only" in causes(repeating)
    assert re.search(r"temperature of 0\.(69|7)", causes(heated))
    assert rotated.verdict == "fail"
    assert "rope base" in causes(rotated)


def test_t5_beams_pass_until_padding_is_attended_to(example):
    correct, scored, faulty = example("verify_t5_beams").main().values()
    correct.check()
    scored.check()
    assert scored.coverage == 1
    assert "padding" in causes(faulty)


def test_speculative_decoding_passes_and_its_faults_do_not(example):
    step, lenient, whole, stale = example("verify_speculation").main().values()
    step.check()
    whole.check()
    assert {"token", "length"} <= kinds(lenient)
    assert "KV cache" in causes(stale)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_correct_runs_pass_with_their_logits_left_on_the_device(example, where):
    """TENSPAN_TEST_MODEL names a real model for the GPU; see examples/verify_on_gpu.py."""
    script, torch, transformers = example("verify_on_gpu"), needs("torch"), needs("transformers")
    if where == "cuda" and (name := os.environ.get("TENSPAN_TEST_MODEL")):
        model, prompts = script.load(name)
    else:
        torch.manual_seed(0)
        sizes = {"vocab_size": 500, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64}
        config = transformers.GPT2Config(
            initializer_range=0.1, bos_token_id=0, eos_token_id=0, **sizes
        )
        model = transformers.GPT2LMHeadModel(config).eval()
        prompts = [torch.randint(500, (length,)).tolist() for length in (1, 4, 9, 15)]
    correct, faulty = script.measure(model, prompts, where, max_new_tokens=12)
    for report in correct.values():
        report.check()
    assert correct["bf16", "scored"].stats["max_kl"] > correct["fp16", "scored"].stats["max_kl"] > 0
    assert "padding" in causes(faulty)
