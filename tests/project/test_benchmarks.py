"""Which results the benchmarks publish. Nothing here is timed."""

import importlib

import pytest

from benchmarks import harness, results, tables
from benchmarks.results import Machine, Result
from tests.support.common import ROOT, needs


def race(monkeypatch, job, ratio, floor):
    monkeypatch.setattr(harness, "best_times", lambda *sides, names: [1.0, ratio])
    return harness.Race(job, lambda: 1, "peer", lambda: 1, floor, bool).run()


def test_the_page_never_leaves_out_a_row_that_falls_short(monkeypatch):
    rows = [
        race(monkeypatch, "ahead", 3, 2),
        race(monkeypatch, "under its floor", 1.5, 2),
        race(monkeypatch, "slower, above its floor", 0.95, 0.9),
        race(monkeypatch, "slower, with no floor", 0.5, None),
        race(monkeypatch, "slower on one machine", 2, None),
        harness.Ceiling("small", lambda: 4, 5, "MB").run(),
        harness.Ceiling("too large", lambda: 6, 5, "MB").run(),
    ]
    other = [race(monkeypatch, "slower on one machine", 0.8, None)]
    page = tables.page({"A": Machine("a", {"Jobs": rows}), "B": Machine("b", {"Jobs": other})})
    assert [line for line in page.splitlines() if line.startswith("| Jobs")] == [
        "| Jobs | under its floor | peer | ≥ 2× | **1.50× (1,000.0 ms)** |  |",
        "| Jobs | slower, above its floor | peer | ≥ 0.9× | 0.95× (1,000.0 ms) |  |",
        "| Jobs | slower, with no floor | peer |  | 0.50× (1,000.0 ms) |  |",
        "| Jobs | slower on one machine | peer |  | 2.00× (1,000.0 ms) | 0.80× (1,000.0 ms) |",
        "| Jobs | too large |  | ≤ 5 | **6.0 MB** |  |",
    ]
    assert "ahead" not in page
    assert "small" not in page


def test_featured_rows_reach_the_page_and_headlines_the_readme(tmp_path):
    copy = Result("copy", "9 GB/s", peer="copy_", ratio=12.3, featured=True, headline="a copy")
    scratch = Result("scratch", "1 MiB", featured=True)
    results.update(tmp_path / "A.json", Machine("a", {"Speed": [copy], "Memory": []}))
    results.update(tmp_path / "A.json", Machine("a", {"Memory": [scratch]}))
    machines = results.by_machine([tmp_path / "A.json"])
    page = tables.page(machines)
    assert "| copy | copy_ | 12× (9 GB/s) |" in page
    assert "## Memory\n\n| Job | A |\n|---|---|\n| scratch | 1 MiB |" in page
    assert tables.headlines(machines).splitlines()[2:] == ["| a copy | copy_ | 12× |"]


@pytest.mark.heavy
def test_every_benchmark_imports_and_has_a_heading_of_its_own():
    needs("transformers")
    needs("tvm_ffi")
    names = [path.stem for path in ROOT.glob("benchmarks/bench_*.py")]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names]
    assert len({module.__doc__ for module in modules if callable(module.rows)}) == len(names) > 0
