"""The commands and the fixture on a stored compact golden, which needs no torch."""

import json

import pytest
from typer.testing import CliRunner

from tenspan import testing as tt
from tenspan.cli.app import app
from tenspan.testing.fixture import Golden
from tests.support.browser import open_page
from tests.support.common import ROOT, run_python

SAMPLES = ROOT / "tests" / "data" / "calibrated"


@pytest.fixture
def weak(tmp_path):
    """A golden, a correct run without values, and all its outputs but one as flaky."""
    golden, run = (tt.Run.load(SAMPLES / name) for name in ("golden", "bf16"))
    bare = run.blank()
    for key in run:
        bare.add(key[0], run[key].tokens)
    bare.save(tmp_path / "bare")
    return golden, bare, [(request, 0) for request in range(1, 8)]


def verify(run, *options):
    return CliRunner().invoke(app, ["verify", str(SAMPLES / "golden"), str(run), *options])


@pytest.mark.parametrize(
    ("name", "code", "verdict"),
    [("bf16", 0, "pass"), ("lost_slot", 1, "fail"), ("rope_base", 1, "fail")],
)
def test_the_exit_code_and_the_json_give_the_verdict(name, code, verdict):
    done = verify(SAMPLES / name, "--policy", "bf16", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["verdict"], report["ok"]) == (code, verdict, not code)
    assert report["calibrated"]
    assert (report["noise_ratio"] < 1.5) == (verdict == "pass")


def test_an_inconclusive_check_exits_with_3(weak, tmp_path):
    flaky = ",".join(f"{request}:{beam}" for request, beam in weak[2])
    done = verify(tmp_path / "bare", "--policy", "bf16", "--flaky", flaky)
    assert done.exit_code == 3
    assert done.stdout.startswith("INCONCLUSIVE under bf16\n")


def test_the_fixture_passes_only_a_pass(weak, tmp_path):
    golden, bare, flaky = weak
    own = Golden(tmp_path / "test_engine.py", [], "test_engine", False)
    golden.save(own.folder)
    assert own.check(tt.Run.load(SAMPLES / "bf16"), "bf16", {}).calibrated
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        own.check(bare, "bf16", {"flaky": flaky})


def test_verifying_a_compact_golden_needs_no_torch():
    code = f"""
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        from tenspan import testing as tt
        golden, run = (tt.Run.load(f"{SAMPLES}/{{name}}") for name in ("golden", "bf16"))
        report = tt.verify(golden, run, "bf16")
        print(report.verdict, report.calibrated, "<html" in report.to_html())
    """
    assert run_python(code) == "pass True True"


def test_the_stored_golden_saves_to_the_same_bytes(tmp_path):
    tt.Run.load(SAMPLES / "golden").save(tmp_path)
    saved, stored = (folder / "run.safetensors" for folder in (tmp_path, SAMPLES / "golden"))
    assert saved.read_bytes() == stored.read_bytes()


@pytest.mark.heavy
def test_the_page_leads_with_the_noise_ratio_and_colours_steps_by_it(tmp_path):
    verify(SAMPLES / "rope_base", "--policy", "bf16", "--html", str(tmp_path / "page.html"))
    page = open_page(tmp_path / "page.html")
    assert "11 times bfloat16's own rounding" in page.dom.find("p").text
    steps = page.dom.find_all(css_class="step")
    assert any("times the noise" in cell.attributes["title"] for cell in steps)
    assert {"shade3", "shade4"} <= {cell.attributes["class"].split()[2] for cell in steps}
