"""Audits the serving engine with each fault and without, and counts the right verdicts."""

import argparse
from collections import defaultdict

import transformers

from benchmarks.verdicts.serving.cases import CORRECT, FAULTY
from benchmarks.verdicts.serving.models import REAL, TINY_MODELS, model
from benchmarks.verdicts.tables import Row, markdown

_COLUMNS = ("audits", "failed", "inconclusive", "only the right probe named")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.verdicts.serving", description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*TINY_MODELS, REAL])
    parser.add_argument("--only", default="", help="only the engines whose names contain this")
    parser.add_argument("--seed", type=int, default=100, help="that of the first audit's prompts")
    parser.add_argument("--repeats", type=int, default=5, help="of each correct tiny engine")
    parser.add_argument("--full", action="store_true", help="audit without `quick`")
    options = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()

    counts: dict[str, Row] = defaultdict(lambda: dict.fromkeys(_COLUMNS, 0))
    misses, seed = [], options.seed
    for name in options.models:
        served = model(name)
        for case in CORRECT * (options.repeats if name in TINY_MODELS else 1) + FAULTY:
            engine = case.engine.__name__
            if options.only not in engine or not case.applies_to(served.reference.config):
                continue
            report, seed = case.audit(served, seed=seed, quick=not options.full), seed + 1
            named = {finding.probe for finding in report.findings}
            is_right = bool(named) and named <= set(case.probes)
            found = 1, report.verdict == "fail", report.verdict == "inconclusive", is_right
            for row in (engine, "all faulty" if case.probes else "all correct"):
                for column, count in zip(_COLUMNS, found, strict=True):
                    counts[row][column] += count
            said = "; ".join([f"{f.probe}: {f.cause}" for f in report.findings] + report.doubts)
            print(f"{served.name} {engine} (seed {seed - 1}): {report.verdict} {said}", flush=True)
            if not (is_right if case.probes else report.ok):
                misses.append({"model": served.name, "engine": engine, "verdict": report.verdict})
    rows = [{"engine": name} | counts[name] for name in sorted(counts)]
    print(markdown("The serving engine", {"By engine": rows, "Misses": misses}))


if __name__ == "__main__":
    main()
