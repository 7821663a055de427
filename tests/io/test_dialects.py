"""Valid files that the usual writers do not produce load as their own readers load them."""

import json

import numpy as np
import pytest
import safetensors.numpy

import tenspan as ts
from tests.support.file_samples import assert_same, npy_bytes, safetensors_bytes, write_checkpoint

HEADER = {"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}


@pytest.mark.parametrize("descr", ["()>f4", ">()f4", "()<f4", "=f4", "f", "float32"])
def test_any_spelling_of_a_byte_order(tmp_path, descr):
    (path := tmp_path / "a.npy").write_bytes(npy_bytes(descr, (1,), b"\x3f\x80\x00\x40"))
    assert_same(ts.load(path), np.load(path).astype("float32"))


@pytest.mark.parametrize("name", ["a.safetensors", "a.bin"])
@pytest.mark.parametrize("length", [0x0280, 0x088B1F], ids=["like a pickle", "like gzip"])
@pytest.mark.parametrize(
    "text", [json.dumps(HEADER, indent=1), f" {json.dumps(HEADER)}"], ids=["indented", "late"]
)
def test_a_safetensors_header_with_white_space(tmp_path, name, length, text):
    (path := tmp_path / name).write_bytes(safetensors_bytes(text.ljust(length, "\t"), b"."))
    assert_same(ts.load(path, dtype="uint8")["x"], safetensors.numpy.load_file(path)["x"])


def test_the_index_of_a_variant(tmp_path):
    index, arrays = write_checkpoint(tmp_path)
    index.rename(tmp_path / "model.safetensors.index.fp16.json")
    assert_same(ts.load(tmp_path)["b"], arrays["b"])


def test_an_index_may_name_model_safetensors(tmp_path):
    homes = {"a": "model.safetensors", "b": "extra.safetensors"}
    for name, home in homes.items():
        safetensors.numpy.save_file({name: np.ones(1)}, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert list(ts.load(tmp_path)) == ["a", "b"]


def test_a_revision_written_by_hand(tmp_path):
    for folder in ("refs", "snapshots/new", "snapshots/old"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "refs/main").write_text("new\n")
    _, arrays = write_checkpoint(tmp_path / "snapshots/new")
    assert list(ts.load(tmp_path)) == list(arrays)
