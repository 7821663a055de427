"""What a run's file holds, and what is refused in writing and reading one."""

import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import tenspan as ts
from tenspan import testing as tt
from tests.support.runs import (
    GOLDENS,
    assert_same,
    contents,
    edited,
    parts,
    places,
    sample,
    toy_run,
)

STORED = GOLDENS.parent / "format2"


def stored_sample():
    run = tt.Run(
        {"a": [1, 2], 7: [3], "unanswered": [4]},
        max_new_tokens=3,
        end_id=[3, 0],
        pad_id=0,
        length_penalty=0.5,
    )
    run.meta = {"engine": "é", "seeds": [1, 2]}
    rows = np.arange(36, dtype="f4").reshape(9, 4)
    for request, beam, tokens, new, prompt in [
        ("a", 0, [1, 2, 1], slice(0, 3), slice(6, 8)),
        ("a", 1, [3], slice(3, 4), slice(6, 8)),
        (7, 1, [2, 0], slice(4, 6), slice(8, 9)),
    ]:
        log_probs = -rows[new, 1] / 8
        run.add(
            request,
            tokens,
            beam=beam,
            log_probs=log_probs,
            cum_log_prob=log_probs.sum(),
            logits=rows[new].astype(ml_dtypes.bfloat16),
            context_logits=rows[prompt],
        )
    return run


def test_a_stored_run_of_format_2_opens():
    run = tt.Run.load(STORED)
    assert_same(run, stored_sample())
    assert run.meta == stored_sample().meta
    assert (run["a"].logits.dtype, run["a"].logits.readonly) == (ts.bfloat16, True)
    assert_same(tt.Run.load(STORED / "run.safetensors"), run)


@pytest.mark.parametrize("name", ["fp32", "t5_fp32", "beam4_fp32", "sampled.scored"])
def test_the_goldens_of_format_1_are_saved_whole(name, tmp_path):
    sample(name).save(tmp_path)
    assert os.listdir(tmp_path) == ["run.safetensors"]
    assert_same(loaded := tt.Run.load(tmp_path), sample(name))
    assert loaded.meta == sample(name).meta


def test_the_safetensors_library_reads_the_outputs_without_padding(tmp_path):
    sample("t5_fp32").save(tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "run.safetensors")
    lengths = [3, 7, 11, 12, 20, 21, 20, 24]
    padded = np.load(GOLDENS / "t5_fp32" / "logits_generation.npy")
    expected = np.concatenate([rows[0, :n] for rows, n in zip(padded, lengths, strict=True)])
    np.testing.assert_array_equal(saved["logits"], expected, strict=True)
    assert saved["output_lengths"].tolist() == [[n] for n in lengths]
    assert saved["output_tokens"][:3].tolist() == [127, 248, 1]


def test_equal_runs_give_equal_bytes(tmp_path):
    run = toy_run()
    backwards = run.blank()
    for request, _ in reversed(list(run)):
        backwards.add(request, **parts(run[request]))
    run.save(tmp_path / "first")
    backwards.save(tmp_path / "backwards")
    tt.Run.load(tmp_path / "first").save(tmp_path / "again")
    assert contents(tmp_path / "first") == contents(tmp_path / "backwards")
    assert contents(tmp_path / "first") == contents(tmp_path / "again")


