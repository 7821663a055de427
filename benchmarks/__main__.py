"""Runs every `bench_*.py` module, or those whose names contain one of the given words.

A module's docstring is the heading of its section. Its `rows()` yields the rows of `harness.py`, or
none on a machine where it cannot run.
"""

import argparse
import contextlib
import dataclasses
import importlib
import pkgutil
import sys
import time
import traceback
from pathlib import Path

import benchmarks
from benchmarks import machine, results


def module_names(words):
    names = [found.name for found in pkgutil.iter_modules(benchmarks.__path__)]
    names = [name for name in names if name.startswith("bench_")]
    names = [name for name in names if not words or any(word in name for word in words)]
    # The CPU's rows come first, because the others may start CUDA, which then stays started.
    return sorted(names, key=lambda n: ("_cpu_" not in n, "_gpu_" not in n, "awkward" in n, n))


@contextlib.contextmanager
def reporting_failure(failures):
    """The other rows are still wanted, so a failure only decides the exit status."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(str(error))


def measure(module, failures):
    print(f"\n{module.__doc__}", flush=True)
    start, measured = time.monotonic(), []
    for row in module.rows():
        with reporting_failure(failures):
            result = dataclasses.replace(row.run(), featured=row.featured, headline=row.headline)
            measured.append(result)
            print(" ", result, flush=True)
    print(f"  ({len(measured)} rows in {time.monotonic() - start:.0f} s)")
    return measured


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--save", type=Path, help="a JSON file of results, for benchmarks.publish")
    arguments = parser.parse_args()
    if not (names := module_names(arguments.words)):
        parser.error(f"no module has such a name; choose among {', '.join(module_names([]))}")

    failures, sections = [], {}
    for name in names:
        with reporting_failure(failures):
            module = importlib.import_module(f"benchmarks.{name}")
            sections[module.__doc__] = measure(module, failures)
        if arguments.save:  # A run that is stopped keeps the sections that it has finished.
            results.update(arguments.save, results.Machine(machine.describe(), sections))
    for heading, rows in sections.items():
        for row in rows:
            if not row.met:
                print(f"\nMissed, in {heading}:\n  {row}")
    return "\n".join(failures) if failures else 0


if __name__ == "__main__":
    sys.exit(main())
