"""A bad file is a FormatError that names the file and the cause."""

import gzip
import io
import json
import os
import pickle
import random
import struct
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import tenspan as ts
from tenspan.io import npz
from tests.support.common import needs
from tests.support.file_samples import assert_same, npy_bytes, safetensors_bytes, write_checkpoint

X = np.arange(6, dtype="float32")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 9\n" % (b"0" * 64)
FILE_NAMES = ["a.npy", "a.npz", "a.safetensors", "a.safetensors.index.json", "a.bin"]


def written(writer, *arguments, **arrays):
    out = io.BytesIO()
    writer(out, *arguments, **arrays)
    return out.getvalue()


GOOD = {
    "a.npy": written(np.save, X),
    "stored.npz": written(np.savez, x=X),
    "compressed.npz": written(np.savez_compressed, x=X),
    "a.safetensors": safetensors.numpy.save({"x": X}),
}


def load_all(path, **options):
    loaded = ts.load(path, **options)
    return {"x": loaded} if isinstance(loaded, ts.Tensor) else dict(loaded)


def refused(path, cause, data=None, **options):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(ts.FormatError) as raised:
        load_all(path, **options)
    named, _, message = str(raised.value).partition(": ")
    assert named == str(path)
    assert cause in message
    assert message.isprintable()
    assert len(message) < 500


def zipped(members, method=zipfile.ZIP_STORED):
    out = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(out, "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return out.getvalue()


def with_directory_field(archive, offset, layout, value):
    changed = bytearray(archive)
    struct.pack_into(layout, changed, archive.rindex(b"PK\x01\x02") + offset, value)
    return changed


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER, "git lfs pull"),
        *[(pickle.dumps(X, protocol), "pickle") for protocol in (2, 4, 5)],
    ],
    ids=["empty", "lfs", "pickle2", "pickle4", "pickle5"],
)
def test_what_is_found_in_place_of_tensors(tmp_path, name, data, cause):
    refused(tmp_path / name, cause, data)
    refused(tmp_path / name, cause, dtype="uint8")


@pytest.mark.parametrize("name", FILE_NAMES)
def test_other_formats_are_named(tmp_path, name):
    refused(tmp_path / name, "web page", b"<!DOCTYPE html><title>404</title>")
    refused(tmp_path / name, "GGUF", b"GGUF\x03\0\0\0" + bytes(9))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"GGUF\x03\0\0\0", "GGUF"), (gzip.compress(GOOD["a.npy"]), "gzip"), (b"<html>", "web page")],
    ids=["GGUF", "gzip", "html"],  # gzip's bytes hold the time, and xdist needs stable ids
)
def test_other_formats_are_not_raw_just_because_a_dtype_is_named(tmp_path, data, cause):
    refused(tmp_path / "a.bin", cause, data, dtype="uint8")
    assert ts.load(tmp_path / "a.bin", dtype="uint8", shape=len(data)).tolist() == list(data)


def test_a_raw_shape_has_the_same_limits_as_a_header(tmp_path):
    refused(tmp_path / "a.bin", "larger than any memory", b"", dtype="uint8", shape=(0, 10**30))
    refused(tmp_path / "a.bin", "65 axes", b"1", dtype="uint8", shape=(1,) * 65)


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "a.pt", "a.safetensors"])
def test_torch_checkpoints_are_pickles(tmp_path, name, as_zip):
    torch = needs("torch")
    data = io.BytesIO()
    torch.save({"x": torch.ones(4)}, data, _use_new_zipfile_serialization=as_zip)
    refused(tmp_path / name, "pickle", data.getvalue(), dtype="uint8")


def test_object_arrays_are_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    refused(tmp_path / "a.npy", "pickled", written(np.save, np.array([Trap()])))
    refused(tmp_path / "a.npz", "pickled", written(np.savez, x=np.array([Trap()])), dtype="int64")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", GOOD)
def test_every_truncation_is_refused(tmp_path, name):
    for length in range(1, len(GOOD[name])):
        refused(tmp_path / name, "truncated", GOOD[name][:length], mmap=length % 2 == 0)


