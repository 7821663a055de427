"""The fixture `check_golden`, in test runs of its own."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tenspan import testing as tt
from tenspan.testing.fixture import Golden, golden_folder
from tests.support.runs import GOLDENS, assert_same, contents, edited, sample, toy_model, toy_run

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


@pytest.fixture
def golden(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_engine(): ...")
    return Golden(tmp_path / "test_it.py", [], "test_engine", is_inherited=False)


def test_an_update_never_stores_a_run_that_cannot_pass(golden):
    sampled = toy_run(steps=3, choose=lambda _: 7, temperature=1.0)
    with pytest.raises(AssertionError, match="check a greedy run before"):
        golden.check(sampled, "differs", {})
    golden.update(toy_run(steps=3), "exact", {})
    with pytest.raises(AssertionError, match="missing"):
        golden.update(edited(toy_run(), lambda _: False, at=1), "exact", {})
    assert golden.check(sampled, "differs", {})
    assert tt.verify(tt.Run.load(golden.folder), toy_run(steps=3))


@pytest.mark.parametrize(
    ("tokens", "settings", "is_finished"),
    [
        ([4, 5, 6], {"max_new_tokens": 3, "end_id": 9}, True),
        ([4, 8], {"max_new_tokens": 3, "end_id": [9, 8]}, True),
        ([9, 5, 6], {"max_new_tokens": 3, "end_id": 9, "ignore_eos": True}, True),
        ([4, 5], {}, True),
        ([], {}, False),
        ([4, 5], {"max_new_tokens": 3}, False),
        ([4, 5], {"end_id": 9}, False),
        ([4, 9], {"max_new_tokens": 3, "end_id": 9, "ignore_eos": True}, False),
        ([9, 5, 6], {"max_new_tokens": 3, "end_id": 9}, False),
        ([4, 5, 6, 7], {"max_new_tokens": 3}, False),
    ],
)
def test_an_update_stores_only_finished_outputs(tokens, settings, is_finished, golden):
    (run := tt.Run([[1]], **settings)).add(0, tokens)
    if is_finished:
        golden.update(run, "exact", {})
    else:
        with pytest.raises(AssertionError, match="is unchanged"):
            golden.update(run, "exact", {})
    assert golden.folder.parent.exists() == is_finished


@pytest.mark.parametrize("reference", ["format 1", "format 2", "scored", "with more values"])
def test_an_update_never_replaces_a_reference(reference, golden):
    if reference.startswith("format"):
        shutil.copytree(GOLDENS / "fp32", golden.folder)
        right, wrong = edited(sample("bf16")), edited(sample("bug_mask"))
        right.meta = wrong.meta = {}
        if reference == "format 2":
            sample("fp32").save(golden.folder)
    else:
        right, wrong = toy_run(), toy_run(choose=lambda _: 7)
        (tt.score(toy_model, right) if reference == "scored" else right).save(golden.folder)
        if reference != "scored":
            right, wrong = edited(right, keep=["log_probs"]), edited(wrong, keep=["log_probs"])
    before = contents(golden.folder)
    for run in (right, wrong):
        assert golden.update(run, "bf16", {}).startswith(f"kept {golden.folder}, because")
    assert golden.check(right, "bf16", {})
    with pytest.raises(AssertionError, match="--tenspan-update keeps it"):
        golden.check(wrong, "bf16", {})
    assert contents(golden.folder) == before


def test_an_update_leaves_a_golden_that_it_cannot_read(golden):
    golden.folder.mkdir(parents=True)
    (pointer := golden.folder / "run.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1"
    )
    with pytest.raises(ValueError, match="git lfs pull"):
        golden.update(toy_run(), "exact", {})
    assert pointer.read_text().startswith("version")


def test_an_update_does_not_hide_a_reference_that_tests_share(golden, tmp_path):
    (tmp_path / "test_other.py").write_text("def test_engine(): ...")
    sample("fp32").save(golden.folder)
    golden.update(sample("bug_mask"), "bf16", {})
    assert os.listdir(tmp_path / "goldens") == ["test_engine"]
    assert_same(tt.Run.load(golden.folder), sample("fp32"))


SAME_NAMES = """
from tenspan import testing as tt

