"""Runs correct and faulty engines, and counts how often each rule's verdict is right.

The stages are generate, score and judge. The first two resume from what the folder holds.
Generating needs llama.cpp's bin folder on PATH: see examples/support/llama_cpp_engine.
"""

import argparse
from pathlib import Path

import transformers

from benchmarks.verdicts import stages
from benchmarks.verdicts.cases import cases_of
from benchmarks.verdicts.models import MODELS, SETS
from benchmarks.verdicts.store import Store

STAGES = ["generate", "score", "judge"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--set", choices=SETS, help="only the models of this set")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--only", default="", help="only the runs whose names contain this")
    parser.add_argument("--fresh", action="store_true", help="redo what the folder already holds")
    parser.add_argument("--folder", type=Path, default=Path("build/verdicts"))
    options = parser.parse_args(argv)

    models = SETS[options.set] if options.set else MODELS.values()
    cases = [case for model in models if model.name in options.models for case in cases_of(model)]
    cases = [case for case in cases if options.only in case.name]
    if not cases:
        parser.error("no run matches --set, --models and --only together")
    transformers.logging.disable_progress_bar()
    store = Store(options.folder)
    if "generate" in options.stages:
        stages.generate(store, cases, options.fresh)
    if "score" in options.stages:
        stages.score(store, cases, options.fresh)
    if "judge" in options.stages:
        stages.report(store, cases)


if __name__ == "__main__":
    main()
