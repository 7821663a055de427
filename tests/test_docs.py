"""Runs the Python blocks of each page in order. A comment before a block can mark it."""

import re

import pytest
from support import ROOT, needs

BLOCK = re.compile(r"(?:^<!-- (gpu|heavy) -->\n)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def cases():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = BLOCK.findall(page.read_text("utf-8"))
        for mark in sorted({mark for mark, _ in blocks}):
            code = [code for marked, code in blocks if marked in ("", mark)]
            marks = [getattr(pytest.mark, mark)] if mark else []
            yield pytest.param(page, mark, code, marks=marks, id=f"{page.stem}-{mark or 'plain'}")


@pytest.mark.parametrize(("page", "mark", "blocks"), list(cases()))
def test_the_examples_on_a_page_run(page, mark, blocks, tmp_path, monkeypatch):
    if mark == "heavy":
        needs("transformers")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in blocks:
        exec(compile(code, str(page), "exec"), names)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
