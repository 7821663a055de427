"""Runs that hold only what servers give, and goldens that hold only their top rows."""

import math

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tenspan as ts
from tenspan import testing as tt
from tests.support.common import needs
from tests.support.runs import (
    GOLDENS,
    assert_same,
    edited,
    kinds,
    log_softmax,
    put,
    sample,
    toy_model,
    toy_run,
)


def served(run, count=5, edit=lambda request, tops: None):
    """The run as a server would give it."""
    reply = run.blank()
    for request, beam in run:
        output = run[request, beam]
        rows = log_softmax(output.logits.astype("float64").to_numpy())
        tops = [{int(t): row[t] for t in np.argsort(-row, kind="stable")[:count]} for row in rows]
        edit(request, tops)
        reply.add(request, output.tokens, beam=beam, top_log_probs=tops)
    return reply


def setting(value, rank=1):
    def edit(request, tops):
        if request == 1:
            tops[3][list(tops[3])[rank]] = value

    return edit


def test_mappings_of_any_size_are_kept_streamed_and_saved(tmp_path):
    steps = [{4: -0.1, 7: -2.5}, {}, {np.int64(9): np.float32(-0.5), 1: -1.123456789012, 2: -3.0}]
    run = tt.Run([[1], [2]])
    run.add(0, 4, top_log_probs=steps[0])
    run.add(0, [5, 9], top_log_probs=steps[1:])
    run.add(1, [9], top_log_probs=steps[:1], cumulative=True)
    run.add(1, [9], top_log_probs=steps[2:], cumulative=True)
    assert (run[0].top_log_probs, run[1].top_log_probs) == (steps, steps[2:])
    assert run[0].fields == ("top_log_probs",)
    run.save(tmp_path)
    assert_same(tt.Run.load(tmp_path), run)


def test_the_elements_of_a_tensor_serve_as_keys():
    best = needs("torch").tensor([-3.0, -0.5, -1.0]).topk(2)
    run = tt.Run([[1]])
    run.add(0, [1], top_log_probs=[dict(zip(best.indices, best.values, strict=True))])
    assert run[0].top_log_probs == [{1: -0.5, 2: -1.0}]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ([{"12": -1.0}], TypeError, "integer token ids, not '12'"),
        ([{-1: -1.0}], ValueError, "no token id"),
        ([{1: "-1"}], TypeError, "must be numbers"),
        ([[-1.0, -2.0]], TypeError, "a mapping from token ids"),
        (3, TypeError, "a mapping from token ids"),
    ],
)
def test_other_forms_are_refused_and_change_nothing(given, error, words):
    run = tt.Run([[1]])
    with pytest.raises(error, match=words):
        run.add(0, [1], top_log_probs=given)
    assert 0 not in run


@pytest.mark.parametrize("policy", ["exact", "fp32", "bf16", "fp8", "w4a16"])
def test_right_values_pass_against_every_form_of_golden(policy):
    golden = toy_run()
    for each in (golden, golden.compact(), served(golden, 8)):
        (report := tt.verify(each, served(golden), policy)).check()
        assert "top_log_probs" in str(report).splitlines()[1]
    tt.verify(golden.compact(), served(golden), policy, fields=["top_log_probs"]).check()


@pytest.mark.parametrize("policy", ["exact", "fp16"])
def test_a_wrong_value_fails_at_its_step(policy):
    golden = toy_run()
    for each in (golden, golden.compact(), served(golden, 8)):
        (failure, *_) = tt.verify(each, served(golden, edit=setting(-9.0)), policy).failures
        assert (failure.kind, failure.request, failure.step) == ("top_log_probs", 1, 3)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "null"),
        (math.nan, "NaN"),
        (2.5, "positive"),
        (-9999.0, "stand-in"),
        (-3.4028235e38, "stand-in"),
        (-math.inf, "-inf"),
    ],
)
def test_what_is_no_log_prob_is_named(value, words, tmp_path):
    golden = toy_run()
    chosen = golden.blank()
    for key in golden:
        log_probs = golden[key].log_probs.tolist()
        log_probs[3] = value if key[0] == 1 else log_probs[3]
        chosen.add(key[0], golden[key].tokens, log_probs=log_probs)
    for run in (served(golden, edit=setting(value)), chosen):
        report = tt.verify(golden, run, "w8a8")
        assert (report.failures[0].request, report.failures[0].step) == (1, 3)
        assert words in report.failures[0].message
        assert "cache" not in str(report)
        assert "rounding" not in str(report)
        run.save(tmp_path)
        assert not tt.verify(golden, tt.Run.load(tmp_path), "w8a8")


def test_a_stand_in_is_right_for_a_token_without_a_chance():
    golden = edited(toy_run(), put("logits", (slice(None), 49), -np.inf))
    run = served(golden, edit=lambda _, tops: tops[0].update({49: -9999.0}))
    tt.verify(golden, run, "fp32").check()


def test_a_softmax_of_the_best_few_fails_under_any_limits():
    def renormalise(request, tops):
        for top in tops:
            total = np.logaddexp.reduce(list(top.values()))
            top.update({token: value - total for token, value in top.items()})

    report = tt.verify(toy_run(), served(toy_run(), edit=renormalise), "w4a16")
    assert "not normalised" in report.failures[0].cause


