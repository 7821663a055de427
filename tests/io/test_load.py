"""Ordinary files load. NumPy and safetensors write them."""

import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tenspan as ts
from tenspan.ops.transfer import staging
from tests.support.common import needs, run_python
from tests.support.file_samples import (
    MATRIX,
    NARROW,
    NUMPY_DTYPES,
    SAVERS,
    assert_same,
    each_container,
    noise,
    npy_bytes,
    safetensors_bytes,
    write_checkpoint,
)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", 128)
    monkeypatch.setattr(staging, "BACKLOG_BYTES", 256)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_either_byte_order_and_fortran_order_load(tmp_path, device, dtype, small_pieces):
    expected = noise((5, 7, 3), dtype)
    layouts = {
        f"{order}{swap}": expected.astype(expected.dtype.newbyteorder(swap), order=order)
        for order in "CF"
        for swap in "LB"
    }
    np.savez(tmp_path / "stored.npz", **layouts)
    np.savez_compressed(tmp_path / "compressed.npz", **layouts)
    for name, stored in layouts.items():
        np.save(tmp_path / "a.npy", stored)
        for t in (
            ts.load(tmp_path / "a.npy", device=device),
            ts.load(tmp_path / "stored.npz", device=device)[name],
            ts.load(tmp_path / "compressed.npz", device=device)[name],
        ):
            assert (t.device.kind, t.is_contiguous, t.readonly) == (device, True, False)
            assert_same(t, expected)


