"""A failure, Ctrl-C or a meddler at each step of each call in turn: see the `hazards` package."""

import json
import os
import subprocess
import sys

import pytest
from long_runs import is_long
from support import ROOT, needs, needs_program

HAZARDS = ["python memory", "system memory", "ctrl-c", "another thread", "a finaliser"]


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    needs("_testcapi")
    shim = tmp_path_factory.mktemp("shim") / "failing_malloc.so"
    source = ROOT / "tests/hazards/failing_malloc.c"
    subprocess.run([needs_program("cc"), "-shared", "-fPIC", source, "-o", shim], check=True)
    done = subprocess.run(
        [sys.executable, "-m", "hazards", "long" if is_long(pytestconfig) else "short", *HAZARDS],
        cwd=ROOT / "tests",
        env=os.environ | {"LD_PRELOAD": str(shim), "MALLOC_PERTURB_": "165"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_no_crash_leak_or_half_done_change(results, hazard):
    print(results[hazard]["trials"], "trials")
    assert results[hazard]["faults"] == []
    assert results[hazard]["trials"] > 0
