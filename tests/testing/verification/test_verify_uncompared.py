"""What has no counterpart in the golden must not pass for that reason."""

import shutil

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.runs import (
    GOLDENS,
    decode,
    edited,
    emit,
    kinds,
    log_softmax,
    places,
    put,
    sample,
    shift,
    toy_model,
    toy_run,
)
from tests.support.searches import searched


@pytest.mark.parametrize("name", ["log_probs", "logits", "context_logits"])
def test_a_named_field_that_the_golden_lacks_fails(name):
    run = edited(toy_run(), keep=[name])
    golden = edited(toy_run(), lambda found: found.update({name: None}))
    (failure,) = tt.verify(golden, run, "fp32", fields=[name]).failures
    assert (failure.kind, failure.expected) == ("missing", name)


@pytest.mark.parametrize(
    ("in_golden", "in_run"), [("logits", "log_probs"), ("log_probs", "logits")]
)
def test_logits_on_one_side_are_compared_with_log_probs_on_the_other(in_golden, in_run):
    golden, run = edited(toy_run(), keep=[in_golden]), edited(toy_run(), keep=[in_run])
    assert tt.verify(golden, run, "fp32").stats["max_log_prob"] < 1e-6
    doubled = edited(run, lambda found: found.update({in_run: 2 * found[in_run]}))
    assert kinds(tt.verify(golden, doubled, "bf16")) == {"log_probs"}


@pytest.mark.parametrize(
    ("edit", "keep"),
    [
        (put("log_probs", -2, 5), ["log_probs"]),
        (put("log_probs", -2, 0.01), ["log_probs"]),
        (put("log_probs", -2, -9999), ["log_probs"]),
        (put("log_probs", -2, -7), ["log_probs"]),  # The best of 320 tokens has -5.8 or more.
        (put("logits", -1, 0), ["log_probs", "logits"]),
        (lambda found: found.update(cum_log_prob=3), ["cum_log_prob"]),
        (lambda found: found.update(cum_log_prob=-90), ["log_probs", "cum_log_prob"]),
    ],
)
def test_impossible_values_after_a_tolerated_divergence_fail(edit, keep):
    golden, run = sample("fp32"), edited(sample("bf16"), keep=keep)
    report = tt.verify(golden, run, "bf16")
    request = next(found.request for found in report.divergences if found.step < 20)
    assert report.ok
    failures = tt.verify(golden, edited(run, edit, at=request), "bf16").failures
    assert [(f.kind, f.request) for f in failures] == [("log_probs", request)]


@pytest.mark.parametrize("policy", ["exact", "bf16"])
def test_positive_log_probs_fail_when_the_golden_has_them_too(policy):
    run = edited(toy_run(), shift("log_probs", 3, 9), at=1)
    assert places(tt.verify(edited(run), run, policy)) == [("log_probs", 1, 0, 3)]


def test_an_old_folder_that_may_have_lost_its_values_fails(tmp_path):
    ignore = shutil.ignore_patterns("*log*")
    run = tt.Run.load(
        shutil.copytree(GOLDENS / "bug_position_decode", tmp_path / "r", ignore=ignore)
    )
    assert kinds(tt.verify(sample("fp32"), run, "bf16")) == {"missing"}
    assert "missing" not in kinds(tt.verify(sample("fp32"), run, "bf16", fields=[]))


def test_a_pass_says_what_it_cannot_show():
    run = toy_run(choose=np.argmin)
    assert "the run itself" in str(tt.verify(run, run))
    assert "note" not in str(tt.verify(edited(run), run))
    search = sample("beam4_bf16.scored"), sample("beam4_bf16")
    assert "choice of tokens was not judged" in tt.verify(*search, "bf16").to_html()


@pytest.mark.parametrize(("others", "verdict"), [(1, "inconclusive"), (3, "fail")])
def test_the_beams_of_a_few_requests_may_all_start_otherwise(others, verdict):
    def run(others):
        made = tt.Run([[1], [2], [3], [4]], max_new_tokens=2, length_penalty=0)
        for request, beam in np.ndindex(4, 2):
            tokens = [5 + (request < others), 10 * request + beam]
            made.add(request, tokens, beam=beam, log_probs=[-1, -1 - beam / 100])
        return made

    assert tt.verify(run(0), run(others), "bf16").verdict == verdict


@pytest.mark.parametrize(("end", "verdict"), [(-1.2, "inconclusive"), (-30, "fail")])
def test_a_beam_may_end_inside_one_of_a_golden_that_leaves_out_its_ends(end, verdict):
    row = {1: -1.0, 2: -1.3, 9: end} | {token: -6.0 - token for token in range(3, 9)}

    def run(*beams):
        made = tt.Run([[1], [2]], max_new_tokens=3, end_id=9, length_penalty=1)
        for request, own in enumerate([beams, ([1, 1, 1], [1, 1])]):
            for beam, tokens in enumerate(own):
                values = [row[token] for token in tokens]
                made.add(
                    request, tokens, beam=beam, log_probs=values, top_log_probs=[row] * len(tokens)
                )
        return made

    assert tt.verify(run([1, 1, 1], [1, 1, 2]), run([1, 1, 1], [1, 1]), "bf16").verdict == verdict


def test_a_diverging_beam_does_not_pass_if_its_entries_lack_its_tokens():
    golden = searched()
    run = golden.blank()
    for (request, beam), output in golden.outputs.items():
        rows, tokens = log_softmax(np.asarray(output.logits)), list(output.tokens)
        if (request, beam) == (0, 2):
            tokens[-1] = int(rows[-1].argmin())
        best = [{int(t): row[t] for t in np.argsort(-row)[:8]} for row in rows]
        run.add(request, tokens, beam=beam, top_log_probs=best)
    report = tt.verify(golden, run, "bf16")
    assert report.verdict == "inconclusive"
    assert "leave out some of its own tokens" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("entries", "verdict", "words"),
    [
        (3, "pass", "cut short"),
        (2, "inconclusive", "lists no end"),
        (0, "inconclusive", "lists no end"),
    ],
)
def test_a_beam_may_lose_its_last_token_only_where_the_golden_lists_an_end(entries, verdict, words):
    row = {1: -1.0, 2: -1.1, 9: -1.9}

    def run(*beams):
        made = tt.Run([[1]], max_new_tokens=3, end_id=9, length_penalty=0)
        for beam, tokens in enumerate(beams):
            tops = [dict(list(row.items())[:entries])] * len(tokens) if entries else None
            made.add(0, tokens, beam=beam, log_probs=[row[t] for t in tokens], top_log_probs=tops)
        return made

    report = tt.verify(run([1, 9], [1, 1, 1]), run([1], [1, 1]), "bf16")
    assert report.verdict == verdict
    assert words in " ".join(str(report).split())


def test_a_pass_says_that_equal_beams_were_taken_for_copies():
    run = tt.Run([[1, 2]], max_new_tokens=4)
    for beam in range(2):
        emit(run, 0, decode([1, 2], 4), beam)
    report = tt.verify(tt.score(toy_model, run), run, "fp32", sequences=2)
    assert report
    assert "copies of a greedy output" in str(report)


def test_a_golden_in_the_place_of_the_run_gets_a_note():
    golden, run = (tt.Run.load(GOLDENS.parent / "calibrated" / n) for n in ("golden", "bf16"))
    assert "the golden comes first" in " ".join(str(tt.verify(run, golden, "bf16")).split())
    assert "comes first" not in str(tt.verify(golden, run, "bf16"))
