"""Folders, GGUF and `torch.save` files, as their own writers make them."""

import json
import os
import struct
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import tenspan as ts
from tenspan.cli.app import app
from tenspan.testing import diff
from tests.support.common import needs

X = np.random.default_rng(0).standard_normal((6, 64), dtype=np.float32)


@pytest.fixture
def torch():
    if needs("torch").__version__ < "2.10":
        pytest.skip("tenspan refuses to unpickle with this torch")
    return needs("torch")


def names_in(folder, stems, times=None):
    for number, stem in enumerate(stems):
        np.save(folder / f"{stem}.npy", X + number)
        os.utime(folder / f"{stem}.npy", (0, times[number] if times else 0))
    return list(ts.load(folder))


def test_a_counter_gives_a_folders_order(tmp_path):
    assert names_in(tmp_path, ["9_norm", "10_head", "0_wte"]) == ["wte", "norm", "head"]
    assert ts.compare(ts.load(tmp_path)["head"], X + 1)


def test_a_layers_number_stays_in_its_name(tmp_path):
    assert names_in(tmp_path, ["10_out", "2_out"]) == ["2_out", "10_out"]


def test_times_give_the_order_unless_they_are_a_copys(tmp_path):
    stems, by_name = ["wte", "h.1", "h.2", "h.10", "final"], ["final", "h.1", "h.2", "h.10", "wte"]
    assert names_in(tmp_path, stems, [1, 2, 3, 4, 5]) == stems
    assert names_in(tmp_path, stems, [5, 2, 4, 3, 1]) == by_name
    assert names_in(tmp_path, stems) == by_name
    found = diff(tmp_path, {stem: X + number for number, stem in enumerate(stems)})
    assert found.ok
    assert [tensor.name for tensor in found.tensors] == stems


def test_a_folder_keeps_no_file_open(tmp_path):
    names_in(tmp_path, map(str, range(40)))
    before = len(os.listdir("/proc/self/fd"))
    folder = ts.load(tmp_path)
    assert len(dict(folder)) == 40
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_checkpoint_wins_over_arrays_beside_it(tmp_path):
    ts.save(tmp_path / "model.safetensors", {"w": X})
    assert names_in(tmp_path, ["notes"]) == ["w"]


def test_a_damaged_file_of_a_folder_is_named(tmp_path):
    names_in(tmp_path, ["a", "b"])
    os.truncate(tmp_path / "b.npy", 200)
    with pytest.raises(ts.FormatError, match=r"b\.npy: it is truncated"):
        diff(tmp_path, {"a": X, "b": X})


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "zipped again", "conjugated"])
def test_torch_save_keeps_every_value(tmp_path, torch, form):
    x, path = torch.from_numpy(X), tmp_path / "a.pt"
    saved = {
        "plain": x,
        "offset": x[2:],
        "strided": x.bfloat16()[1:, 8:40:3].T,
        "expanded": x[0, :1].expand(3),
        "fp8": x.to(torch.float8_e4m3fn),
        "parameter": torch.nn.Parameter(x + 1),
        "scalar": torch.tensor(7),
        "mask": x > 0,
        "empty": x[:0],
    }
    if form == "conjugated":
        saved["complex"] = torch.complex(x, x).conj()
    if form == "legacy":
        del saved["fp8"]  # torch cannot read that back itself
    torch.save(saved, path, _use_new_zipfile_serialization=form != "legacy")
    if form in ("deflated", "zipped again"):
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED * (form == "deflated")) as new:
            for name in sorted(members, reverse=True):
                new.writestr(name, members[name])
    with pytest.raises(ts.FormatError, match=r"allow_pickle=True \(--allow-pickle"):
        ts.load(path)
    loaded = ts.load(path, allow_pickle=True)
    assert list(loaded) == list(saved)
    for name, t in saved.items():
        assert f"torch.{loaded[name].dtype}" == str(t.dtype)
        assert loaded[name].tolist() == t.tolist(), name


def test_torch_save_is_read_when_it_is_accessed(tmp_path, torch):
    torch.save({"a": torch.ones(9), "b": torch.ones(3, 3).T}, tmp_path / "a.pt")
    loaded = ts.load(tmp_path / "a.pt", allow_pickle=True)
    os.truncate(tmp_path / "a.pt", 10)
    for name in "ab":
        with pytest.raises(ts.FormatError, match=r"overwritten|truncated"):
            loaded[name]


