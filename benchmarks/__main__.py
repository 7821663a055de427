"""Runs every `bench_*.py` module, or those whose names contain one of the given words.

Each has `rows()`, which yields the rows of `harness.py`, and none where it cannot run.
"""

import argparse
import importlib
import pkgutil
import sys
import traceback
from pathlib import Path

import benchmarks
from benchmarks import results


def modules(words):
    names = [found.name for found in pkgutil.iter_modules(benchmarks.__path__)]
    names = [name for name in names if name.startswith("bench_")]
    names = [name for name in names if not words or any(word in name for word in words)]
    # The CPU's rows come first: the others may start CUDA, which then stays started.
    for name in sorted(names, key=lambda name: ("_cpu_" not in name, name)):
        yield importlib.import_module(f"benchmarks.{name}")


def measure(module):
    print(f"\n{module.__doc__}", flush=True)
    measured = []
    for row in module.rows():
        measured.append(row.run())
        print(" ", measured[-1], flush=True)
    if not measured:
        print("  not on this machine")
    return measured


parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*")
parser.add_argument("--save", type=Path, help="a JSON file of results, for benchmarks.publish")
arguments = parser.parse_args()
failed = False
for module in modules(arguments.words):
    try:
        rows = measure(module)
    except Exception:  # the other modules' figures are still wanted
        traceback.print_exc()
        failed = True
    else:
        if arguments.save:
            results.update(arguments.save, {module.__doc__: rows})
sys.exit(failed)
