import runpy

import pytest

import tenspan as ts
from tests.support.common import ROOT, needs


def output_of(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def test_the_demo_shows_a_pass_and_a_failure_on_each_device(capsys):
    output = output_of("demo.py", capsys)
    devices = 1 + bool(ts.device_count())
    assert output.count("golden:\nPASS") == output.count("padding:\nFAIL") == devices


@pytest.mark.heavy
def test_onnx_runtime_writes_into_a_tensor_that_matches_torch(capsys):
    needs("transformers")
    assert output_of("onnx_runtime_binding.py", capsys).startswith("written in place: True\nPASS")


@pytest.mark.gpu
def test_a_kv_cache_grows_under_a_captured_graph(capsys):
    lines = output_of("growing_kv_cache.py", capsys).splitlines()
    growth = [line.split() for line in lines[:3]]
    assert len({words[3] for words in growth}) == 1  # the address
    assert [words[4] for words in growth] == ["2", "4", "12"]  # MiB
    assert sum(line.endswith("still right") for line in lines) == 3
