"""The wheel and the sdist hold what they should, and nothing else."""

import re
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from tests.support.common import ROOT

SHIPPED = {".py", ".pyi", ".typed", ".cu", ".cuh", ".html", ".txt"}
NEEDED_TO_BUILD = ["src", "tools", "CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE"]


def output(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(*paths):
    return set(output("git", "ls-files", *paths).splitlines())


def test_the_wheel_has_each_module_stub_kernel_and_template(wheel):
    sources = [Path(name).relative_to("src") for name in tracked("src")]
    compiled = sysconfig.get_config_var("EXT_SUFFIX")
    expected = {str(path) for path in sources if path.suffix in SHIPPED}
    expected |= {str(path.with_suffix(compiled)) for path in sources if path.suffix == ".pyx"}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_the_wheel_holds_no_path_of_the_machine_that_built_it(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if bytes(ROOT) in archive.read(name)] == []


def test_the_wheel_needs_only_libraries_that_every_linux_has(wheel):
    verdict = " ".join(output(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert re.search('consistent with the following platform tag: "manylinux_', verdict), verdict


def test_the_sdist_has_the_sources_and_the_manual(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == {"PKG-INFO", *tracked(*NEEDED_TO_BUILD, "docs", "CHANGELOG.md")}
    assert sdist.stat().st_size < 1 << 20


def test_an_index_would_accept_the_metadata(wheel, sdist):
    verdict = output(sys.executable, "-m", "twine", "--no-color", "check", "--strict", wheel, sdist)
    assert verdict.count("PASSED") == 2
