"""Helpers that several test files share."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    """CI installs everything, so there a skip would hide a test that never ran."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed")


def needs(module):
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        missing(module)
    return importlib.import_module(module)


def needs_program(name):
    return shutil.which(name) or missing(name)


def run_python(code, timeout=120, **environment):
    """What `code` prints in a new process, which must exit cleanly."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | environment,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def assert_refused(error, call, *arguments, **options):
    """Unlike `pytest.raises`, it keeps no traceback, which would hold the arguments."""
    try:
        call(*arguments, **options)
    except error:
        return
    raise AssertionError(f"{call} did not raise {error}")
