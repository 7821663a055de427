"""Runs every `bench_*.py` module, or those whose names contain one of the given words.

Each has `rows()`, which yields the rows of `harness.py`, and none where it cannot run.
"""

import argparse
import contextlib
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
    for name in sorted(names, key=lambda name: ("_cpu_" not in name, "cliffs" in name, name)):
        yield importlib.import_module(f"benchmarks.{name}")


@contextlib.contextmanager
def reporting_failure():
    """The other figures are still wanted, so a failure only decides the exit status."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(str(error))


def measure(module):
    print(f"\n{module.__doc__}", flush=True)
    measured = []
    for row in module.rows():
        with reporting_failure():
            measured.append(row.run())
            print(" ", measured[-1], flush=True)
    if not measured:
        print("  not on this machine")
    return measured


parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*")
parser.add_argument("--save", type=Path, help="a JSON file of results, for benchmarks.publish")
arguments = parser.parse_args()
failures = []
for module in modules(arguments.words):
    with reporting_failure():
        rows = measure(module)
        if arguments.save:
            results.update(arguments.save, {module.__doc__: rows})
sys.exit("\n".join(failures) if failures else 0)
