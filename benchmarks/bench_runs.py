"""Saving and loading a run with one long request among many short ones"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Ceiling, Growth
from tenspan import testing as tt

VOCABULARY, SHORT, LONG_PROMPT, LONG_OUTPUT = 500, 8, 8000, 512
USUAL_REQUESTS = 1000

# How far the job raises the high-water mark of a new process, in KiB.
PEAK = """
import re, sys, tempfile
from pathlib import Path
from benchmarks.bench_runs import ragged_run
from tenspan import testing as tt
def status(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
job, scale, saved = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    ragged_run(0).save(folder)
    tt.Run.load(folder)
    run = ragged_run(int(scale)) if job == "save" else None
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    run.save(folder) if run else tt.Run.load(saved)
    print(status("VmHWM") - before)
"""


def ragged_run(scale):
    """The request count and the long request both scale, so padding would grow with its square."""
    lengths = [(1 + scale * LONG_PROMPT, 1 + scale * LONG_OUTPUT)]
    lengths += scale * USUAL_REQUESTS * [(SHORT, SHORT)]
    run = tt.Run([list(range(prompt)) for prompt, _ in lengths])
    for request, (_, count) in enumerate(lengths):
        logits = np.ones((count, VOCABULARY), np.float32)
        run.add(request, [VOCABULARY - 1] * count, logits=logits, log_probs=-logits[:, 0])
    return run


def file_over_data(run, folder):
    new_tokens = sum(len(run[key].tokens) for key in run)
    numbers = sum(map(len, run.prompts.values())) + new_tokens * (VOCABULARY + 2)
    return sum(path.stat().st_size for path in folder.iterdir()) / (4 * numbers)


def peak_mib(job, scale, folder):
    command = [sys.executable, "-c", PEAK, job, str(scale), folder]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1024


def rows():
    with tempfile.TemporaryDirectory() as name:
        saves, loads = [], []
        for scale in (1, 10):
            run, folder = ragged_run(scale), Path(name) / str(scale)
            run.save(folder)
            saves.append(functools.partial(run.save, folder))
            loads.append(functools.partial(tt.Run.load, folder))
            size = f"{scale * USUAL_REQUESTS:,} requests"
            measure = functools.partial(file_over_data, run, folder)
            yield Ceiling(f"the file's size, {size}", measure, 1.1, "× the data")
            for job in ("save", "load"):
                measure = functools.partial(peak_mib, job, scale, folder)
                yield Ceiling(f"{job}'s peak memory, {size}", measure, 4 * scale, "MiB")

        def is_whole(loaded):
            return loaded.prompts == run.prompts and list(loaded) == list(run)

        yield Growth("save, 10× the tokens", *saves, check=lambda _: is_whole(loads[1]()))
        yield Growth("load, 10× the tokens", *loads, check=is_whole)
