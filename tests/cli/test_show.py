"""`tenspan show`, and how commands end on bad input."""

import json
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import typer
from typer.testing import CliRunner

import tenspan as ts
from tenspan.cli import show as command
from tenspan.cli.app import app
from tenspan.cli.failures import bad_input_exits
from tests.support.file_samples import NARROW, NUMPY_DTYPES, noise, write_checkpoint


def show(*arguments):
    return CliRunner().invoke(app, ["show", *map(str, arguments)], catch_exceptions=False)


def table(result):
    return [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()]


def test_it_lists_names_shapes_dtypes_ranges_and_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_PIECE_ELEMENTS", 2)
    np.savez(
        tmp_path / "a.npz",
        mixed=np.array([[np.nan, -1.5, np.inf], [np.nan, np.nan, 2]], "float16"),
        ids=np.array([2**64 - 1, 3], "uint64"),
        nan=np.float32("nan"),
        empty=np.zeros((2, 0)),
        waves=np.array([3 + 4j, 1j, complex(np.inf, np.nan)]),
    )
    result = show(tmp_path / "a.npz")
    assert (result.exit_code, result.stderr) == (0, "")
    assert table(result) == [
        ["name", "shape", "dtype", "min", "max", "NaN", "inf"],
        ["mixed", "(2, 3)", "float16", "-1.5", "2", "3", "1"],
        ["ids", "(2,)", "uint64", "3", "18446744073709551615", "0", "0"],
        ["nan", "()", "float32", "-", "-", "1", "0"],
        ["empty", "(2, 0)", "float64", "-", "-", "0", "0"],
        ["waves", "(3,)", "complex128", "1", "5", "1", "0"],
    ]


@pytest.mark.parametrize("dtype", NUMPY_DTYPES + NARROW)
def test_the_range_is_right_for_every_dtype(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(command, "_PIECE_ELEMENTS", 7)
    np.save(tmp_path / "a.npy", array := noise((3, 7), dtype))
    exact = np.abs(array.astype(complex))
    (row,) = json.loads(show(tmp_path / "a.npy", "--dtype", dtype, "--json").stdout)["tensors"]
    assert (row["name"], row["shape"], row["dtype"]) == ("a", [3, 7], dtype)
    assert (row["min"], row["max"], row["nan_count"]) == (exact.min(), exact.max(), 0)


def test_a_name_prints_values_and_a_glob_chooses_rows(tmp_path):
    write_checkpoint(tmp_path)
    assert "total_size: 72" in show(tmp_path).stdout
    assert [row[0] for row in table(show(tmp_path, "[ac]"))] == ["name", "c", "a"]
    assert "[2., 2., 2.]" in show(tmp_path, "a").stdout
    result = show(tmp_path, "d")
    assert result.exit_code == 2
    assert "no tensor 'd'; it has ['c', 'b', 'a']" in result.stderr


def test_a_raw_dump_takes_its_type_and_shape_from_options(tmp_path):
    np.arange(6).astype(ml_dtypes.bfloat16).tofile(path := tmp_path / "kv.bin")
    row = table(show(path, "--dtype", "bfloat16", "--shape", "2,-1"))[1]
    assert row == ["kv", "(2, 3)", "bfloat16", "0", "5", "0", "0"]
    for options, cause in [
        ([], "--dtype"),
        (["--dtype", "bf15"], "no dtype 'bf15'"),
        (["--dtype", "int8", "--shape", "2,a"], "--shape takes"),
    ]:
        result = show(path, *options)
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr


def test_text_from_the_file_stays_text(tmp_path):
    long = "layer." * 40
    arrays = {name: np.ones(1) for name in ("[red]a[/red]", "\x1b[2J\nb", long)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", {"\x07": "\x1b]0;x"})
    printed = show(tmp_path / "a.safetensors").stdout
    assert all(line.isprintable() for line in printed.split("\n"))
    assert all(text in printed for text in ("[red]a[/red]", r"\x1b[2J\nb", long, r"\x07"))


def test_an_unreadable_tensor_fails_without_hiding_the_others(tmp_path):
    np.savez(tmp_path / "a.npz", untyped=np.ones(2, ml_dtypes.bfloat16), ids=np.arange(3))
    result = show(tmp_path / "a.npz")
    assert result.exit_code == 2
    assert [row[:4] for row in table(result)[1:]] == [
        ["untyped", "(2,)", "-", "-"],
        ["ids", "(3,)", "int64", "0"],
    ]
    assert re.search("'untyped'.*--dtype", result.stderr)


def test_a_bad_file_is_one_line_and_exit_code_2(tmp_path):
    (path := tmp_path / "a.safetensors").touch()
    arguments = [sys.executable, "-m", "tenspan", "show", path]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"error: {path}: it is empty; download or write it again\n"


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ts.FormatError("a\n\x1b[2Jb"), r"a\n\x1b[2Jb"),
        (FileNotFoundError(2, "No such file", "a.npy"), "a.npy: No such file"),
        (KeyError("no tensor 'x'"), "no tensor 'x'"),
        (ts.DeviceError("no GPU"), "no GPU"),
        (MemoryError(), "MemoryError"),
    ],
)
def test_bad_input_exits(capsys, error, line):
    with pytest.raises(typer.Exit) as raised, bad_input_exits():
        raise error
    assert (raised.value.exit_code, capsys.readouterr().err) == (2, f"error: {line}\n")


def test_a_bug_is_not_called_bad_input():
    with pytest.raises(AttributeError), bad_input_exits():
        raise AttributeError
