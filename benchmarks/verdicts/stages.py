"""The two slow stages. Each skips the cases that the store already holds, unless `fresh`."""

import gc
import itertools
import time
from collections.abc import Iterator

import torch

from benchmarks.verdicts.cases import Case
from benchmarks.verdicts.models import Checkpoint
from benchmarks.verdicts.prompts import NEW_TOKENS, prompt_set
from benchmarks.verdicts.store import Store
from tenspan import testing


def generate(store: Store, cases: list[Case], fresh: bool = False) -> None:
    wanted = [case for case in cases if fresh or not store.has_run(case)]
    for checkpoint, case in _tracked("generate", store, wanted):
        prompts = prompt_set(checkpoint, case.name)
        store.save_run(case, prompts, case.engine.generate(checkpoint, prompts, NEW_TOKENS))


def score(store: Store, cases: list[Case], fresh: bool = False) -> None:
    wanted = [c for c in cases if store.has_run(c) and (fresh or not store.has_golden(c))]
    for checkpoint, case in _tracked("score", store, wanted):
        reference = checkpoint.load(torch.float32)
        golden = testing.score(reference, store.run(case), precisions=[case.engine.precision])
        store.save_golden(case, golden.compact())


def _tracked(stage: str, store: Store, cases: list[Case]) -> Iterator[tuple[Checkpoint, Case]]:
    done = itertools.count(1)
    for model, group in itertools.groupby(cases, lambda case: case.model):
        checkpoint = store.checkpoint(model)
        for case in group:
            start = time.monotonic()
            yield checkpoint, case
            gc.collect()  # A decoder and its cache refer to each other, and hold a whole model.
            seconds = time.monotonic() - start
            print(f"{stage} {next(done)}/{len(cases)} {case.name}: {seconds:.1f} s", flush=True)
