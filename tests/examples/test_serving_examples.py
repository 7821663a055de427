import re
import runpy
import sys

import pytest

from tests.support.common import ROOT, needs
from tests.support.launchers import launch, torchrun


@pytest.mark.heavy
def test_generation_gives_the_same_tokens_from_a_restored_cache(capsys):
    needs("transformers")
    runpy.run_path(str(ROOT / "examples" / "offload_kv_cache.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "same tokens after restoring: True",
        "same tokens without restoring: False",
    ]


def test_tensor_parallel_layers_match_and_a_doubled_bias_does_not():
    output = launch(torchrun(2), ROOT / "examples" / "tensor_parallel_linear.py")
    assert dict(re.findall(r"^(.+): (PASS|FAIL)", output, re.MULTILINE)) == {
        "column-parallel": "PASS",
        "row-parallel": "PASS",
        "bias on every rank": "FAIL",
        "fused QKV": "PASS",
    }


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_rank_loads_its_own_slices(tmp_path, device):
    output = launch(torchrun(2), ROOT / "examples" / "load_a_rank.py", tmp_path, device)
    verdicts = dict(re.findall(r"^(.+): (PASS|FAIL)", output, re.MULTILINE))
    assert verdicts == dict.fromkeys(["0.weight", "0.bias", "2.weight", "output"], "PASS")


@pytest.mark.gpu
@pytest.mark.exclusive
def test_two_models_take_turns_with_their_graphs():
    needs("transformers")
    output = launch([sys.executable], ROOT / "examples" / "take_turns.py")
    turns = re.findall(r"with (\S+) GiB, gave the same tokens \((\d+) .* left (\S+) GiB", output)
    assert len(turns) == 4, output
    for held, distinct, freed in turns:
        assert float(freed) >= float(held) > 3
        assert int(distinct) > 4
