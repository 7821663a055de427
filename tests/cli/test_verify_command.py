"""`tenspan verify`, and its page."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from tenspan import testing as tt
from tenspan.cli.app import app
from tests.support.browser import open_page
from tests.support.common import run_python
from tests.support.runs import GOLDENS, edited, put, sample, toy_run

FP32, BF16, BUG = (GOLDENS / name for name in ("fp32", "bf16", "bug_position_decode"))


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(("run", "code"), [(BF16, 0), (BUG, 1)])
def test_it_prints_the_report_and_exits_by_the_verdict(run, code, tmp_path):
    report = tt.verify(sample("fp32"), tt.Run.load(run), "bf16")
    done = verify(FP32, run, "--policy", "bf16")
    assert (done.exit_code, done.stdout) == (code, f"{report}\n")
    done = verify(FP32, run, "--policy", "bf16", "--json", "--html", tmp_path / "page.html")
    assert (done.exit_code, json.loads(done.stdout)) == (code, report.to_dict())
    assert (tmp_path / "page.html").read_text() == report.to_html()


@pytest.mark.parametrize(
    ("run", "options", "code"),
    [
        ("fp16_bug_kv_slot", "--policy fp16", 1),
        ("fp16_bug_kv_slot", "--policy fp16 --flaky 5:0", 0),
        ("fp16_bug_kv_slot", "--policy fp16 --flaky 1 --flaky 5", 0),
        ("bf16", "--policy bf16 --limit margin=0.01", 1),
        ("batched", "--fields log_probs,logits", 0),
        ("batched", "--fields log_probs", 1),
        ("batched", "--sequences 2", 1),
        ("batched", "--vocab-size 320", 0),
    ],
)
def test_options_reach_verify(run, options, code):
    assert verify(FP32, GOLDENS / run, *options.split()).exit_code == code


def test_a_name_that_the_terminal_cannot_show_keeps_the_verdict(tmp_path):
    for token in (1, 2):
        run = tt.Run({"café": [1]})
        run.add("café", [token])
        run.save(tmp_path / str(token))
    arguments = ["verify", str(tmp_path / "1"), str(tmp_path / "2")]
    result = CliRunner(charset="ascii").invoke(app, arguments)
    assert result.exit_code == 1
    assert r"request 'caf\xe9', step 0" in result.output


def test_a_trtllm_golden_against_a_folder():
    files = ["--inputs", FP32 / "input_tokens.npy", "--pad-id", 319, "--end-id", 319]
    assert verify(FP32 / "output_tokens.npy", GOLDENS / "batched", *files).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere", BF16], "nowhere: No such file"),
        ([FP32, GOLDENS], "holds no run"),
        ([FP32, FP32 / "meta.json"], "neither"),
        (["later", BF16], "upgrade tenspan"),
        ([FP32 / "output_tokens.npy", BF16], "--inputs"),
        ([FP32, BF16, "--policy", "int4"], "choose from"),
        ([FP32, BF16, "--limit", "margin"], "NAME=X"),
        ([FP32, BF16, "--limit", "margin=1"], "exact has no limit"),
        ([FP32, BF16, "--fields", "scores"], "no field"),
        ([FP32, BF16, "--flaky", "9:0"], "REQUEST:BEAM"),
        ([FP32, BF16, "--vocab-size", "999"], "only 320"),
        ([FP32, BF16, "--html", "nowhere/page.html"], "nowhere/page.html"),
        ([FP32, GOLDENS / "sampled"], "--score"),
    ],
)
def test_bad_input_exits_2_with_its_cause(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(GOLDENS / "fp16", "later")
    (tmp_path / "later" / "meta.json").write_text('{"format": 2}')
    done = verify(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.parametrize("name", ["output_tokens.npy", "log_probs.npy", "meta.json"])
def test_the_page_replaces_no_file_of_a_run(name, tmp_path):
    golden = shutil.copytree(FP32, tmp_path / "golden")
    done = verify(golden, BF16, "--html", golden / name)
    assert (done.exit_code, done.stdout) == (2, "")
    assert "would overwrite" in done.stderr
    assert (golden / name).read_bytes() == (FP32 / name).read_bytes()


def test_without_the_extra_recording_names_it(tmp_path):
    code = f"""
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        from typer.testing import CliRunner
        from tenspan.cli.app import app
        done = CliRunner().invoke(app, ["record", "m", "{tmp_path}/out", "--score", "{BF16}"])
        print(done.exit_code, done.stderr)
    """
    assert run_python(code) == "2 error: this needs torch: pip install 'tenspan[hf]'"


@pytest.mark.heavy
def test_the_page_shows_every_step_and_keeps_text_as_text(tmp_path):
    attack = '"><script>console.log(1)</script><img src=x>'
    golden = toy_run({attack: [3, 1], "plain": [4, 2]})
    run = edited(golden, put("tokens", 5, 48), at=attack, keep=["log_probs"])
    report = tt.verify(golden, run, "bf16", tokenizer=lambda ids: f"{ids[0]}{attack}\u202e")
    (tmp_path / "page.html").write_text(report.to_html())

    page = open_page(tmp_path / "page.html")
    assert not page.dom.find_all("script") + page.dom.find_all("img") + page.console
    assert page.dom.find("h1").text == "FAIL under bf16: 1 token"
    bad, good = page.dom.find_all("section")
    assert attack in bad.find("h3").text
    shown = [cell.text for cell in good.find_all(css_class="step")]
    assert shown == [f"{token}{attack}\\u202e" for token in golden["plain"].tokens]
    styles = [cell.attributes["class"].split()[2] for cell in bad.find_all(css_class="step")]
    assert styles == ["shade0"] * 5 + ["shade4", "unseen", "unseen"]
    assert bad.find("del").text.startswith(str(golden[attack].tokens[5]))
    assert page.screenshot.stat().st_size > 0


def test_a_path_against_itself_gets_a_note(tmp_path):
    (tmp_path / "link").symlink_to(FP32)
    assert "the run itself" in verify(FP32, tmp_path / "link").stdout
    done = verify(FP32, FP32, "--json")
    assert (json.loads(done.stdout)["ok"], "the run itself" in done.stderr) == (True, True)
    assert "itself" not in verify(FP32, GOLDENS / "batched").output