def test_an_allowed_pickle_still_runs_no_code(tmp_path, torch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    torch.save({"x": torch.ones(2), "y": Trap()}, tmp_path / "a.pt")
    with pytest.raises(ts.FormatError, match=r"mkdir.*weights_only"):
        ts.load(tmp_path / "a.pt", allow_pickle=True)
    assert not (tmp_path / "unpickled").exists()


def test_a_list_that_holds_itself_is_refused(tmp_path, torch):
    endless = [torch.ones(1)]
    endless.append(endless)
    torch.save(endless, tmp_path / "a.pt")
    with pytest.raises(ts.FormatError, match="without end"):
        ts.load(tmp_path / "a.pt", allow_pickle=True)


@pytest.mark.parametrize("version", ["2.5.1", "2.9.1+cu128", "2.10.0a0+git1"])
def test_a_torch_with_a_known_hole_is_refused(tmp_path, torch, monkeypatch, version):
    torch.save(torch.ones(2), tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ts.FormatError, match=f"torch {version[:5]}.*torch>=2.10"):
        ts.load(tmp_path / "a.pt", allow_pickle=True)


def test_a_pickled_checkpoint_in_shards(tmp_path, torch):
    homes = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate("ab", 1)}
    for name, home in homes.items():
        torch.save({name: torch.tensor(ord(name))}, tmp_path / home)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert diff(tmp_path, {"a": np.array(97), "b": np.array(98)}, allow_pickle=True).ok


TAGS = "step={}___rank=0___dump_index={}___name={}"
LAYER = "1.Model-{}.Layer-{}.x"
TOOLS = {
    "sglang's passes": (["Pass00000", "Pass00001"], ["h.0", "h.0:1", "h.0#2", "h.0:1#2"]),
    "sglang's dumper": (
        [
            TAGS.format(0, 2, "q___layer_id=3"),
            TAGS.format(0, 9, "non_intrusive__model.norm.output.0"),
            TAGS.format(0, 10, "non_intrusive__model.norm.output.1"),
            TAGS.format(1, 11, "q___layer_id=3"),
        ],
        ["q.layer_id.3", "model.norm", "model.norm:1", "q.layer_id.3#2"],
    ),
    "tensorrt-llm": 2
    * [
        [
            "1.Model-input.ids",
            *(LAYER.format(n, side) for n in (2, 10) for side in ("input", "output")),
            "1.Model-output.ids",
        ]
    ],
}


@pytest.mark.parametrize("tool", TOOLS)
def test_an_engines_own_dump_has_its_order_of_execution(tmp_path, torch, tool):
    stems, names = TOOLS[tool]
    for number, stem in reversed(list(enumerate(stems))):
        t = torch.tensor([number])
        forms = {"sglang's passes": {"h.0": [t, t]}, "sglang's dumper": {"value": t, "meta": {}}}
        torch.save(forms.get(tool, t), tmp_path / f"{stem}.pt")
    loaded = ts.load(tmp_path, allow_pickle=True)
    assert list(loaded) == names
    assert [t.item() for t in loaded.values()] == sorted(
        list(range(len(stems))) * (len(names) // len(stems))
    )
    for command in (["diff", str(tmp_path), str(tmp_path)], ["show", str(tmp_path)]):
        refused = CliRunner().invoke(app, command)
        assert (refused.exit_code, "--allow-pickle" in refused.output) == (2, True)
        assert CliRunner().invoke(app, [*command, "--allow-pickle"]).exit_code == 0


def write_gguf(path, **options):
    """Each value is a multiple of its block's scale, so Q8_0 holds it exactly."""
    gguf = needs("gguf")
    steps = np.random.default_rng(0).integers(-127, 128, (9000, 32))
    steps[:, 0] = 127
    exact = (steps / 4).astype(np.float32).reshape(-1, 96)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list([f"t{n}" for n in range(2000)])
    writer.add_token_scores([0.5] * 2000)
    writer.add_block_count(3)
    writer.add_tensor("z", X.astype(np.float16))
    for name, kind in (("q", "Q8_0"), ("b", "BF16")):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(exact, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {"z": X.astype(np.float16), "q": exact, "b": exact}


@pytest.mark.heavy
@pytest.mark.parametrize("tensors_a_part", [0, 2])
def test_gguf(tmp_path, tensors_a_part):
    expected = write_gguf(tmp_path / "a.gguf", split_max_tensors=tensors_a_part)
    loaded = ts.load(max(tmp_path.iterdir()))
    assert [(name, t.dtype.name) for name, t in loaded.items()] == [
        ("z", "float16"),
        ("q", "float32"),
        ("b", "bfloat16"),
    ]
    assert diff(expected, loaded, atol=0, rtol=0).ok
    assert loaded.metadata["llama.block_count"] == 3
    assert "tokenizer.ggml.tokens" not in loaded.metadata


@pytest.mark.heavy
def test_a_damaged_gguf_is_refused(tmp_path):
    write_gguf(path := tmp_path / "a.gguf")
    whole = path.read_bytes()
    endless = [
        whole.replace(struct.pack("<IQ", kind, 2000), struct.pack("<IQ", kind, 1 << 60))
        for kind in (6, 8)  # an array of floats, and one of strings
    ]
    for data in (*endless, *(whole[:size] for size in (5, 30, 9000, 40_000, len(whole) - 64))):
        path.write_bytes(data)
        with pytest.raises(ts.FormatError, match="truncated"):
            ts.load(path)
