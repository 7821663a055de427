"""Runs as folders, and TensorRT-LLM's files."""

import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tenspan as ts
from tenspan import testing as tt
from tenspan.testing.runs import folders
from tests.support.runs import GOLDENS, assert_same, edited, kinds, places, sample, toy_run


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDENS / "fp32", tmp_path / "golden")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_stored_golden_of_format_1_opens():
    run, raw = sample("t5_fp32"), GOLDENS / "t5_fp32"
    assert (run.end_id, run.pad_id, run.max_new_tokens, run.beam_width) == (1, 0, 24, 1)
    assert run.meta["model"] == "google-t5/t5-small"
    assert (run.prompts[0], run[0].tokens) == ([252, 145, 11, 175, 9, 278, 1], [127, 248, 1])
    assert run[1].log_probs.tolist() == np.load(raw / "log_probs.npy")[1, 0, 11:18].tolist()
    assert run[1].logits.tolist() == np.load(raw / "logits_generation.npy")[1, 0, :7].tolist()
    assert run[1].logits.readonly
    context = np.load(GOLDENS / "fp32" / "logits_context.npy")
    assert sample("fp32")[2].context_logits.tolist() == context[6:13].tolist()


@pytest.mark.parametrize("name", ["fp32", "t5_fp32", "beam4_fp32", "sampled.scored"])
def test_save_writes_what_the_stored_goldens_hold(name, tmp_path):
    sample(name).save(tmp_path / "new")
    assert contents(tmp_path / "new").keys() == contents(GOLDENS / name).keys()
    for path in (GOLDENS / name).glob("*.npy"):
        np.testing.assert_array_equal(
            np.load(tmp_path / "new" / path.name), np.load(path), strict=True
        )
    old, new = (
        json.loads((f / "meta.json").read_text()) for f in (GOLDENS / name, tmp_path / "new")
    )
    assert old.items() <= new.items()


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
    ("dtype", "stored"), [(ml_dtypes.bfloat16, "f4"), ("f2", "f2"), ("f8", "f8")]
)
def test_logits_of_any_dtype_and_device_are_saved_exactly(dtype, stored, device, tmp_path):
    logits, run = np.random.default_rng(0).normal(size=(3, 100_000)).astype(dtype), tt.Run([[1]])
    run.add(0, [1, 2, 3], logits=ts.asarray(logits).to(device))
    run.save(tmp_path)
    saved = np.load(tmp_path / "logits_generation.npy")
    np.testing.assert_array_equal(saved[0, 0], logits.astype(stored), strict=True)


