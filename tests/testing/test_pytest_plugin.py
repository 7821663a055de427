"""The fixture `check_golden`, in test runs of its own."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tenspan import testing as tt
from tenspan.testing.fixture import check_against, golden_folder
from tests.support.runs import toy_run

SUITE = """
import os, pytest
from tenspan import testing as tt

@pytest.mark.parametrize("name", ["plain", "../up"])
def test_engine(check_golden, name):
    run = tt.Run([[1]])
    run.add(0, [int(os.environ["TOKEN"])])
    assert check_golden(run, "bf16", fields=[]).ok
"""


def run_pytest(folder, *options, token=0):
    """With no plugin but ours, found by the entry point that pyproject.toml declares.

    The stand-in for an installation does no harm beside a real one: a name is loaded only once.
    """
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["pytest11"].items()
    (installed := folder / "stand_in-0.dist-info").mkdir(exist_ok=True)
    (installed / "METADATA").write_text("Name: stand-in\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    command = [sys.executable, "-m", "pytest", "-p", name, "-q", *options]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TOKEN": str(token)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_golden_is_missing_then_written_then_enforced(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    done = run_pytest(tmp_path)
    assert "2 failed" in done.stdout
    assert "write it with pytest --tenspan-update" in done.stdout
    assert not (tmp_path / "goldens").exists()

    assert "2 passed" in run_pytest(tmp_path, "--tenspan-update", token=5).stdout
    names = sorted(os.listdir(tmp_path / "goldens"))
    assert names == ["test_engine[..%2Fup]", "test_engine[plain]"]
    assert "2 passed" in run_pytest(tmp_path, token=5).stdout
    assert "step 0: token: expected 5, got 6" in run_pytest(tmp_path, token=6).stdout


def test_a_test_that_checks_nothing_is_named_and_differs_holds_up_no_update(tmp_path):
    (tmp_path / "test_it.py").write_text(
        SUITE
        + """
def test_no_runs(check_golden):
    pass

def test_skipped(check_golden):
    pytest.skip()

def test_sampled_first(check_golden):
    for token, policy in ((9, "differs"), (int(os.environ["TOKEN"]), "exact")):
        run = tt.Run([[1]])
        run.add(0, [token])
        check_golden(run, policy)
"""
    )
    (old := tt.Run([[1]])).add(0, [4])
    old.save(tmp_path / "goldens/test_sampled_first")
    output = run_pytest(tmp_path, "--tenspan-update", token=5).stdout
    assert "4 passed, 1 skipped, 1 warning" in output
    assert "test_no_runs" in output
    assert "passed without calling check_golden" in output
    assert tt.Run.load(tmp_path / "goldens/test_sampled_first")[0].tokens == [5]


def test_other_projects_import_nothing_of_tenspan(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    assert 'pytest_tenspan' in sys.modules\n"
        "    assert not {'tenspan', 'numpy'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path).stdout


def test_an_update_never_stores_a_run_that_cannot_pass(tmp_path):
    check_against(tmp_path / "golden", toy_run(steps=3), "exact", {}, update=True)
    half = toy_run().blank()
    half.add(0, [1])
    with pytest.raises(AssertionError, match="missing"):
        check_against(tmp_path / "golden", half, "exact", {}, update=True)
    sampled = toy_run(steps=3, choose=lambda _: 7, temperature=1.0)
    assert check_against(tmp_path / "golden", sampled, "differs", {}, update=True)
    with pytest.raises(AssertionError, match="check a greedy run before"):
        check_against(tmp_path / "absent", sampled, "differs", {}, update=True)
    assert tt.verify(tt.Run.load(tmp_path / "golden"), toy_run(steps=3))


def test_long_names_get_folders_of_their_own(tmp_path):
    folders = {golden_folder(tmp_path / "test_it.py", "é" * 300 + end) for end in "ab"}
    for folder in folders:
        folder.mkdir(parents=True)
    assert len(os.listdir(tmp_path / "goldens")) == 2
