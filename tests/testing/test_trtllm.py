"""The names and paths of TensorRT-LLM's test resources."""

from pathlib import Path

import pytest

from tenspan.testing.trtllm import Resources, Spec


def test_trtllm_names():
    assert Spec().engine_name == "fp16_plugin_packed_paged"
    assert Spec(kv_cache="continuous").engine_name == "fp16_plugin_packed_continuous"
    every = Spec(tp=2, pp=4, draft_tokens=True, lora=True, gather=True, long=True, fp32_acc=True)
    assert every.engine_name == "fp16_plugin_packed_paged_draft-tokens_lora_gather"
    assert Spec().file() == "output_tokens_fp16_plugin_packed_paged_tp1_pp1_cp1.npy"
    assert every.file("logits_context") == (
        "output_tokens_long_fp16_plugin_packed_paged_gather_tp2_pp4_cp1_fmhafp32acc"
        "_logits_context.npy"
    )
    for wrong in (lambda: Spec().file("logits"), lambda: Spec(kv_cache="page"), lambda: Spec(tp=0)):
        with pytest.raises(ValueError, match="must be"):
            wrong()


def test_trtllm_paths():
    found, base = Resources("/t"), Path("/t/cpp/tests/resources")
    assert found.engine_dir("glm-10b") == base / "models/rt_engine/glm-10b"
    assert found.engine_dir("t5-small") == base / "models/enc_dec/trt_engines/t5-small"
    assert found.data_dir("gpt2") == base / "data/gpt2"
    assert found.data_dir("gpt2", 1) == base / "data/gpt2/sampling"
    assert found.data_dir("gpt2", 2) == base / "data/gpt2/beam_search_2"
    assert found.data_dir("bart-large-cnn") == base / "data/enc_dec"
    assert found.tokenizer_info("gpt2") == base / "data/gpt2/xgrammar_tokenizer_info.json"
    assert found.executor_worker == Path("/t/cpp/build/tensorrt_llm/executor_worker/executorWorker")
    assert len(found.models) == 10
    with pytest.raises(ValueError, match="gpt2"):
        found.engine_dir("gpt3")
