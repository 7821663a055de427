"""import-linter reads only Python, so the compiled modules' imports are checked here."""

import re
import tomllib

import pytest

from tests.support.common import ROOT

PACKAGE = ROOT / "src" / "tenspan"
IMPORT = re.compile(r"^\s*(?:from|c?import) tenspan(?:\.| c?import )(\w+)", re.MULTILINE)


@pytest.fixture(scope="module")
def depths():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    contract = settings["tool"]["importlinter"]["contracts"][0]
    layers = enumerate(contract["layers"])
    return {name: depth for depth, layer in layers for name in re.findall(r"\w+", layer)}


def test_imports_point_down_in_every_kind_of_module(depths):
    sources = [path for suffix in ("py", "pyx", "pxd") for path in PACKAGE.rglob(f"*.{suffix}")]
    imports = [
        (path.relative_to(PACKAGE), imported)
        for path in sources
        for imported in IMPORT.findall(path.read_text("utf-8"))
    ]
    assert any(path.suffix == ".pyx" for path, _ in imports)
    upward = [
        f"{path} imports {imported}"
        for path, imported in imports
        if depths.get(imported, len(depths)) < depths.get(path.parts[0].partition(".")[0], 0)
    ]
    assert upward == []