def one_token(token):
    run = tt.Run([[1]])
    run.add(0, [token])
    return run

def test_engine(check_golden):
    check_golden(one_token({token}))

class Base:
    def test_inherited(self, check_golden):
        check_golden(one_token(self.token))

class TestFirst(Base):
    token = 10 + {token}

class TestSecond(Base):
    token = 20 + {token}
"""


def test_tests_of_one_name_get_goldens_of_their_own(tmp_path):
    for module, token in (("a", 1), ("b", 2)):
        (tmp_path / f"test_{module}.py").write_text(SAME_NAMES.format(token=token))
    (earlier := tt.Run([[1]])).add(0, [1])
    earlier.save(tmp_path / "goldens/test_engine")

    output = run_pytest(tmp_path, "--tenspan-update", "test_b.py").stdout
    assert f"other tests of this name may still use {tmp_path}/goldens/test_engine" in output
    run_pytest(tmp_path, "--tenspan-update", "test_a.py", "-k", "inherited")
    assert "6 passed" in run_pytest(tmp_path).stdout
    stored = {path.name: tt.Run.load(path)[0].tokens for path in (tmp_path / "goldens").iterdir()}
    assert stored == {
        "test_engine": [1],
        "test_b.test_engine": [2],
        "test_a.TestFirst.test_inherited": [11],
        "test_a.TestSecond.test_inherited": [21],
        "test_b.TestFirst.test_inherited": [12],
        "test_b.TestSecond.test_inherited": [22],
    }


@pytest.mark.parametrize("options", [[], ["-p", "xdist.plugin", "-n", "2"]])
def test_an_update_lists_what_it_wrote_and_kept(options, tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    sample("fp32").save(tmp_path / "goldens/test_engine[plain]")
    lines = run_pytest(tmp_path, "--tenspan-update", *options).stdout.splitlines()
    assert [line for line in lines if line.startswith(("wrote", "kept"))] == [
        f"kept {tmp_path}/goldens/test_engine[plain], "
        "because it was recorded from a reference model",
        f"wrote {tmp_path}/goldens/test_engine[..%2Fup]",
    ]
    assert "1 failed, 1 passed" in lines[-1]


@pytest.mark.parametrize(("mark", "token"), [("xfail", 5), ("xfail(False, reason='')", 6)])
def test_a_test_that_is_expected_to_fail_keeps_its_golden(mark, token, tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE.replace("def ", f"@pytest.mark.{mark}\ndef "))
    (earlier := tt.Run([[1]])).add(0, [5])
    earlier.save(folder := tmp_path / "goldens/test_engine[plain]")
    run_pytest(tmp_path, "--tenspan-update", token=6)
    assert tt.Run.load(folder)[0].tokens == [token]


def test_an_update_is_not_offered_for_a_tests_second_run(tmp_path):
    second = "    (other := run.blank()).add(0, [9])\n    check_golden(other)\n"
    (tmp_path / "test_it.py").write_text(SUITE + second)
    for options in (["--tenspan-update"], []):
        assert "a test has one golden" in run_pytest(tmp_path, *options).stdout


def test_long_names_get_folders_of_their_own(tmp_path):
    folders = {golden_folder(tmp_path / "test_it.py", "é" * 300 + end) for end in "ab"}
    for folder in folders:
        folder.mkdir(parents=True)
    assert len(os.listdir(tmp_path / "goldens")) == 2


def test_a_golden_that_a_parametrised_test_does_not_use_is_named(tmp_path):
    toy_run().save(tmp_path / "goldens" / "test_engine")
    (test_file := tmp_path / "test_it.py").write_text(SUITE)
    golden = Golden(test_file, [], "test_engine[plain]", is_inherited=False)
    with pytest.raises(AssertionError, match="test_engine is not used"):
        golden.check(toy_run(), "exact", {})
    assert "test_engine is not used" in golden.update(toy_run(), "exact", {})
