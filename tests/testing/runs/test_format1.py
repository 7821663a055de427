"""Reading folders of format 1, and TensorRT-LLM's files."""

import json
import os
import shutil

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tests.support.runs import GOLDENS, assert_same, contents, kinds, sample


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDENS / "fp32", tmp_path / "golden")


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


def test_adding_to_a_loaded_run_leaves_its_files(folder):
    before, run = contents(folder), tt.Run.load(folder)
    run.add(0, [1], logits=np.ones(320, np.float32))
    assert run[0].logits.shape == (25, 320)
    assert contents(folder) == before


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


def test_a_folder_that_lost_its_meta_file_is_named(folder):
    (folder / "meta.json").unlink()
    with pytest.raises(ts.FormatError, match=r"without meta\.json"):
        tt.Run.load(folder)


def change_meta(folder, **changes):
    meta = folder / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | changes))


def test_a_meta_file_may_state_the_newer_settings(folder):
    change_meta(folder, end_id=[319, 7], stops_at_end_id=True, ignore_eos=True, length_penalty=2)
    run = tt.Run.load(folder)
    assert (run.end_ids, run.ignore_eos, run.length_penalty) == ((319, 7), True, 2)


def test_a_users_own_meta_of_those_names_still_loads(folder):
    change_meta(folder, stops_at_end_id=True, ignore_eos="no", length_penalty="default")
    run = tt.Run.load(folder)
    assert (run.ignore_eos, run.length_penalty) == (False, None)
    assert (run.meta["ignore_eos"], run.meta["length_penalty"]) == ("no", "default")


def test_a_saved_run_without_value_files_may_have_lost_them(folder):
    assert not tt.Run.load(folder).may_have_lost_values
    for path in folder.glob("*log*"):
        path.unlink()
    assert tt.Run.load(folder).may_have_lost_values
    required = ("format", "beam_width", "request_ids", "input_lengths", "output_lengths")
    stored = json.loads((folder / "meta.json").read_text())
    (folder / "meta.json").write_text(json.dumps({key: stored[key] for key in required}))
    assert not tt.Run.load(folder).may_have_lost_values  # as an engine writes it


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


def encoder_decoder_files(folder, **changes):
    """As for BART, the decoder starts with the end token, 2."""
    arrays = {
        "input_ids": [0, 5, 6, 2, 0, 7, 2],
        "input_lengths": [4, 3],
        "output_ids_beam2": [[2, 0, 8, 2, 2], [2, 0, 9, 9, 9]],
    }
    for name, values in (arrays | changes).items():
        if values is not None:
            np.save(folder / f"{name}.npy", np.array(values, "int32"))
    return folder / "output_ids_beam2.npy", folder / "input_ids.npy"


def test_trtllm_encoder_decoder_goldens_load(tmp_path):
    tokens, inputs = encoder_decoder_files(tmp_path)
    run = tt.Run.load(tokens, inputs=inputs, end_id=2)
    assert run.prompts == {0: [0, 5, 6, 2], 1: [0, 7, 2]}
    assert [run[key].tokens for key in run] == [[0, 8, 2], [0, 9, 9, 9]]
    assert (run.max_new_tokens, run.end_id, run.beam_width) == (4, 2, 1)
    with pytest.raises(ValueError, match="pass end_id"):
        tt.Run.load(tokens, inputs=inputs, pad_id=1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input_lengths": None}, "input_lengths.npy is not beside"),
        ({"input_lengths": [4, 2]}, "does not divide up the 7 tokens"),
        ({"input_lengths": [8, -1]}, "does not divide up"),
        ({"input_lengths": [7]}, "a row for each of the 1 prompts"),
        ({"output_ids_beam2": [[0, 8, 2], [9, 9, 9]]}, "start token"),
    ],
)
def test_encoder_decoder_files_that_do_not_fit_are_named(changes, words, tmp_path):
    tokens, inputs = encoder_decoder_files(tmp_path, **changes)
    with pytest.raises(ts.FormatError, match=words):
        tt.Run.load(tokens, inputs=inputs, end_id=2)