def test_adding_to_a_loaded_run_leaves_its_files(folder):
    before, run = contents(folder), tt.Run.load(folder)
    run.add(0, [1], logits=np.ones(320, np.float32))
    assert run[0].logits.shape == (25, 320)
    assert contents(folder) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_again_drops_stale_files(folder, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    folder.chmod(0o750)
    edited(sample("fp32"), keep=()).save(folder)
    assert sorted(os.listdir(folder)) == ["input_tokens.npy", "meta.json", "output_tokens.npy"]
    assert (os.listdir(folder.parent), folder.stat().st_mode & 0o777) == (["golden"], 0o750)


def test_a_log_that_is_open_beside_a_run_loses_nothing(folder):
    with (folder / "engine.log").open("w") as log:
        toy_run().save(folder)
        log.write("done")
    assert (folder / "engine.log").read_text() == "done"


def test_a_mount_point_stays_in_place(folder, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path == folder.resolve())
    before = folder.stat().st_ino
    toy_run().save(folder)
    assert folder.stat().st_ino == before
    assert_same(tt.Run.load(folder), toy_run())


@pytest.mark.parametrize("moves", range(14))  # seven files out, and seven in
def test_a_save_that_stops_between_files_shows_no_mixture(folder, moves, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    before, rename, done = (contents(folder), sorted(os.listdir(folder))), Path.rename, []

    def stopping(source, place):
        done.append(rename(source, place))
        if len(done) < 14:  # what a process that was killed here would leave
            assert len(done) > moves + 1 or not (folder / "output_tokens.npy").exists()
        if len(done) == moves + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", stopping)
    with pytest.raises(KeyboardInterrupt):
        toy_run().save(folder)
    assert (contents(folder), sorted(os.listdir(folder))) == before


def test_saving_again_keeps_the_users_files_and_the_old_mapping(folder):
    (folder / "notes").mkdir()
    (folder / "notes" / "meta.json").write_text("mine")
    (link := folder.with_name("link")).symlink_to(folder)
    old = tt.Run.load(folder)
    edited(old, keep=()).save(link)
    assert contents(folder).keys() == {"input_tokens.npy", "output_tokens.npy", "meta.json"}
    assert (folder / "notes" / "meta.json").read_text() == "mine"
    assert sorted(os.listdir(folder.parent)) == ["golden", "link"]
    assert_same(old, sample("fp32"))  # it still maps the old files


def test_saving_into_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (2, 3):
        toy_run(steps=steps).save(".")
        assert_same(tt.Run.load("."), toy_run(steps=steps))


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("name", ["golden", "new", "."])
def test_an_interrupted_save_leaves_no_trace(folder, name, error, monkeypatch):
    def fail(*_):
        raise error

    before = contents(folder)
    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", fail)  # after the small files
    with pytest.raises(type(error)):
        toy_run().save(folder.parent / name)
    assert (contents(folder), os.listdir(folder.parent)) == (before, ["golden"])


def test_other_peoples_files_are_not_replaced(tmp_path):
    (tmp_path / "meta.json").write_text("mine")
    with pytest.raises(FileExistsError):
        toy_run().save(tmp_path)
    with pytest.raises(NotADirectoryError):
        toy_run().save(tmp_path / "meta.json")
    assert contents(tmp_path) == {"meta.json": b"mine"}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda run: run.add(0, [9], includes_prompt=True), "echo"),
        (lambda run: run.add(0, [0], cumulative=True), "rewrote"),
        (lambda run: run.add(0, [1]), "8 rows for 9"),
        (lambda run: run.add(7, [1]), "no prompt"),
        (lambda run: run.add(0, [1], beam=1), "lacks the log_probs"),
        (lambda run: run.meta.update(format=2), "'format'"),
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


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "format 2.*upgrade"),
        ({"format": "1"}, "format"),
        ({"beam_width": 2}, "need 16 rows"),
        ({"request_ids": [0] * 8}, "twice"),
        ({"request_ids": [0, 1]}, "list of 8"),
        ({"input_lengths": [22] * 8}, "room for 21"),
        ({"input_lengths": [2] * 8}, "logits_context"),
        ({"output_lengths": [[25]] * 8}, "room for 24"),
        ({"output_lengths": [[-1]] * 8}, "at least 0"),
        ({"output_lengths": [24] * 8}, "one for each beam"),
        ({"temperature": "hot"}, "temperature"),
        ({"scored": "no"}, "scored"),
        ({"beams_are_copies": 1}, "beams_are_copies must be true or false"),
        ({"temperature": 10**400}, "finite"),
        ({"request_ids": [True, *range(2, 9)]}, "an int or a str"),
        ({"request_ids": [[0] * 5000] * 8}, r"not \[0, .{,200}$"),
        ({"input_lengths": [10**400] * 8}, r"0\.\.\., but"),
    ],
)
def test_a_wrong_meta_file_is_named(folder, change, words):
    meta = folder / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | change))
    with pytest.raises(ts.FormatError, match=words):
        tt.Run.load(folder)


def test_a_meta_file_that_cannot_be_trusted_or_read(folder):
    def refused(words):
        with pytest.raises((ts.FormatError, FileNotFoundError), match=rf"meta\.json.*{words}"):
            tt.Run.load(folder, pad_id=0)
        meta.unlink()

    meta = folder / "meta.json"
    meta.write_text(meta.read_text().replace("{", '{"end_id": 7,', 1))
    refused("names 'end_id' twice")
    meta.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("git lfs pull")
    os.mkfifo(meta)
    refused("not a regular file")
    meta.symlink_to("gone")
    refused("")


