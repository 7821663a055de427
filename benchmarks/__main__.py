"""Runs every `bench_*.py` module, or those whose names contain one of the given words.

Each has `rows()`, which yields `Race` and `Ceiling` objects, and none where it cannot run.
"""

import importlib
import pkgutil
import sys

import benchmarks

for found in pkgutil.iter_modules(benchmarks.__path__):
    wanted = not sys.argv[1:] or any(word in found.name for word in sys.argv[1:])
    if found.name.startswith("bench_") and wanted:
        module = importlib.import_module(f"benchmarks.{found.name}")
        print(f"\n{module.__doc__}", flush=True)
        ran = False
        for row in module.rows():
            print(" ", row.run(), flush=True)
            ran = True
        if not ran:
            print("  not on this machine")
