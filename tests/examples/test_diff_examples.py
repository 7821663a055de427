"""The examples of diff on real engines, run as a user runs them."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support.common import ROOT, missing, needs, needs_program

pytestmark = pytest.mark.heavy


def run_example(name, *arguments, packages=()):
    for package in ("torch", "transformers", *packages):
        if importlib.util.find_spec(package) is None:  # only the example need pay for the import
            missing(package)
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_bfloat16_passes_and_each_planted_fault_is_the_first_bad_tensor(tmp_path):
    output = run_example("first_bad_layer.py", tmp_path)
    assert output.startswith("correct: PASS")
    found = re.findall(r"in (\S+): first bad is (\S+); looks like: (.*)", output)
    assert len(found) == len(list(tmp_path.glob("*.html"))) == 5
    assert [first_bad for _, first_bad, _ in found] == [planted for planted, _, _ in found]
    hints = ["missing bias", "shifted by one row", "scaled by 1.05", "one bad row"]
    assert all(row[2].startswith(hint) for row, hint in zip(found, hints, strict=False))


def test_llama_cpp_passes_and_a_damaged_weight_is_caught_at_its_layer(tmp_path):
    needs_program("llama-quantize")
    output = run_example("diff_llama_cpp.py", tmp_path, packages=["gguf", "cffi", "setuptools"])
    correct, damaged = re.findall(r"^\$ tenspan diff .*\n(.*)", output, re.MULTILINE)
    assert correct == "PASS: all 38 tensors match"
    # The first recorded tensor after the damaged output projection of block 3's attention.
    assert damaged.startswith("FAIL: the first bad tensor is h.3.ln_2 (ffn_norm-3);")


def test_the_check_of_the_limits_counts_every_run(tmp_path):
    transformers = needs("transformers")
    transformers.set_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)
    counts = dict(re.findall(r"(.*\S) +(\d+ of \d+)", run_example("check_limits.py", tmp_path)))
    assert counts["correct bfloat16 passes, default"] == "6 of 6"
    # A new model's biases are zero, so the ten that go missing change nothing.
    assert counts["the fault is the first bad tensor, default"] == "40 of 50"