@pytest.mark.parametrize("requests", [1, 10**12])
def test_a_tiny_file_cannot_claim_countless_outputs(requests, tmp_path):
    np.save(tmp_path / "in.npy", np.zeros((requests, 0), "int32"))
    np.save(tmp_path / "out.npy", np.zeros((10**12, 0), "int32"))
    with pytest.raises(ts.FormatError, match="cannot be the outputs"):
        tt.Run.load(tmp_path / "out.npy", inputs=tmp_path / "in.npy", pad_id=0)


@pytest.mark.parametrize("settings", [{"prompts": [[2**63]]}, {"pad_id": 2**70}, {"end_id": 2**70}])
def test_an_id_that_no_file_holds_is_not_saved(settings, tmp_path):
    with pytest.raises(ValueError, match="past int64"):
        tt.Run([[1]]).blank(**settings).save(tmp_path / "run")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}', "\udcff"])
def test_a_broken_meta_file_is_named(folder, text):
    (folder / "meta.json").write_text(text, errors="surrogateescape")
    with pytest.raises(ts.FormatError, match=r"meta\.json"):
        tt.Run.load(folder)


@pytest.mark.parametrize("name", [path.name for path in sorted((GOLDENS / "fp32").glob("*.npy"))])
@pytest.mark.parametrize("damage", ["fewer rows", "another rank", "another kind", "truncated"])
def test_an_array_that_does_not_fit_is_named(folder, name, damage):
    array = np.load(path := folder / name)
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-4])
    else:
        other = array.astype("f4" if array.dtype.kind == "i" else "i4")
        np.save(path, {"fewer rows": array[1:], "another rank": array[None]}.get(damage, other))
    with pytest.raises(ts.FormatError, match=name):
        tt.Run.load(folder)


@pytest.mark.parametrize("name", ["input_tokens.npy", "output_tokens.npy"])
def test_a_required_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(ts.FormatError, match=name):
        tt.Run.load(folder)


def test_other_byte_and_axis_orders_load(folder):
    for path in folder.glob("*.npy"):
        array = np.load(path)
        swapped = array.astype(array.dtype.newbyteorder(">"))
        np.save(path, np.asfortranarray(array) if "logits" in path.name else swapped)
    assert tt.verify(sample("fp32"), tt.Run.load(folder), "fp32")
    assert_same(tt.Run.load(folder), sample("fp32"))


def as_trtllm(name, data):
    spec = tt.trtllm.Spec(gather=True)
    for path in (GOLDENS / name).glob("*.npy"):
        kind = None if path.stem == "output_tokens" else path.stem
        shutil.copy(path, data / (path.name if kind == "input_tokens" else spec.file(kind)))
    return data / spec.file(), data / "input_tokens.npy"


def test_trtllm_outputs_end_with_their_first_end_id(tmp_path):
    tokens, inputs = as_trtllm("t5_fp32", tmp_path)  # its prompts hold the end token too
    assert_same(tt.Run.load(tokens, inputs=inputs, pad_id=0, end_id=1), sample("t5_fp32"))


def test_trtllm_beams_end_after_the_new_tokens(tmp_path):
    tokens, inputs = as_trtllm("beam4_fp32", tmp_path)
    run = tt.Run.load(tokens, inputs=inputs, pad_id=319)
    assert (run.beam_width, run.max_new_tokens) == (4, 24)
    assert not kinds(tt.verify(run, sample("beam4_batched")))


def test_trtllm_files_need_their_own_prompts_and_pad(tmp_path):
    tokens, inputs = as_trtllm("fp32", tmp_path)
    with pytest.raises(ValueError, match="inputs"):
        tt.Run.load(tokens, pad_id=319)
    with pytest.raises(ValueError, match="pad_id"):
        tt.Run.load(tokens, inputs=inputs)
    np.save(inputs, np.load(inputs)[::-1])
    with pytest.raises(ts.FormatError, match="does not start with its prompt"):
        tt.Run.load(tokens, inputs=inputs, pad_id=319)


def test_a_folder_that_lost_its_meta_file_is_named(folder):
    (folder / "meta.json").unlink()
    with pytest.raises(ts.FormatError, match=r"without meta\.json"):
        tt.Run.load(folder)