def test_one_long_request_pads_no_other(tmp_path):
    run = tt.Run([[1] * 8000, *[[1]] * 1000])
    for request in run.prompts:
        count = 2 if request else 2000
        run.add(request, [0] * count, logits=np.ones((count, 50), "f4"))
    tracemalloc.start()
    try:
        run.save(tmp_path)
        tt.Run.load(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1001 * 8000  # which is one byte for each place of the padded prompts
    assert (tmp_path / "run.safetensors").stat().st_size < 1.1 * 4000 * 50 * 4


ids = st.lists(st.integers(-1, 2**40), max_size=4)
outputs = st.lists(st.none() | ids, min_size=2, max_size=2)


@given(
    st.dictionaries(st.integers(-5, 5) | st.text(max_size=3), st.tuples(ids, outputs), max_size=3)
)
def test_any_run_comes_back_the_same(tmp_path_factory, requests):
    run = tt.Run(
        {request: prompt for request, (prompt, _) in requests.items()}, top_p=0.9, end_id=0
    )
    for request, (_, beams) in requests.items():
        for beam, tokens in enumerate(beams):
            if tokens is not None:
                run.add(request, tokens, beam=beam, cum_log_prob=-0.1 * len(tokens))
    run.meta["note"] = ["é", 1]
    run.save(folder := tmp_path_factory.mktemp("run"))
    assert_same(loaded := tt.Run.load(folder), run)
    assert loaded.meta["note"] == ["é", 1]


@pytest.mark.parametrize(
    ("dtypes", "stored"),
    [
        (["bfloat16"] * 2, "bfloat16"),
        (["float16"] * 2, "float16"),
        (["float64"] * 2, "float64"),
        (["float8_e4m3fn"] * 2, "float32"),
        (["bfloat16", "float16"], "float32"),
    ],
)
def test_logits_of_any_dtype_and_device_are_saved_exactly(dtypes, stored, device, tmp_path):
    run, values = tt.Run([[1], [2]]), np.random.default_rng(0).normal(size=(70, 5000))
    for request, dtype in enumerate(dtypes):
        run.add(request, [1] * 70, logits=ts.asarray(values.astype(dtype)).to(device))
    run.save(tmp_path)
    for request, dtype in enumerate(dtypes):
        saved = tt.Run.load(tmp_path)[request].logits.to_numpy(copy=True)
        assert (saved.dtype, saved.tobytes()) == (
            stored,
            values.astype(dtype).astype(stored).tobytes(),
        )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda run: run.add(0, [9], includes_prompt=True), "echo"),
        (lambda run: run.add(0, [0], cumulative=True), "rewrote"),
        (lambda run: run.add(0, [1]), "8 rows for 9"),
        (lambda run: run.add(7, [1]), "no prompt"),
        (lambda run: run.add(0, [1], beam=1), "lacks the log_probs"),
        (lambda run: setattr(run, "top_p", 2), "top_p"),
        (lambda run: run.prompts[0].__setitem__(0, 2**63), "past int64"),
    ],
)
def test_saving_cannot_hide_a_fault(damage, words, tmp_path):
    damage(run := toy_run())
    with pytest.raises(ValueError, match=words):
        run.save(tmp_path / "run")
    assert not os.listdir(tmp_path)


def test_only_a_search_may_be_saved_after_rewriting_a_token(tmp_path):
    def streamed(*last_tokens):
        run = tt.Run([[1]], max_new_tokens=2)
        for beam, last in enumerate(last_tokens):
            run.add(0, [9], beam=beam, cumulative=True)
            run.add(0, [2, last], beam=beam, cumulative=True)
        return run

    with pytest.raises(ValueError, match="rewrote"):
        streamed(3, 3).save(tmp_path)  # copies of a greedy output
    streamed(3, 4).save(tmp_path)
    assert tt.Run.load(tmp_path)[0, 1].tokens == [2, 4]


@pytest.mark.parametrize(("value", "error"), [({1}, TypeError), (np.nan, ValueError)])
def test_meta_that_json_cannot_hold_is_named(value, error, tmp_path):
    (run := toy_run()).meta["seeds"] = value
    with pytest.raises(error, match=r"meta\['seeds'\].*JSON"):
        run.save(tmp_path)


def test_a_missing_output_is_still_missing_after_saving(tmp_path):
    edited(toy_run(), lambda _: False, at=2).save(tmp_path)
    assert places(tt.verify(toy_run(), tt.Run.load(tmp_path))) == [("missing", 2, 0, None)]


def test_logits_that_cannot_share_one_tensor_are_refused(tmp_path):
    run = tt.Run([[1], [2]])
    run.add(0, [1], logits=np.ones(3))
    run.add(1, [1], logits=np.ones(4))
    with pytest.raises(ValueError, match="3 columns and others 4"):
        run.save(tmp_path)
    run = tt.Run([[1]])
    for beam in range(2):
        run.add(0, [beam], beam=beam, context_logits=np.full(3, beam, "f4"))
    with pytest.raises(ValueError, match="different context_logits"):
        run.save(tmp_path)


