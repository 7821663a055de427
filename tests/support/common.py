"""Helpers that several test files share."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import threading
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


def smallest_stack():
    """The fewest bytes that this Python allows a thread's stack: 32 KiB in 3.11, 52 KiB in 3.15."""
    for size in range(32 << 10, 1 << 20, 4 << 10):
        with contextlib.suppress(ValueError):
            threading.stack_size(threading.stack_size(size))
            return size
    raise AssertionError("Python refuses every stack below 1 MiB")


def assert_refused(error, call, *arguments, **options):
    """Unlike `pytest.raises`, it keeps no traceback, which would hold the arguments."""
    try:
        call(*arguments, **options)
    except error:
        return
    raise AssertionError(f"{call} did not raise {error}")
