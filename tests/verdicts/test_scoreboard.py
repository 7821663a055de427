"""The scoreboard's plan, its rules and its counts."""

import pytest

pytest.importorskip("transformers")

from benchmarks.verdicts.cases import CORRECT, FAULTY, Case, cases_of
from benchmarks.verdicts.causes import Cause, cause_in
from benchmarks.verdicts.judge import CALIBRATED, EXACT, RULES, Outcome, most_common
from benchmarks.verdicts.models import MODELS, SETS
from benchmarks.verdicts.prompts import prompt_set
from benchmarks.verdicts.store import Store
from benchmarks.verdicts.tables import markdown, tables

pytestmark = pytest.mark.heavy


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
