"""Runs the `python` and `console` blocks of each page in order. A comment can mark a block.

In a `console` block, the lines after a command must be among those that it prints.
"""

import re
import shlex

import pytest
from typer.testing import CliRunner

import tenspan as ts
from tenspan import testing as tt
from tenspan.cli.app import app
from tests.support import public_interface as interface
from tests.support.common import ROOT, needs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:^<!-- (gpu|heavy) -->\n)?^```(python|console)\n(.*?)^```", re.M | re.S)


def cases():
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text("utf-8"))
        for mark in sorted({mark for mark, _, _ in blocks}):
            chosen = [block for marked, *block in blocks if marked in ("", mark)]
            marks = [getattr(pytest.mark, mark)] if mark else []
            yield pytest.param(page, mark, chosen, marks=marks, id=f"{page.stem}-{mark or 'plain'}")


def run_commands(text):
    before, *examples = re.split(r"^\$ ", text, flags=re.M)
    assert not before
    for example in examples:
        command, *shown = example.splitlines()
        program, *arguments = shlex.split(command, comments=True)
        assert program == "tenspan"
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        verdict = "".join(shown).partition(" ")[0].rstrip(":")
        assert done.exit_code == {"FAIL": 1, "INCONCLUSIVE": 3}.get(verdict, 0), done.output
        printed = iter(done.stdout.splitlines())
        for line in shown:
            assert line.strip() == "..." or line in printed, f"{line!r} is not in\n{done.stdout}"


@pytest.mark.parametrize(("page", "mark", "blocks"), list(cases()))
def test_the_examples_on_a_page_run(page, mark, blocks, tmp_path, monkeypatch):
    if mark == "heavy":
        needs("transformers")
    monkeypatch.chdir(tmp_path)
    for folder in ("tests", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    names = {"__name__": "__main__"}
    for language, text in blocks:
        if language == "python":
            exec(compile(text, str(page), "exec"), names)
        else:
            run_commands(text)


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_pages_use_only_public_names():
    for page in PAGES:
        for module, name in re.findall(r"\b(ts|tt)\.(\w+)", page.read_text("utf-8")):
            assert name in dir(ts if module == "ts" else tt), f"{page.name} has {module}.{name}"


def test_the_files_that_contributors_are_sent_to_exist():
    text = (ROOT / "docs/contributing.md").read_text("utf-8")
    paths = re.findall(r"`([\w./]+(?:\.(?:py[xi]?|cuh?|[ch]|toml|txt|rst|md)|/))`", text)
    assert paths
    assert not [
        p for p in paths if not ((ROOT / p).exists() or (ROOT / "src/tenspan" / p).exists())
    ]


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api*.rst"))
    documented = set(re.findall(r"^\.\. auto\w+:: (?:\w+\.)*(\w+)", text, re.M))
    for name in [*ts.__all__, *tt.__all__]:
        is_dtype = isinstance(getattr(ts, name, None), ts.DType)
        assert f"`{name}`" in text if is_dtype else name in documented, name
    commands = (ROOT / "docs/commands.md").read_text("utf-8")
    assert not [name for name in interface.environment_variables() if f"`{name}`" not in commands]
