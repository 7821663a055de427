"""Saving and loading a run with one long request among many short ones"""

import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Ceiling, Growth
from benchmarks.memory import in_new_process, peak_growth
from tenspan import testing as tt

VOCABULARY, SHORT, LONG_PROMPT, LONG_OUTPUT = 500, 8, 8000, 512
USUAL_REQUESTS = 1000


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


def peak_mib(job, scale, saved):
    with tempfile.TemporaryDirectory() as folder:
        ragged_run(0).save(folder)  # These two import what is loaded on first use.
        tt.Run.load(folder)
        if job == "load":
            return peak_growth(lambda: tt.Run.load(saved)) / 2**20
        run = ragged_run(scale)
        return peak_growth(lambda: run.save(folder)) / 2**20


def rows():
    with tempfile.TemporaryDirectory() as name:
        saves, loads = [], []
        for scale in (1, 10):
            run, folder = ragged_run(scale), Path(name) / str(scale)
            run.save(folder)
            saves.append(functools.partial(run.save, folder))
            loads.append(functools.partial(tt.Run.load, folder))
            size, featured = f"{scale * USUAL_REQUESTS:,} requests", scale == 10
            measure = functools.partial(file_over_data, run, folder)
            yield Ceiling(f"the file's size, {size}", measure, 1.1, "× the data", featured=featured)
            for job in ("save", "load"):
                measure = functools.partial(in_new_process, peak_mib, job, scale, folder)
                title = f"{job}'s peak memory, {size}"
                yield Ceiling(title, measure, 4 * scale, "MiB", featured=featured)

        def is_whole(loaded):
            return loaded.prompts == run.prompts and list(loaded) == list(run)

        yield Growth("save, 10× the tokens", *saves, check=lambda _: is_whole(loads[1]()))
        yield Growth("load, 10× the tokens", *loads, check=is_whole)
