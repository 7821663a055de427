"""import-linter reads only Python, so the compiled modules' imports are checked here."""

import graphlib
import re
import tomllib
from collections import defaultdict

import pytest

from tests.support.common import ROOT

PACKAGE = ROOT / "src" / "tenspan"
IMPORT = re.compile(r"^\s*from (tenspan[\w.]*) c?import (\([^)]*|.*)", re.MULTILINE)


@pytest.fixture(scope="module")
def imports():
    """Each importing module and imported name, as the parts of their dotted paths."""
    sources = [path for suffix in ("py", "pyx", "pxd") for path in PACKAGE.rglob(f"*.{suffix}")]
    found = {
        (path.relative_to(PACKAGE.parent).with_suffix("").parts, (*module.split("."), name))
        for path in sources
        for module, names in IMPORT.findall(path.read_text("utf-8"))
        for name in re.findall(r"(?:^|[(,])\s*(\w+)", names)
    }
    assert (("tenspan", "_core", "handle"), ("tenspan", "_core", "indexing")) in found
    return found


def test_imports_point_down_in_every_kind_of_module(imports):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = enumerate(settings["tool"]["importlinter"]["contracts"][0]["layers"])
    depths = {name: depth for depth, layer in layers for name in re.findall(r"\w+", layer)}
    upward = [
        (importer, imported)
        for importer, imported in imports
        if depths.get(imported[1], len(depths)) < depths.get(importer[1], 0)
    ]
    assert upward == []


def test_no_package_has_a_circle_of_imports(imports):
    siblings = defaultdict(set)
    for importer, imported in imports:
        for depth, (one, other) in enumerate(zip(importer, imported, strict=False), 1):
            if one != other:
                siblings[importer[:depth]].add(imported[:depth])
                break
    order = list(graphlib.TopologicalSorter(siblings).static_order())  # a circle raises
    assert order.index(("tenspan", "_core", "storage")) < order.index(
        ("tenspan", "_core", "handle")
    )
