"""A command's exit code is its verdict, whether or not anything reads its output."""

import os
import subprocess
import sys

import pytest

from tests.support.common import ROOT

DUMPS, GOLDENS = ROOT / "tests/data/dumps", ROOT / "tests/data/goldens"
DIFF = "diff", DUMPS / "float32.safetensors"
VERIFY = "verify", "--policy", "bf16", GOLDENS / "fp32"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--help"], 0),
        (["info"], 0),
        (["show", DUMPS / "float32.safetensors"], 0),
        (["show", DUMPS / "absent.npy"], 2),
        (["show", "--no-such-option"], 2),
        ([*DIFF, DUMPS / "bfloat16.safetensors"], 0),
        ([*DIFF, DUMPS / "bfloat16_missing_bias.safetensors"], 1),
        ([*VERIFY, GOLDENS / "bf16"], 0),
        ([*VERIFY, GOLDENS / "bug_position_decode", "--json"], 1),
    ],
)
def test_a_closed_pipe_does_not_change_the_exit_code(arguments, code):
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as closed:
        command = [sys.executable, "-m", "tenspan", *arguments]
        assert subprocess.run(command, stdout=closed, stderr=closed).returncode == code
