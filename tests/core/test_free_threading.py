"""tenspan needs the GIL, and says so where a free-threaded Python was told to keep it off."""

import sysconfig

import pytest

from tests.support.common import run_python

IMPORT = """
try:
    import tenspan
except ImportError as error:
    print(error)
"""


def test_importing_without_the_gil_is_refused():
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        printed = run_python(IMPORT, PYTHON_GIL="0")
    else:
        turned_off = """
import sys, types
flags = {name: getattr(sys.flags, name) for name in dir(sys.flags) if not name.startswith("_")}
sys.flags = types.SimpleNamespace(**flags | {"gil": 0})
"""
        printed = run_python(turned_off + IMPORT)
    assert "tenspan needs the GIL" in printed
    assert "start Python without that setting" in printed


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="the GIL is always on")
def test_importing_turns_the_gil_on():
    assert run_python("import sys, tenspan; print(sys._is_gil_enabled())") == "True"
