"""Sphinx's settings, for `make docs`."""

import subprocess
import sys

import tenspan

project = "tenspan"
release = tenspan.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
nitpicky = True
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
smartquotes = False  # they would turn --flag into a dash

default_role = "literal"  # docstrings mark code with single backticks
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_mock_imports = ["pytest"]
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # compiled functions have none, and most others take any array


def write_commands(app, page, source):
    if page == "commands":
        typer = [
            sys.executable,
            "-m",
            "typer",
            "tenspan.cli.app",
            "utils",
            "docs",
            "--name=tenspan",
        ]
        written = subprocess.run(typer, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
        source[0] += written[written.index("\n## ") :]


def setup(app):
    app.connect("source-read", write_commands)