def write_by_hand(folder, description=None, **changes):
    """Two requests, with only what the format requires."""
    tensors = {
        "prompt_lengths": np.array([2, 1]),
        "prompt_tokens": np.array([5, 6, 7], "u2"),
        "output_lengths": np.array([[1], [2]]),
        "output_tokens": np.array([1, 2, 3], "i4"),
    }
    tensors = {name: array for name, array in (tensors | changes).items() if array is not None}
    metadata = {"tenspan.run": json.dumps({"format": 2} | (description or {}))}
    safetensors.numpy.save_file(tensors, folder / "run.safetensors", metadata)


def test_a_file_from_another_writer_loads(tmp_path):
    write_by_hand(tmp_path, {"end_id": 3}, logits=np.eye(3, dtype="f2"))
    data = (path := tmp_path / "run.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    unaligned = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    for each in (data, unaligned):
        path.write_bytes(each)
        run = tt.Run.load(tmp_path)
        assert (run.prompts, run.end_ids, run[1].tokens) == ({0: [5, 6], 1: [7]}, (3,), [2, 3])
        assert run[1].logits.tolist() == [[0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("description", "tensors", "words"),
    [
        ({"format": 3, "new": 1}, {}, "format 3.*upgrade"),
        ({"format": "2"}, {}, 'needs "format": 2'),
        ({"eos_id": 3}, {}, "key 'eos_id'.*end_id"),
        ({"temperature": "hot"}, {}, "temperature"),
        ({"ignore_eos": 1}, {}, "ignore_eos must be true or false"),
        ({"beams_are_copies": "yes"}, {}, "beams_are_copies"),
        ({"request_ids": [0]}, {}, "list of 2"),
        ({"request_ids": ["a", "a"]}, {}, "twice"),
        ({"meta": []}, {}, "meta must be"),
        ({}, {"logprobs": np.zeros(3)}, "tensor 'logprobs'.*log_probs"),
        ({}, {"output_tokens": None}, "lacks the tensor output_tokens"),
        ({}, {"output_tokens": np.zeros(3)}, "output_tokens holds float64, not integers"),
        ({}, {"output_lengths": np.array([1, 2])}, r"needs \(2 requests, beams\)"),
        ({}, {"output_lengths": np.zeros((2, 0), int)}, "no columns"),
        ({}, {"output_lengths": np.array([[5], [-2]])}, "at least -1"),
        ({}, {"output_lengths": np.array([[2**64 - 1], [4]], "u8")}, "new tokens"),
        ({}, {"prompt_lengths": np.array([4, -1])}, "at least 0"),
        ({}, {"prompt_lengths": np.array([1, 1])}, "2 prompt tokens"),
        ({}, {"log_probs": np.zeros(4)}, r"log_probs has shape \(4,\), but needs \(3 new tokens\)"),
        ({}, {"logits": np.zeros((3, 4), int)}, "not floating-point"),
        ({}, {"logits": np.zeros((3, 0))}, "logits has no columns"),
        ({}, {"context_logits": np.zeros((2, 4))}, "3 prompt tokens, columns"),
        ({}, {"cum_log_probs": np.zeros((2, 2))}, "2 requests, 1 beams"),
    ],
)
def test_a_wrong_file_is_named(description, tensors, words, tmp_path):
    write_by_hand(tmp_path, description, **tensors)
    with pytest.raises(ts.FormatError, match=rf"run\.safetensors: .*{words}"):
        tt.Run.load(tmp_path)


def test_a_file_that_is_cut_short_or_no_run_is_named(tmp_path):
    whole, path = (STORED / "run.safetensors").read_bytes(), tmp_path / "run.safetensors"
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ts.FormatError, match=r"truncated|empty"):
            tt.Run.load(tmp_path)
    ts.save(path, {"weight": np.ones(2)})
    with pytest.raises(ts.FormatError, match="holds no run"):
        tt.Run.load(tmp_path)
