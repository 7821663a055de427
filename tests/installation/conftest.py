"""Builds the archives, and installs tenspan as its users do. `make check-dist` runs this folder."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.common import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
# Builds from source use it, so that another Python can be tried.
BUILDING_PYTHON = os.environ.get("TRY_PYTHON") or sys.executable


def lowest(requirements):
    return [requirement.replace(">=", "==") for requirement in requirements]


class Environment:
    """A new virtual environment, whose programs run outside the checkout."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        self.python = folder / "venv/bin/python"

    def install(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", *arguments)
        return self

    def run(self, *command, code=0):
        variables = os.environ | {"TENSPAN_CACHE_DIR": str(self.folder / "cache")}
        variables["PATH"] = f"{self.python.parent}:{os.environ['PATH']}"
        variables.pop("PYTHONPATH", None)
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr


def build(kind, folder):
    """Without isolation, the wheel reuses the objects that `make` has compiled."""
    command = [sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "--outdir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    (archive,) = folder.iterdir()
    return archive


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build("wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    return build("sdist", tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="session")
def from_wheel(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("from_wheel")).install(wheel)


@pytest.fixture(scope="session")
def from_wheel_on_lowest(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("from_wheel_on_lowest"))
    return environment.install(wheel, *lowest(PROJECT["project"]["dependencies"]))


@pytest.fixture(scope="session")
def from_sdist(sdist, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("from_sdist"), BUILDING_PYTHON).install(sdist)


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("from_git"), BUILDING_PYTHON)
    return environment.install(f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="session")
def built_by_lowest(sdist, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("built_by_lowest"))
    environment.install(*lowest(PROJECT["build-system"]["requires"]), "cmake==3.26.*", "ninja")
    return environment.install("--no-build-isolation", sdist)


@pytest.fixture
def empty_environment(tmp_path):
    return Environment(tmp_path)


SLOW_ROUTES = ["from_sdist", "from_git", "built_by_lowest"]  # each compiles everything


@pytest.fixture(
    scope="session",
    params=[
        "from_wheel",
        "from_wheel_on_lowest",
        *[pytest.param(route, marks=pytest.mark.heavy) for route in SLOW_ROUTES],
    ],
)
def installed(request):
    """tenspan and its declared dependencies alone, by each route."""
    return request.getfixturevalue(request.param)
