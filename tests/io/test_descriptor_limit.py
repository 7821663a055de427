"""Running out of file descriptors is reported as that, wherever it happens."""

import contextlib
import errno
import gc
import json
import os
import resource

import numpy as np
import pytest
from typer.testing import CliRunner

import tenspan as ts
from tenspan.cli.app import app
from tenspan.testing import Run
from tests.support.common import ROOT, run_python

GOLDEN = ROOT / "tests/data/goldens/fp32"
VALUES = np.arange(4.0)


@contextlib.contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + count + 1, limits[1]))
    taken = []
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.npy", "a.bin"):
        ts.save(name, VALUES)
    for name in ("a.npz", "a.safetensors"):
        ts.save(name, {"x": VALUES})
    os.mkdir("model")
    shards = {f"w{i}": f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)}
    for name, shard in shards.items():
        ts.save(f"model/{shard}", {name: VALUES})
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


CALLS = {
    "load npy": lambda: ts.load("a.npy"),
    "map npy": lambda: ts.load("a.npy", mmap=True),
    "load raw": lambda: ts.load("a.bin", dtype="float64"),
    "load npz": lambda: dict(ts.load("a.npz")),
    "load safetensors": lambda: dict(ts.load("a.safetensors")),
    "map safetensors": lambda: dict(ts.load("a.safetensors", mmap=True)),
    "load checkpoint": lambda: dict(ts.load("model")),
    "save npy": lambda: ts.save("a.npy", VALUES),
    "save raw": lambda: ts.save("a.bin", VALUES),
    "save npz": lambda: ts.save("a.npz", {"x": VALUES}),
    "save safetensors": lambda: ts.save("a.safetensors", {"x": VALUES}),
    "load and save a run": lambda: Run.load(GOLDEN).save("run"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_reader_and_writer_names_the_cause(files, call):
    call()
    gc.collect()
    failures = []
    for count in range(40):
        with spare_descriptors(count):
            try:
                call()
                break
            except OSError as error:
                failures.append((error.errno, "/proc/" in str(error)))
    else:
        pytest.fail("it never succeeded")
    assert set(failures) == {(errno.EMFILE, False)}


def test_the_first_npz_of_a_process_is_not_called_damaged(files):
    """`zipfile` imports a codec when it first reads a name."""
    code = """
        import os, resource, tenspan as ts, tenspan.io.formats
        free = os.open(os.devnull, os.O_RDONLY)
        os.close(free)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free + 1, free + 1))
        try:
            print(list(ts.load("a.npz")))
        except OSError as error:
            print(error.strerror)
    """
    assert run_python(code) in ("['x']", os.strerror(errno.EMFILE))


def test_a_command_names_the_file_and_the_remedy(files):
    CliRunner().invoke(app, ["show", "model"])
    gc.collect()
    with spare_descriptors(4):
        result = CliRunner().invoke(app, ["show", "model"])
    assert result.exit_code == 2
    assert ".safetensors: Too many open files; raise the limit with `ulimit -n`" in result.stderr
