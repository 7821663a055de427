"""The three stages. The first two skip the cases that the store already holds, unless `fresh`."""

import gc
import itertools
import time
from collections.abc import Iterator

import torch

from benchmarks.verdicts.cases import Case, cases_of
from benchmarks.verdicts.judge import judge
from benchmarks.verdicts.models import SETS, Checkpoint
from benchmarks.verdicts.prompts import NEW_TOKENS, prompt_set
from benchmarks.verdicts.store import Store
from benchmarks.verdicts.tables import markdown, tables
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


def report(store: Store, cases: list[Case]) -> None:
    """Judges the scored cases, and prints and saves the tables of each set of models apart."""
    for name, models in SETS.items():
        if not (chosen := [case for case in cases if case.model in models]):
            continue
        outcomes = [judge(c, store.golden(c), store.run(c)) for c in chosen if store.has_golden(c)]
        planned = sum(len(cases_of(model)) for model in models)
        found = tables(outcomes)
        text = markdown(f"The {name} models: {len(outcomes)} of their {planned} runs", found)
        store.save_report(name, text, {"tables": found, "runs": [o.to_json() for o in outcomes]})
        print(text)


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
