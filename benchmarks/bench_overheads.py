"""Start-up and scratch memory"""

import os
import subprocess
import sys
import tempfile

import tenspan as ts
from benchmarks.harness import Ceiling

IMPORT = """
import time, numpy
start = time.perf_counter()
import tenspan
print((time.perf_counter() - start) * 1e3)
"""

# Every element differs. Growth of the process's peak, and of the pools', is all scratch.
# getrusage would not show it: its peak starts at the parent's, which is far higher.
SCRATCH = """
import pathlib, tenspan as ts
def peak():
    if "{device}" == "cpu":
        status = pathlib.Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10
    return ts.memory_stats("cuda").peak + ts.memory_stats("pinned").peak
actual, expected = (ts.full(1 << 28, value, device="{device}") for value in (1, 2))
before = peak()
assert ts.compare(actual, expected).mismatches == 1 << 28
print((peak() - before) / 2**20)
"""


def printed_by(code, environment=None):
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def import_time():
    """With bytecode cached, as it is in an installed package."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        return min(printed_by(IMPORT, environment) for _ in range(7))


def rows():
    yield Ceiling("import tenspan, after import numpy", import_time, 30, "ms")
    for device in ["cpu", "cuda"][: 1 + bool(ts.device_count())]:
        code = SCRATCH.format(device=device)
        yield Ceiling(
            f"scratch to compare 1 GiB, {device}", lambda c=code: printed_by(c), 32, "MiB"
        )
