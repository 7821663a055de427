"""llama-server and Ollama, serving SmolLM2 as the example's converter writes it."""

import functools

import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.real_servers import llama_server, ollama

pytestmark = pytest.mark.heavy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model():
    needs("transformers")
    return needs("benchmarks.verdicts.serving.models").model(MODEL)


@pytest.fixture(scope="module")
def gguf(model, tmp_path_factory):
    needs("gguf")
    write, folder = (
        needs("examples.support.llama_cpp_engine").write_gguf,
        tmp_path_factory.mktemp("gguf"),
    )
    yield functools.cache(
        lambda dtype: write(model.reference, folder / f"{dtype}.gguf", dtype, None, model.tokenizer)
    )
    for path in folder.glob("*.gguf"):
        path.unlink()


def audit(url, model, precision, probes=(), max_context=48):
    return tt.audit(
        url,
        model.reference,
        precision=precision,
        probes=probes,
        quick=True,
        max_context=max_context,
    )


def test_llama_server_in_float16_passes_every_probe(model, gguf):
    with llama_server(gguf("f16"), "--ctx-size", 1024) as url:
        report = audit(url, model, "fp16", None, 128)
    report.check()
    assert (report.skipped, report.behaves_like) == ({}, "fp16")
    assert report.to_dict()["server"]["kind"] == "llama-server"


def test_llama_server_in_8_bits_passes(model, gguf):
    with llama_server(gguf("q8_0"), "--ctx-size", 512) as url:
        report = audit(url, model, "w8a8")
    report.check()
    assert report.behaves_like in ("w8a16", "w8a8")


def test_a_wrong_rope_base_and_a_wrong_chat_template_are_both_named(model, gguf):
    faults = "--rope-freq-base", 10_000, "--no-jinja", "--chat-template", "zephyr"
    with llama_server(gguf("q8_0"), "--ctx-size", 512, *faults) as url:
        rope, template = audit(url, model, "w8a8", ["template"]).findings
    assert rope.cause.endswith("the rope base were about 10 times too low")
    assert template.probe == "template"
    assert "chat template" in template.cause
    assert "<|system|>" in template.evidence


def test_a_4_bit_cache_fails(model, gguf):
    cache = "-ctk", "q4_0", "-ctv", "q4_0", "--flash-attn", "on"
    with llama_server(gguf("q8_0"), "--ctx-size", 512, *cache) as url:
        (finding,) = audit(url, model, "w8a8").findings
    assert "quantisation of the weights and the KV cache" in finding.cause


def test_4_bit_weights_do_not_pass_as_bfloat16(model, gguf):
    with llama_server(gguf("q4_0"), "--ctx-size", 512) as url:
        report = audit(url, model, "bf16")
    assert (report.verdict, report.behaves_like) == ("fail", "w4a16")
    assert "quantisation of the weights" in report.findings[0].cause


def test_ollama_passes(model, gguf, tmp_path):
    with ollama(gguf("f16"), tmp_path) as url:
        report = audit(url, model, "bf16", None, 96)
    report.check()
    assert (report.skipped, report.behaves_like) == ({}, "fp16")
    assert report.to_dict()["server"]["kind"] == "Ollama"
