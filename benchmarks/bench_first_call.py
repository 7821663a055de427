"""GPU, the first call of a process"""

import os
import subprocess
import sys
import tempfile

import tenspan as ts
from benchmarks.harness import Metric, featured

# The tensor is uploaded first, which starts CUDA and needs no kernel.
FIRST_CALL = """
import time, numpy, tenspan as ts
start = time.perf_counter()
t = ts.asarray(numpy.ones(({rows}, 1024), "float32"), device="cuda")
ready = time.perf_counter()
assert ts.{function}(t, t).count == t.size
print((ready - start) * 1e3, (time.perf_counter() - ready) * 1e3)
"""


def timed(cache, function, rows):
    """Milliseconds to start CUDA, and for the call. Bytecode is cached, as it is once installed."""
    environment = os.environ | {
        "TENSPAN_CACHE_DIR": f"{cache}/{function}{rows}",
        "CUDA_CACHE_DISABLE": "1",  # NVRTC has a cache of its own
        "PYTHONPYCACHEPREFIX": f"{cache}/bytecode",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    code = FIRST_CALL.format(function=function, rows=rows)
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    return [float(number) for number in output.split()]


def rows():
    if ts.device_count() == 0:
        return
    with tempfile.TemporaryDirectory() as cache:
        timed(cache, "compare", 1)
        job = "starting CUDA, with an upload"
        yield featured(Metric(job, lambda: timed(cache, "compare", 1)[0], "ms"))
        for function in ("compare", "compare_logits"):
            for state in ("cold", "warm"):
                job = f"first {function}, {state} kernel cache"
                yield featured(Metric(job, lambda f=function: timed(cache, f, 1024)[1], "ms"))
