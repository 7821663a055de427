"""Start-up and scratch memory"""

import functools
import os
import subprocess
import sys
import tempfile

import tenspan as ts
from benchmarks.harness import Ceiling, featured
from benchmarks.memory import in_new_process, peak_growth

IMPORT = """
import time, numpy
start = time.perf_counter()
import tenspan
print((time.perf_counter() - start) * 1e3)
"""

COUNT = 1 << 28


def import_time():
    """With bytecode cached, as it is in an installed package."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORT]
        return min(float(subprocess.check_output(command, env=environment)) for _ in range(7))


def scratch_mib(device):
    """Every element differs. On a GPU, the scratch memory comes from tenspan's pools."""
    actual, expected = (ts.full(COUNT, value, device=device) for value in (1, 2))

    def compare():
        assert ts.compare(actual, expected).mismatches == COUNT

    if device == "cpu":
        return peak_growth(compare) / 2**20
    before = pools_peak()
    compare()
    return (pools_peak() - before) / 2**20


def pools_peak():
    return ts.memory_stats("cuda").peak + ts.memory_stats("pinned").peak


def rows():
    yield featured(Ceiling("import tenspan, after import numpy", import_time, 50, "ms"))
    for device in ["cpu", "cuda"][: 1 + bool(ts.device_count())]:
        measure = functools.partial(in_new_process, scratch_mib, device)
        yield featured(Ceiling(f"scratch to compare 1 GiB, {device}", measure, 32, "MiB"))
