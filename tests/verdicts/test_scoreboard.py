"""The scoreboard's plan, its rules and its counts."""

import json

import pytest

pytest.importorskip("transformers")
pytest.importorskip("gguf")
pytest.importorskip("onnx")

from benchmarks.verdicts import peers
from benchmarks.verdicts.__main__ import main
from benchmarks.verdicts.cases import CORRECT, FAULTY, Case, cases_of
from benchmarks.verdicts.causes import Cause, cause_in
from benchmarks.verdicts.judge import CALIBRATED, EXACT, RULES, Outcome, most_common
from benchmarks.verdicts.models import MODELS, SETS
from benchmarks.verdicts.prompts import prompt_set
from benchmarks.verdicts.store import Store
from benchmarks.verdicts.tables import markdown, tables
from tenspan.testing import Run

pytestmark = pytest.mark.heavy


def ranked(*rankings):
    """A greedy run of one request, whose steps rank the tokens in these orders."""
    run = Run([[0]])
    steps = [{token: -1.0 - place for place, token in enumerate(order)} for order in rankings]
    run.add(0, [order[0] for order in rankings], top_log_probs=steps)
    return run


@pytest.mark.parametrize(
    ("steps", "exact", "top_five"),
    [
        ([[1, 2, 3, 4, 5, 6], [1, 9, 8, 7, 6, 5]], True, True),
        ([[1, 2, 3, 4, 5, 6], [5, 2, 3, 4, 1, 6]], False, True),
        ([[1, 2, 3, 4, 5, 6], [6, 1, 2, 3, 4, 5]], False, False),
        ([[1, 2, 3, 4, 5, 6], [2, 3, 4, 5, 6, 1]], False, False),
        ([[2, 1, 3, 4, 5, 6], [9, 8, 7, 6, 5, 4]], False, True),
    ],
    ids=["same", "both fifth", "run's is sixth", "reference's is sixth", "after the first"],
)
def test_the_peers_rules(steps, exact, top_five):
    golden, run = ranked([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]), ranked(*steps)
    assert (peers.exact(golden, run), peers.top_five(golden, run)) == (exact, top_five)


def test_a_list_of_guesses_earns_only_its_first():
    assert cause_in("A penalty, or else a temperature") == Cause.PENALTY
    assert cause_in("something else") is None


def test_causes_of_one_kind_are_counted_together():
    causes = ["a penalty", "wrong from position 48", "wrong from position 49"]
    assert most_common(causes) == "wrong from position 48"


def test_the_tables_count_each_kind_of_outcome():
    engines = {engine.name: engine for engine in CORRECT + FAULTY}

    def outcome(engine, verdict, ratio=1.0, blind_to=(), cause=None):
        verdicts = dict.fromkeys(RULES, "fail") | {CALIBRATED: verdict}
        return Outcome(
            Case(MODELS["tiny-llama"], engines[engine]), verdicts, ratio, blind_to, cause
        )

    found = tables(
        [
            outcome("torch-eager", "pass", 0.8),
            outcome("torch-eager", "fail", 1.7),
            outcome("torch-sdpa", "inconclusive"),
            outcome("lost-slot", "fail", cause="wrong in decode steps only"),
            outcome("stale-slot", "fail", cause="wrong at every step"),
            outcome("temperature", "pass", blind_to=("a temperature of 1.05",)),
            outcome("scaled-layer", "inconclusive", blind_to=("4-bit weights",)),
        ]
    )
    assert found["By model"][-1] == {
        "model": "all",
        "correct runs": 3,
        "correct: failed": 1,
        "correct: inconclusive": 1,
        "faulty runs": 4,
        "faulty: failed": 2,
        "faulty: inconclusive": 1,
        "failed or named in blind_to": 3,
        "failed with the right cause": 1,
    }
    assert [row["miss"] for row in found["Misses"]] == [
        "false alarm",
        "inconclusive",
        "wrong cause",
        "not failed, but named",
        "not failed",
    ]
    text = markdown("Title", found)
    assert f"| {EXACT} | 3 | 3 | 0 | 4 | 4 | 0 |" in text
    assert "| torch-eager | bf16 | 2 | 0.80 to 1.70 | 1 | 0 |" in text


def test_the_blind_set_has_enough_correct_runs_and_every_fault():
    cases = [case for model in SETS["blind"] for case in cases_of(model)]
    correct = [case for case in cases if case.engine in CORRECT]
    assert len(correct) >= 110
    assert sum(bool(case.model.repository) for case in correct) >= 60
    assert {case.engine for case in cases} >= set(FAULTY)
    assert len({case.name for case in cases}) == len(cases)


def test_prompts_are_seeded_and_half_of_them_repeat_their_start(tmp_path):
    checkpoint = Store(tmp_path).checkpoint(MODELS["tiny-llama"])
    prompts = prompt_set(checkpoint, "a")
    assert prompts == prompt_set(checkpoint, "a") != prompt_set(checkpoint, "b")
    assert [prompt[1:5] == prompt[-4:] for prompt in prompts] == [False, True] * 4
    lengths = sorted(map(len, prompts))
    assert 12 <= lengths[0] <= lengths[1] <= 21
    assert 39 <= lengths[-2] <= lengths[-1] <= 48


def test_the_command_judges_runs_and_resumes(tmp_path, capsys):
    options = ["--models", "tiny-llama", "--folder", str(tmp_path)]
    for only in ("torch-eager.0", "4-bit-weights"):
        main([*options, "--only", only, "--stages", "generate"])
    main([*options, "--stages", "score", "judge"])
    runs = json.loads((tmp_path / "tuning.json").read_text())["runs"]
    assert [run["verdicts"][CALIBRATED] for run in runs] == ["pass", "fail"]
    assert not (tmp_path / "blind.json").exists()
    capsys.readouterr()
    main([*options, "--only", "4-bit-weights"])
    assert capsys.readouterr().out.startswith("# The tuning models: 1 of their")