@given(
    hnp.arrays(st.sampled_from(NUMPY_DTYPES), hnp.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    st.sampled_from("CF"),
    st.booleans(),
)
def test_any_npy_loads(tmp_path_factory, expected, version, order, mmap):
    path = tmp_path_factory.mktemp("npy") / "a.npy"
    with path.open("wb") as out:
        np.lib.format.write_array(out, expected.copy(order), version)
    t = ts.load(path, mmap=mmap)
    assert t.readonly == mmap
    assert_same(t, expected)


@each_container
@pytest.mark.parametrize("nbytes", [(256 << 10) + 1, (5 << 20) + 12345])
def test_threads_read_every_byte(tmp_path, device, name, nbytes):
    expected = np.arange(nbytes // 4 + 1, dtype="uint32").view("uint8")[:nbytes] >> 5
    SAVERS[name](tmp_path / name, {"before": noise(3, "uint8"), "x": expected})
    assert_same(ts.load(tmp_path / name, device=device)["x"], expected)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("order", "CF")
def test_ml_dtypes_files_need_their_type_named(tmp_path, device, dtype, order, small_pieces):
    expected = noise((3, 7, 11), "float32").astype(getattr(ml_dtypes, dtype), order=order)
    np.save(tmp_path / "a.npy", expected)
    assert_same(ts.load(tmp_path / "a.npy", dtype=dtype, device=device), expected)
    with pytest.raises(ts.FormatError, match=r"a\.npy.*untyped.*dtype="):
        ts.load(tmp_path / "a.npy")


def test_a_mapping_applies_dtype_to_untyped_entries_only(tmp_path):
    half, quarter = MATRIX.astype(ml_dtypes.bfloat16), MATRIX.astype(ml_dtypes.float8_e4m3fn)
    np.savez(tmp_path / "a.npz", half=half, ids=np.arange(3, dtype="int16"), quarter=quarter)
    tensors = ts.load(tmp_path / "a.npz", dtype=ts.bfloat16)
    assert_same(tensors["half"], half)
    assert_same(tensors["ids"], np.arange(3, dtype="int16"))
    assert tensors._describe("quarter") == ((4, 6), None)
    with pytest.raises(ts.FormatError, match=r"'quarter'.*8-bit.*bfloat16 has 16"):
        tensors["quarter"]


@pytest.mark.parametrize(
    ("descr", "dtype"),
    [
        *[(code, None) for code in ("?", "u1", "i1", "i4", "i8", "f2", "f4")],
        ("x", ml_dtypes.float8_e4m3fn),
        ("x", ml_dtypes.bfloat16),
        ("|V2", ml_dtypes.bfloat16),
        ("|V1", ml_dtypes.float8_e4m3fn),
    ],
)
def test_tensorrt_llm_dialects_load(tmp_path, descr, dtype):
    expected = MATRIX.astype(dtype or descr)
    (tmp_path / "a.npy").write_bytes(npy_bytes(descr, "(4, 6)", expected.tobytes()))
    assert_same(ts.load(tmp_path / "a.npy", dtype=dtype), expected)


def test_tensorrt_llm_packs_its_4_bit_type(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_bytes("x", "(4, )", b"\x21\xf3"))
    assert ts.load(tmp_path / "a.npy", dtype=ts.int4).tolist() == [1, 2, 3, -1]
    with pytest.raises(ts.FormatError, match="4-bit elements"):
        ts.load(tmp_path / "a.npy", dtype=ts.bfloat16)


def test_python_2_lengths_load(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_bytes("<f4", "(4L, 6L)", MATRIX.tobytes()))
    assert_same(ts.load(tmp_path / "a.npy"), MATRIX)


def test_dtype_and_shape_must_agree_with_a_typed_file(tmp_path):
    np.save(path := tmp_path / "a.npy", MATRIX)
    assert_same(ts.load(path, dtype="float32", shape=(4, -1)), MATRIX)
    with pytest.raises(ValueError, match="holds float32, not int32"):
        ts.load(path, dtype="int32")
    with pytest.raises(ValueError, match=r"shape \(4, 6\), not \(6, 4\)"):
        ts.load(path, shape=(6, 4))
    np.savez(tmp_path / "a.npz", x=MATRIX)
    with pytest.raises(ValueError, match="for raw dumps"):
        ts.load(tmp_path / "a.npz", shape=24)


@pytest.mark.parametrize("shape", [None, 24, (4, 6), [2, -1, 3]])
def test_raw_dumps_load(tmp_path, device, shape):
    MATRIX.tofile(tmp_path / "layer.0")
    t = ts.load(tmp_path / "layer.0", dtype=ts.float32, shape=shape, device=device)
    assert_same(t, MATRIX.reshape(shape or -1))


def test_token_ids_that_begin_like_safetensors_are_raw(tmp_path):
    ids = np.array([9, int.from_bytes(b'{"', "little"), ord("}"), 5], "int64")
    ids.tofile(tmp_path / "ids.bin")
    assert_same(ts.load(tmp_path / "ids.bin", dtype="int64"), ids)


def test_a_raw_dump_may_end_inside_a_byte(tmp_path, device):
    (tmp_path / "a.bin").write_bytes(b"\x21\x0f")
    assert ts.load(tmp_path / "a.bin", dtype="int4", shape=3, device=device).tolist() == [1, 2, -1]


@pytest.mark.parametrize("data", [b"\x93NUMPY\x01\x00", b"PK\x03\x04", b"\x80\x04N.", b""])
def test_an_exact_shape_makes_any_bytes_raw(tmp_path, data):
    (tmp_path / "a.bin").write_bytes(data)
    assert bytes(ts.load(tmp_path / "a.bin", dtype="uint8", shape=len(data)).tolist()) == data


@each_container
@pytest.mark.parametrize("new_name", ["A{SUFFIX}", "blob", "a.bin", "a.npy"])
def test_the_name_need_not_be_usual(tmp_path, name, new_name):
    SAVERS[name](path := tmp_path / name, {"x": MATRIX})
    path = path.rename(tmp_path / new_name.format(SUFFIX=path.suffix.upper()))
    for spelling in (path, str(path), bytes(path)):
        assert_same(ts.load(spelling, dtype=MATRIX.dtype)["x"], MATRIX)


def test_every_type_that_torch_saves_loads(tmp_path, device):
    torch, writer = needs("torch"), needs("safetensors.torch")
    names = [name for name in NUMPY_DTYPES + NARROW if "4_" not in name and "int4" not in name]
    names.remove("complex128")
    arrays = {name: noise((3, 4), "float32").astype(name) for name in names}
    tensors = {
        name: torch.from_numpy(array.view("uint8")).view(getattr(torch, name))
        for name, array in arrays.items()
    }
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    writer.save_file(tensors | {"f4": pairs}, tmp_path / "a.safetensors", {"format": "pt"})
    loaded = ts.load(tmp_path / "a.safetensors", device=device)
    assert loaded.metadata == {"format": "pt"}
    assert loaded["f4"].tolist() == [[0.5, 1, 6, -6]]
    for name, expected in arrays.items():
        assert_same(loaded[name], expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_unaligned_safetensors_load_and_compute(tmp_path, mmap):
    x = noise((64, 33), "float32")
    header = json.dumps({"x": {"dtype": "F32", "shape": x.shape, "data_offsets": [0, x.nbytes]}})
    header += " " * (1 - len(header) % 2)
    (path := tmp_path / "a.safetensors").write_bytes(safetensors_bytes(header, x.tobytes()))
    t = ts.load(path, mmap=mmap)["x"]
    assert t.ptr % 2 == mmap
    assert_same(t.permute(1, 0).copy(), x.T)
    assert_same(t.astype("bfloat16"), x.astype(ml_dtypes.bfloat16))
    assert_same(t**2, x * x)
    assert ts.compare(t, x, atol=0)
    assert ts.compare_logits(t, x).kl.max() < 1e-7
    assert not ts.compare(t, x + 1)
    ts.save(tmp_path / "b.npy", t[::2])
    assert_same(np.load(tmp_path / "b.npy"), x[::2])


def test_other_zip_members_do_not_get_in_the_way(tmp_path):
    np.savez(path := tmp_path / "a.npz", **{"h/0": MATRIX, "prompt": "hello"})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "notes")
        archive.writestr("__MACOSX/h/._0.npy", "attributes")
        archive.comment = b"made by a zip tool"
    tensors = ts.load(path)
    assert (list(tensors), tensors.metadata) == (["h/0", "prompt"], {})
    assert_same(tensors["h/0"], MATRIX)
    with pytest.raises(ts.FormatError, match=r"'prompt'.*<U5"):
        tensors["prompt"]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_array_in_a_zip_is_found_whatever_its_suffix(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w", method) as archive:
        for number, name in enumerate(["a.npy", "B.NPY", "c", "d.bin"]):
            archive.writestr(name, npy_bytes("|u1", (1,), bytes([number])))
        archive.writestr("notes.txt", "no array")
    found = {name: t.item() for name, t in ts.load(path).items()}
    assert found == {"a": 0, "B": 1, "c": 2, "d.bin": 3}


def test_a_sharded_checkpoint_loads_by_folder_or_index(tmp_path, device):
    index, arrays = write_checkpoint(tmp_path)
    index.write_text(index.read_text(), encoding="utf-8-sig")
    (tmp_path / "._model.safetensors.index.json").write_text("attributes")
    for path in (tmp_path, index):
        tensors = ts.load(path, device=device)
        assert list(tensors) == list(arrays)
        assert tensors.metadata == {"format": "pt", "total_size": 72}
        for name, expected in arrays.items():
            assert_same(tensors[name], expected)


def test_a_hugging_face_cache_loads_through_its_links(tmp_path):
    for folder in ("blobs", "refs", "snapshots/abc", "snapshots/older"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "refs/main").write_text("abc")
    index, arrays = write_checkpoint(snapshot := tmp_path / "snapshots/abc")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / f"blobs/{number}")
        file.symlink_to(f"../../blobs/{number}")
    for path in (tmp_path, snapshot, index):
        assert_same(ts.load(path, mmap=True)["b"], arrays["b"])


@pytest.mark.parametrize("name", ["model", "adapter_model", "model-00001-of-00001"])
def test_a_folder_with_one_file_needs_no_index(tmp_path, name):
    safetensors.numpy.save_file({"x": MATRIX}, tmp_path / f"{name}.safetensors")
    assert_same(ts.load(tmp_path)["x"], MATRIX)


def test_importing_tenspan_imports_no_format_library():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import tenspan
        print((set(sys.modules) - before) & {"json", "zipfile", "safetensors", "ml_dtypes"})
    """
    assert run_python(code) == "set()"