@pytest.mark.parametrize("name", GOOD)
def test_a_damaged_byte_raises_nothing_else(tmp_path, name):
    rng, refusals = random.Random(0), 0
    for position in range(len(GOOD[name])):
        data = bytearray(GOOD[name])
        data[position] ^= rng.choice([1, 0x80, rng.randrange(1, 256)])
        (tmp_path / name).write_bytes(data)
        try:
            loaded = load_all(tmp_path / name)
        except ts.FormatError:
            refusals += 1
        else:
            if name.endswith(".npz"):  # the only format with a checksum
                assert_same(loaded["x"], X)
    assert refusals > len(GOOD[name]) / 4


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (npy_bytes("<f4", (10**12,), bytes(8)), "takes 4000000000000 bytes, and 8 follow"),
        (npy_bytes("<f4", (1,), bytes(8)), "takes 4 bytes, and 8 follow"),
        (GOOD["a.npy"] * 2, "appended"),
        (npy_bytes("<f4", (-2, -1), bytes(8)), "lengths from 0 up"),
        (npy_bytes("<f4", (2.0,), bytes(8)), "lengths from 0 up"),
        (npy_bytes("<f4", (True,), bytes(4)), "lengths from 0 up"),
        (npy_bytes("<f4", f"(0x{'f' * 9000},)", b""), "larger than any memory"),
        (npy_bytes("<f4", (2**62, 2**62, 0), b""), "larger than any memory"),
        (npy_bytes("<f4", (1,) * 65, bytes(4)), "limit of 64"),
        (npy_bytes("<f4", "(" * 9000, b""), "not a dict"),
        (npy_bytes("<f4", "-" * 9000 + "1", b""), "not a dict"),
        (npy_bytes("<f4", "print(1)", b""), "not a dict"),
        (npy_bytes("\x1b[2J", (1,), bytes(4)), "unknown type"),
        (npy_bytes(None, (1,), bytes(8)), "unknown type"),
        (written(np.save, np.zeros(2, "i4,f4")), "records"),
        (written(np.save, np.zeros(2, "datetime64[s]")), "datetime64"),
        (npy_bytes("<f4", f"{10**400}+1j", b""), "not a dict"),
        (npy_bytes("<f4", [1], bytes(4)), "not a dict"),
        (npy_bytes("<f4L", (1,), bytes(4)), "unknown type"),
        (npy_bytes("f4," * 300, (1,), bytes(4)), "no dtype"),
        (GOOD["a.npy"].replace(b"\x01\x00", b"\x01\x07", 1), "version 1.7"),
        (b"\x93NUMPY\x04\x00" + bytes(64), "version 4.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "over the limit of 65536"),
        (b"1.0 2.0 3.0\n4.0 5.0 6.0\n", "does not begin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_npy_header_that_lies(tmp_path, data, cause):
    refused(tmp_path / "a.npy", cause, data)
    refused(tmp_path / "a.npz", cause, zipped([("x.npy", data)]))
    refused(tmp_path / "a.npz", cause, zipped([("x.npy", data)], zipfile.ZIP_DEFLATED))


def tensor(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "nbytes", "cause"),
    [
        ({"x": tensor(shape=[10**12])}, 8, "takes 4000000000000 bytes, but the header gives it 8"),
        ({"x": tensor(offsets=[0, 10**600])}, 8, "gives it 1000"),
        ({"x": tensor(offsets=[10**600, 10**600 + 8])}, 8, "truncated"),
        ({"x": tensor()}, 9, "1 bytes follow"),
        ({"x": tensor(offsets=[4, 12])}, 12, "offset"),
        ({"x": tensor(), "y": tensor()}, 8, "offset"),
        ({"\x1b[2J": tensor(offsets=[4, 12])}, 12, "offset"),
        ({"x": tensor(shape=[-1, -2])}, 8, "not valid"),
        ({"x": tensor(shape="ab")}, 8, "not valid"),
        ({"x": tensor(shape=[0, 2**62, 2**62], offsets=[0, 0])}, 0, "larger than any memory"),
        ({"x": tensor(shape=[1] * 64 + [2])}, 8, "limit of 64"),
        ({"x": tensor(dtype="F31")}, 8, "F31"),
        ({"x": tensor("F6_E2M3", [4], [0, 3])}, 3, "no dtype"),
        ({"x": 5}, 0, "not valid"),
        ({"x": ["F32", [2], [0, 8]]}, 8, "JSON"),
        ({"__metadata__": {"step": 5}}, 0, "not valid"),
        ('{"x": %s, "x": %s}' % (2 * (json.dumps(tensor()),)), 8, "names 'x' twice"),
        ("[]", 0, "not a JSON object"),
        ('{"x": ' + "[" * 100_000, 0, "not JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_safetensors_header_that_lies(tmp_path, header, nbytes, cause):
    refused(tmp_path / "a.safetensors", cause, safetensors_bytes(header, bytes(nbytes)))


def test_headers_over_the_limit_are_not_read(tmp_path):
    size = 100_000_001
    directory_end = struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, size, 0, 0)
    for name in ("a.safetensors", "a.npz", "a.safetensors.index.json"):
        with (tmp_path / name).open("wb") as sparse:
            sparse.write(size.to_bytes(8, "little"))
            sparse.seek(size)
            sparse.write(directory_end)
        refused(tmp_path / name, "over the limit of 100000000")


def test_a_member_may_not_expand_past_the_limit(tmp_path, monkeypatch):
    claim = zipped([("x.npy", npy_bytes("u1", (2**31,), b""))], zipfile.ZIP_DEFLATED)
    refused(tmp_path / "a.npz", "limit of 1 GiB", with_directory_field(claim, 24, "<L", 2**31))
    refused(tmp_path / "a.npz", "cannot hold", with_directory_field(claim, 24, "<L", 2**29))

    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros(1 << 20, "uint8"))
    np.savez_compressed(tmp_path / "ramp.npz", x=np.arange(1 << 17))
    assert ts.load(tmp_path / "zeros.npz")["x"].size == 1 << 20
    monkeypatch.setattr(npz, "ANY_RATIO_BYTES", 1 << 19)
    with pytest.raises(ts.FormatError, match="over the limit"):
        ts.load(tmp_path / "zeros.npz")
    assert ts.load(tmp_path / "ramp.npz")["x"].size == 1 << 17


def test_a_zip_that_is_not_an_ordinary_npz(tmp_path):
    path, member = tmp_path / "a.npz", ("x.npy", GOOD["a.npy"])
    refused(path, "two tensors named 'x'", zipped([member, member]))
    refused(path, "no .npy file", zipped([("notes.txt", "")]))
    refused(path, "not deflate", zipped([member], zipfile.ZIP_BZIP2))
    refused(path, "encrypted", with_directory_field(zipped([member]), 8, "<H", 1))
    refused(path, "past the end", with_directory_field(zipped([member]), 20, "<L", 10**6))


def test_a_damaged_directory_hides_no_tensor(tmp_path):
    archive = written(np.savez, x=X, y=X)
    name = archive.rindex(b"x.npy")
    refused(tmp_path / "a.npz", "differ", archive[:name] + b"x.npq" + archive[name + 5 :])
    long_comment = archive[: name - 14] + b"\xff" + archive[name - 13 :]
    refused(tmp_path / "a.npz", "1 of its 2 members", long_comment)
    refused(tmp_path / "a.npz", "none of its members", archive[:-18] + bytes(18))


def test_a_damaged_zip64_directory_hides_no_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    archive = bytearray(written(np.savez, x=X, y=X))
    archive[-14:-10] = b"\xff" * 4  # the counts, as from 65,535 members on
    (tmp_path / "a.npz").write_bytes(archive)
    assert list(load_all(tmp_path / "a.npz")) == ["x", "y"]
    archive[archive.rindex(b"x.npy") - 14] = 0xFF  # a comment that swallows the next member
    refused(tmp_path / "a.npz", "1 of its 2 members", archive)


def test_a_member_that_cannot_be_looked_into_is_not_left_out(tmp_path):
    archive = zipped([("x.npy", GOOD["a.npy"]), ("y", GOOD["a.npy"])])
    refused(tmp_path / "a.npz", "'y': it is encrypted", with_directory_field(archive, 8, "<H", 1))
    (tmp_path / "a.npz").write_bytes(written(np.savez, x=X))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as more:
        more.writestr("y", GOOD["a.npy"], zipfile.ZIP_BZIP2)
    refused(tmp_path / "a.npz", "'y': it uses zip method 12")


def test_what_zipfile_quotes_is_cut_short(tmp_path):
    archive = written(np.savez, x=np.zeros(500))
    refused(tmp_path / "a.npz", "damaged", archive[:26] + b"\x00\x08" + archive[28:])


def test_damage_deep_in_a_stored_member_is_found(tmp_path, device):
    data = bytearray(written(np.savez, x=np.zeros(100_000)))
    data[len(data) // 2] = 1
    refused(tmp_path / "a.npz", "CRC", data, device=device)


def test_a_raw_dump_must_fit(tmp_path):
    path = tmp_path / "a.bin"
    refused(path, "dtype=", bytes(10))
    refused(path, "10 bytes are not a whole number of float32", dtype="float32")
    refused(path, "shape (2, 3) of int16 takes 12 bytes", dtype="int16", shape=(2, 3))
    refused(path, "whole rows", dtype="int16", shape=(-1, 3))
    with pytest.raises(ValueError, match="at most one -1"):
        ts.load(path, dtype="int16", shape=(-1, -1))


def test_a_missing_file_and_a_pipe(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.npy"):
        ts.load(tmp_path / "a.npy")
    os.mkfifo(tmp_path / "a.npy")
    refused(tmp_path / "a.npy", "not a regular file")


def test_a_broken_checkpoint_is_refused_when_opened(tmp_path):
    index, _ = write_checkpoint(tmp_path)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(LFS_POINTER)
    with pytest.raises(ts.FormatError, match=r"00002-of-00002\.safetensors: .*LFS"):
        ts.load(tmp_path)
    shard.write_bytes(GOOD["a.safetensors"])
    refused(index, f"puts 'b' in the shard '{shard.name}', which lacks it")
    shard.unlink()
    refused(index, f"'{shard.name}' is missing")
    refused(index, "no weight_map", b'{"hidden_size": 768}')
    refused(index, "not JSON", b'{"weight_map": {')
    index.unlink()
    refused(tmp_path, "but no *.safetensors.index.json")


@pytest.mark.parametrize("home", ["../a.safetensors", "sub/../../a.safetensors", "{outside}"])
def test_a_shard_name_may_not_leave_the_folder(tmp_path, home):
    (outside := tmp_path / "a.safetensors").write_bytes(GOOD["a.safetensors"])
    (tmp_path / "model/sub").mkdir(parents=True)
    index = json.dumps({"weight_map": {"x": home.format(outside=outside)}})
    refused(tmp_path / "model/model.safetensors.index.json", "leaves the folder", index.encode())


@pytest.mark.parametrize("home", ["", ".", "a\0b", "x" * 5000, "\ud800"], ids=range(5))
def test_a_shard_name_that_is_no_file(tmp_path, home):
    index = json.dumps({"weight_map": {"x": home}})
    refused(tmp_path / "model.safetensors.index.json", "is missing", index.encode())


def test_a_checkpoint_saved_both_whole_and_in_shards_must_be_named(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(GOOD["a.safetensors"])
    refused(tmp_path, "both model.safetensors and model.safetensors.index.json")


def test_a_folder_without_one_checkpoint(tmp_path):
    refused(tmp_path, "name a file")
    (tmp_path / "pytorch_model.bin").touch()
    refused(tmp_path, "pickle")
    (tmp_path / "a.safetensors").symlink_to("gone")
    refused(tmp_path, "broken link")
    (tmp_path / "b.safetensors").touch()
    refused(tmp_path, "several checkpoints")