def test_a_greedy_token_must_be_the_best_of_its_own_entries():
    run = toy_run(choose=lambda row: np.argsort(row)[-2])
    assert "sampler" in kinds(tt.verify(toy_run(), served(run), "w4a16"))


def test_a_mapping_for_each_token_is_needed():
    golden = toy_run()
    assert "shape" in kinds(
        tt.verify(golden, served(golden, edit=lambda _, tops: tops.pop()), "bf16")
    )


def pairs():
    for path in sorted(GOLDENS.iterdir()):
        name = path.name
        if path.is_dir() and not name.endswith(".scored") and (path / "meta.json").exists():
            prefix = name.partition("_")[0] + "_" if name.startswith(("beam4", "t5")) else ""
            goldens = [] if name.startswith("sampled") else [f"{prefix}fp32"]
            goldens += [f"{name}.scored"] * path.with_name(f"{name}.scored").exists()
            yield from ((golden, name) for golden in goldens)


@pytest.mark.parametrize(("golden", "run"), list(pairs()))
def test_a_compact_golden_gives_the_full_ones_verdicts(golden, run, tmp_path):
    full, run = sample(golden), sample(run)
    full.compact().save(tmp_path)
    compact = tt.Run.load(tmp_path)
    assert {compact[key].logits for key in compact} == {None}
    for policy in ("exact", "fp32", "fp16", "bf16", "w8a8"):
        expected, actual = (tt.verify(each, run, policy) for each in (full, compact))
        assert (actual.verdict, actual.coverage) == (expected.verdict, expected.coverage), policy


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (put("logits", (2, 7), np.nan), "logits"),
        (put("logits", (2, slice(0, 40)), -np.inf), "logits"),
        (put("context_logits", (1, 7), 40), "context_logits"),
        (lambda found: found.update(logits=np.pad(found["logits"], [(0, 0), (0, 2)])), "shape"),
    ],
)
@pytest.mark.parametrize("policy", ["exact", "bf16"])
def test_a_compact_golden_still_sees_broken_rows(edit, kind, policy):
    golden = toy_run()
    assert kind in kinds(tt.verify(golden.compact(), edited(golden, edit, at=2), policy))


def test_padding_columns_can_be_cut_from_a_compact_golden():
    def padded(columns, value):
        def pad(found):
            for name in ("logits", "context_logits"):
                found[name] = np.pad(found[name], [(0, 0), (0, columns)], constant_values=value)

        return edited(toy_run(), pad, keep=["logits", "context_logits"])

    tt.verify(padded(14, -30).compact(), padded(6, 0), "fp32", vocab_size=50).check()


def test_a_damaged_compact_golden_is_refused(tmp_path):
    toy_run().compact().save(tmp_path)
    path = tmp_path / "run.safetensors"
    with safe_open(path, "numpy") as file:
        tensors, metadata = {n: a.copy() for n, a in load_file(path).items()}, file.metadata()
    for name in [name for name in tensors if "top_" in name]:
        for broken in ({}, {name: tensors[name][1:]}):
            kept = {key: value for key, value in tensors.items() if key != name}
            save_file(kept | broken, path, metadata)
            with pytest.raises(ts.FormatError, match="top_"):
                tt.Run.load(tmp_path)


@pytest.mark.parametrize("policy", ["exact", "fp32", "bf16"])
@pytest.mark.parametrize(
    ("listed", "words"),
    [
        (lambda top: [top[0], *top[8:]], "leaves out token"),
        (lambda top: top[1:], "leaves out token"),
        (lambda top: [top[0], (1000, -9.0)], "outside the vocabulary"),
        (lambda top: [], "empty at every step"),
    ],
)
def test_the_listed_tokens_must_be_the_best_ones(listed, words, policy):
    def edit(request, tops):
        tops[:] = [dict(listed(list(top.items()))) for top in tops]

    assert words in str(tt.verify(toy_run().compact(), served(toy_run(), 12, edit), policy))


def test_replacing_a_goldens_notes_leaves_it_scored():
    run = toy_run(choose=lambda row: np.argsort(row)[-8])
    golden = tt.score(toy_model, run)
    golden.meta = {"commit": "abc"}
    assert (golden.scored, golden.meta["commit"]) == (True, "abc")
    assert "token" in kinds(tt.verify(golden, run, "bf16"))


def test_replacing_a_goldens_notes_keeps_what_reports_say_of_the_model():
    golden = tt.Run()
    golden.meta = notes = {"sliding_window": 64, "unscaled_context": 128, "loaded_in": "bfloat16"}
    golden.meta = {"commit": "abc"}
    assert golden.meta == notes | {"commit": "abc"}


@pytest.mark.parametrize(("listed", "verdict"), [(0, "fail"), (1, "inconclusive"), (4, "pass")])
@pytest.mark.parametrize("policy", ["exact", "bf16"])
def test_entries_that_most_steps_lack_do_not_make_a_pass(listed, verdict, policy):
    def drop(request, tops):
        tops[listed:] = [{} for _ in tops[listed:]]

    assert tt.verify(toy_run(), served(toy_run(), edit=drop), policy).verdict == verdict
