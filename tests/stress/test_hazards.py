"""A failure, Ctrl-C or a meddler at each step of each call in turn: see the `hazards` package."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.common import ROOT, needs, needs_program, run_python
from tests.support.long_runs import is_long

HAZARDS = ["python memory", "system memory", "ctrl-c", "another thread", "a finaliser"]

# Python 3.12 and 3.13 free a function's code twice when they cannot allocate the function.
LOST_REFERENCES = """
    import sys, _testcapi
    make = lambda: lambda: None
    kept = [make().__code__] * 100
    before = sys.getrefcount(kept[0])
    for step in range(9):
        _testcapi.set_nomemory(step, step + 1)
        try:
            make()
        except MemoryError:
            pass
        finally:
            _testcapi.remove_mem_hooks()
    print(before - sys.getrefcount(kept[0]))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    needs("_testcapi")
    hazards = HAZARDS if run_python(LOST_REFERENCES) == "0" else HAZARDS[1:]
    shim = tmp_path_factory.mktemp("shim") / "failing_malloc.so"
    source = ROOT / "tests/support/hazards/failing_malloc.c"
    subprocess.run([needs_program("cc"), "-shared", "-fPIC", source, "-o", shim], check=True)
    form = "long" if is_long(pytestconfig) else "short"
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.hazards", form, *hazards],
        cwd=ROOT,
        env=os.environ | {"LD_PRELOAD": str(shim), "MALLOC_PERTURB_": "165"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_no_crash_leak_or_half_done_change(results, hazard):
    if hazard not in results and hazard == "python memory":
        pytest.skip("this Python corrupts its own memory when an allocation fails")
    print(results[hazard]["trials"], "trials")
    assert results[hazard]["faults"] == []
    assert results[hazard]["trials"] > 0
