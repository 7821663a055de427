import re
import runpy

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
