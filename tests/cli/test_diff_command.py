"""`tenspan diff` and its page, on real activations of distilgpt2."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import tenspan as ts
from tenspan.cli.app import app
from tenspan.testing import diff
from tests.support.browser import open_page
from tests.support.common import ROOT

DUMPS = ROOT / "tests/data/dumps"
EXPECTED, CORRECT, FAULTY = (
    DUMPS / f"{name}.safetensors" for name in ("float32", "bfloat16", "bfloat16_missing_bias")
)
LAYERS = [*(f"h.{n}{part}" for n in range(6) for part in (".attn", ".mlp", "")), "ln_f"]
MARKUP = '"><script>document.title="x"</script><img src=x>{{7*7}}[/b][red]\x1b[31m\u202e\n'
ESCAPED = MARKUP[:-7] + r"\x1b[31m\u202e\n"


def run(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def awkward(tmp_path):
    """Two dumps with markup in their names, and every kind of failure."""
    ones = np.ones((300, 4), np.float32)
    expected = {MARKUP: ones, "nan": ones[:2], "zero": 0 * ones, "shape": ones, f"a{MARKUP}": ones}
    actual = {
        MARKUP: ones.copy(),
        "nan": ones[:2] * [[1], [np.nan]],
        "zero": ones,
        "shape": ones[1:],
    }
    actual[MARKUP][299] = 3
    paths = tmp_path / "<b>e.safetensors", tmp_path / "a.safetensors"
    ts.save(paths[0], expected)
    ts.save(paths[1], actual)
    return paths


def test_a_correct_run_exits_0():
    done = run(EXPECTED, CORRECT)
    assert (done.exit_code, done.stdout.splitlines()[0]) == (0, "PASS: all 19 tensors match")


def test_the_report_leads_with_the_first_bad_tensor_and_is_plain_when_piped():
    command = [sys.executable, "-m", "tenspan", "diff", EXPECTED, FAULTY]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("FAIL: the first bad tensor is h.3.mlp;")
    assert "missing bias" in done.stdout
    assert done.stdout == f"{diff(EXPECTED, FAULTY)}\n"
    rows = re.compile(r"^(?:  ok|. FAIL|  \?) +(\S+)", re.MULTILINE)
    assert rows.findall(done.stdout) == ["h.2", "h.3.attn", "h.3.mlp", "h.3", "h.4.attn"]
    assert rows.findall(run(EXPECTED, FAULTY, "--all").stdout) == LAYERS
    assert re.findall(r"^> FAIL (\S+)", done.stdout, re.MULTILINE) == ["h.3.mlp"]


def test_a_terminal_gets_progress_and_colour_but_no_control_from_a_name(awkward):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tenspan", "diff", *awkward, "--only", '"*']
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "NO_COLOR": ""}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    progress, _, report = shown.decode().partition("\x1b[1;31mFAIL: the first bad tensor is ")
    assert process.returncode == 1
    assert "0/1" in progress
    assert ESCAPED in progress
    assert report.startswith(ESCAPED)
    assert "\u202e" not in progress + report


def test_json_is_strict_and_keeps_names_as_they_are(awkward):
    done = run(*awkward, "--json")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.exit_code, report["ok"], report["first_bad"]) == (1, False, MARKUP)
    assert [tensor["rel_l2"] for tensor in report["tensors"]][2:] == [None, None, None]
    assert report["tensors"][0]["worst_row"] == 2
    assert report["tensors"][0]["limits"]["worst_row"] == 8 * 128 * 2**-23
    assert report["tensors"][1]["nan_count"] == 4


@pytest.mark.parametrize(
    ("options", "first_bad"),
    [
        (["--baseline", CORRECT], "h.3.mlp"),
        (["--exclude", "h.[345]*", "--exclude", "ln_f"], None),
        (["--atol", "1e-5"], "h.0.attn"),
        (["--atol", "100", "--rtol", "0.1"], None),
        (["--only", "h.0*", "--only", "h.1"], None),
        (["--map", "h.0=h.1", "--map", "h.1=h.0"], "h.0"),
    ],
)
def test_each_option_reaches_the_verdict(options, first_bad):
    done = run(EXPECTED, FAULTY, "--json", *options)
    assert (done.exit_code, json.loads(done.stdout)["first_bad"]) == (bool(first_bad), first_bad)


@pytest.mark.parametrize("options", [["--precision", "float16"], ["--slack", "0.1"]])
def test_a_correct_run_beyond_the_limits_exits_3_and_gives_the_replay_command(options):
    done = run(EXPECTED, CORRECT, *options)
    assert done.exit_code == 3
    assert done.stdout.startswith("INCONCLUSIVE: the suspect is ")
    assert f"tenspan replay MODEL {CORRECT} --prompt TEXT" in done.stdout


def test_a_name_that_the_terminal_cannot_encode_is_not_bad_input(tmp_path):
    ts.save(path := str(tmp_path / "a.npz"), {"层": np.ones(2)})
    for command in (["diff", path, path], ["show", path]):
        done = CliRunner(charset="latin-1").invoke(app, command, catch_exceptions=False)
        assert done.exit_code == 0
        assert r"\u5c42" in done.stdout


def test_raw_dumps(tmp_path):
    np.arange(6, dtype="f2").tofile(raw := tmp_path / "a.bin")
    np.save(typed := tmp_path / "e.npy", np.arange(6.0).reshape(2, 3))
    assert run(typed, raw, "--dtype", "float16", "--shape", "2,-1").exit_code == 0


def test_bad_input_exits_2_with_one_line_and_leaves_files_alone(tmp_path):
    (cut := tmp_path / "cut.safetensors").write_bytes(CORRECT.read_bytes()[:-9])
    (page := tmp_path / "old.html").write_text("old")
    for arguments, cause in [
        ([tmp_path / "absent.npy"], "absent.npy: No such file"),
        ([cut, "--html", page], "cut.safetensors: it is truncated"),
        ([cut, "--html", cut], "would overwrite"),
        ([CORRECT, "--html", tmp_path / "no/page.html"], "page.html: No such file"),
        ([CORRECT, "--precision", "bf17"], "no dtype 'bf17'"),
        ([CORRECT, "--atol", "nan"], "atol is nan"),
        ([CORRECT, "--map", "a"], "map rule"),
    ]:
        done = run(EXPECTED, *arguments)
        assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert cause in done.stderr
    assert page.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [cut, page]


@pytest.mark.heavy
def test_the_page_in_a_browser(tmp_path):
    assert run(EXPECTED, FAULTY, "--html", tmp_path / "diff.html").exit_code == 1
    page = open_page(tmp_path / "diff.html")
    assert page.console == []
    assert "h.3.mlp" in page.dom.find("h1").text
    assert "missing bias" in page.dom.find(id="first-bad").text
    assert len(page.dom.find(id="growth").find_all("circle")) == len(LAYERS)

    heat_map = page.dom.find(id="heat-map")
    assert [label.text for label in heat_map.find_all("code")] == ["token", *LAYERS]
    expected, actual = ts.load(EXPECTED), ts.load(FAULTY)
    for name, strip in zip(LAYERS, heat_map.find_all(css_class="strip"), strict=True):
        e, a = (side[name].to_numpy()[0].astype("f8") for side in (expected, actual))
        is_over = np.linalg.norm(a - e, axis=1) / np.linalg.norm(e, axis=1) > 8 * 2**-7
        is_hot = []
        for cell in strip.find_all("span"):
            tokens = round(float(cell.attributes["style"][len("width:") : -1]) * 8 / 100)
            is_hot += [cell.attributes["class"] >= "s4"] * tokens
        assert is_hot == is_over.tolist()


@pytest.mark.heavy
@pytest.mark.parametrize("options", [[], ["--atol", "1"]])
def test_names_stay_text_in_the_page(awkward, tmp_path, options):
    run(*awkward, "--html", tmp_path / "diff.html", *options)
    page = open_page(tmp_path / "diff.html")
    assert page.console == []
    assert not [found for tag in ("script", "img", "b") for found in page.dom.find_all(tag)]
    assert ESCAPED in page.dom.find("h1").text
    assert page.dom.find(id="tensors").find("code").text == ESCAPED
    long, with_nan, _ = (strip.find_all("span") for strip in page.dom.find_all(css_class="strip"))
    assert long[-1].attributes["title"] == "tokens 298 to 299: up to 200%"
    assert [cell.attributes["class"] for cell in with_nan] == ["s0", "s7"]


def test_other_dumps_in_a_folder_are_not_passed_over_in_silence(tmp_path):
    (folder := tmp_path / "steps").mkdir()
    for path in (folder / "model.safetensors", actual := tmp_path / "actual.safetensors"):
        ts.save(path, {"a": np.ones(2)})
    assert "note:" not in run(folder, actual).output
    ts.save(folder / "step2.safetensors", {"a": np.zeros(2)})
    assert "and not step2.safetensors" in run(folder, actual).output
