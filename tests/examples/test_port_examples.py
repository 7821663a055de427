"""The examples of replay and weights on real engines, run as a user runs them."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support.common import ROOT, missing, needs_program

pytestmark = pytest.mark.heavy


def run_example(name, *arguments, packages=()):
    for package in ("torch", "transformers", *packages):
        if importlib.util.find_spec(package) is None:  # only the example need pay for the import
            missing(package)
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_bfloat16_passes_and_five_faults_in_one_run_are_all_named(tmp_path):
    output = run_example("first_bad_layer.py", tmp_path)
    assert output.startswith("correct: PASS")
    planted = re.findall(r"planted \w+ in (\S+)", output)
    found = dict(re.findall(r"found (\S+), which looks like: (.*)", output))
    assert len(planted) == 5
    assert list(found) == planted
    hints = ["missing bias", "shifted by one row", "scaled by 1.05", "one bad row"]
    assert all(map(str.startswith, found.values(), hints))
    assert (tmp_path / "faulty.html").exists()


def named_in(output):
    """The faulty tensors of the damaged port, once the correct one has passed."""
    assert output.startswith("correct: PASS"), output
    damaged = output.partition("damaged: ")[2]
    return re.findall(r"^. FAIL (\S+) \((\S+)\)", damaged, re.MULTILINE)


def test_llama_cpp_passes_and_two_damaged_layers_are_named_without_a_map(tmp_path):
    needs_program("llama-quantize")
    output = run_example("replay_llama_cpp.py", tmp_path, packages=["gguf", "cffi", "setuptools"])
    attention, mlp = named_in(output)
    assert attention[0].startswith("model.layers.7.self_attn")
    assert mlp == ("model.layers.20.mlp", "ffn_out-20")
    assert "l_out-0 = model.layers.0, and 29 alike" in output


def test_onnx_runtime_passes_and_two_damaged_layers_are_named_without_a_map(tmp_path):
    output = run_example("replay_onnx_runtime.py", tmp_path, packages=["onnx", "onnxruntime"])
    assert [name for name, _ in named_in(output)] == [
        "encoder.layer.1.attention.output.dense",
        "encoder.layer.4.intermediate.dense",
    ]


def test_real_quantisers_pass_and_planted_conversion_faults_fail_by_name():
    needs_program("llama-quantize")
    output = run_example("check_weights.py", "2", packages=["gguf", "compressed_tensors"])
    passed = re.findall(r"^(.*): pass; .* at (\S+) of", output, re.MULTILINE)
    assert [title for title, _ in passed] == ["q8_0", "q4_0", "q4_k_m", "block FP8", "int4"]
    assert all(0.8 < float(ratio) < 1.2 for _, ratio in passed)

    def failed(title):
        return dict(re.findall(rf"damaged {title}: FAIL model.layers.(\S+).weight: (.*)", output))

    assert failed("q4_k_m") == {
        "0.self_attn.o_proj": "transposed",
        "1.self_attn.k_proj": "its rows were not permuted for llama.cpp's rotary embedding",
    }
    for title in ("block FP8", "int4"):
        found = failed(title)
        assert found.pop("1.self_attn.o_proj").endswith("its scale is missing")
        assert found == {
            "1.input_layernorm": "missing from the converted checkpoint",
            "1.mlp.down_proj": "its scale is inverted",
            "1.mlp.gate_proj": "it holds the values of model.layers.1.mlp.up_proj.weight",
            "1.mlp.up_proj": "it holds the values of model.layers.1.mlp.gate_proj.weight",
        }
