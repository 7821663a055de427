"""What `save` writes, as NumPy and safetensors read it."""

import os
import signal
import stat
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tenspan as ts
from tenspan.io import writing
from tenspan.io.atomic import replacing
from tests.support.common import needs, run_python
from tests.support.file_samples import NARROW, NUMPY_DTYPES, assert_same, noise, write_checkpoint

MATRIX = np.arange(6.0).reshape(2, 3)
READERS = {"a.npz": lambda path: dict(np.load(path)), "a.safetensors": safetensors.numpy.load_file}
each_container = pytest.mark.parametrize("name", READERS)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_any_strides_and_aliases_are_saved(tmp_path, device, dtype, monkeypatch):
    monkeypatch.setattr(writing, "PIECE_BYTES", 48)
    array = noise((5, 7), dtype)
    t = ts.asarray(array).to(device)
    cases = {
        "whole": (t, array),
        "alias": (t, array),
        "transposed": (t.permute(1, 0), array.T),
        "backwards": (t[::-1, 1::2], array[::-1, 1::2]),
        "repeated": (t[0].broadcast_to((3, 7)), np.broadcast_to(array[0], (3, 7))),
        "scalar": (t[2, 2], array[2, 2, ...]),
        "empty": (t[:0], array[:0]),
    }
    for name in ["a.npz"] if dtype == "complex128" else READERS:
        ts.save(tmp_path / name, {key: view for key, (view, _) in cases.items()})
        found = READERS[name](tmp_path / name)
        for key, (_, expected) in cases.items():
            assert_same(found[key], expected)
    view, expected = cases["backwards"]
    ts.save(tmp_path / "a.npy", view)
    assert_same(np.load(tmp_path / "a.npy"), expected)
    ts.save(tmp_path / "a.BIN", view)
    assert (tmp_path / "a.BIN").read_bytes() == expected.tobytes()


names = st.text('ab./\\" \n\x1bé层🙂', max_size=8)
arrays = hnp.arrays(
    st.sampled_from(["uint8", "float16", ">i4", "float64"]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)


@each_container
@given(st.dictionaries(names, arrays, max_size=5), st.dictionaries(names, names, max_size=2))
def test_order_names_and_metadata_come_back(tmp_path, name, saved, metadata):
    ts.save(tmp_path / name, saved, metadata=metadata)
    loaded, found = ts.load(tmp_path / name), READERS[name](tmp_path / name)
    assert (list(loaded), loaded.metadata, found.keys()) == (list(saved), metadata, saved.keys())
    for key, array in saved.items():
        expected = array.astype(array.dtype.newbyteorder("="))
        assert_same(loaded[key], expected)
        assert_same(found[key], expected)


def test_safetensors_are_aligned_and_hold_only_the_given_metadata(tmp_path):
    path = tmp_path / "a.safetensors"
    ts.save(path, {"z": np.ones(3, "int8"), "y": np.ones(1, "float16"), "x": MATRIX})
    assert [t.ptr * 8 % t.dtype.bits for t in ts.load(path, mmap=True).values()] == [0, 0, 0]
    assert safetensors.safe_open(path, "numpy").metadata() is None
    ts.save(path, {"x": MATRIX}, metadata={"format": "pt"})
    assert safetensors.safe_open(path, "numpy").metadata() == {"format": "pt"}


@pytest.mark.parametrize("dtype", [name for name in NARROW if "int4" not in name])
def test_torch_reads_the_narrow_floats(tmp_path, device, dtype):
    torch, reader = needs("torch"), needs("safetensors.torch")
    expected = noise((4, 6), "float32").astype(getattr(ml_dtypes, dtype))
    t = ts.asarray(expected, device=device, copy=True)
    ts.save(tmp_path / "a.safetensors", {"x": t.permute(1, 0)})
    found, bits = reader.load_file(tmp_path / "a.safetensors")["x"], expected.T.copy().view("u1")
    if dtype == "float4_e2m1fn":
        bits, dtype = bits[:, ::2] | bits[:, 1::2] << 4, "float4_e2m1fn_x2"
    assert found.dtype == getattr(torch, dtype)
    assert_same(found.view(torch.uint8).numpy(), bits)


def test_a_torch_state_dict_with_tied_weights_is_saved(tmp_path):
    weight = needs("torch").nn.Parameter(needs("torch").tensor(MATRIX))
    ts.save(tmp_path / "a.safetensors", {"embed": weight, "head": weight.T})
    assert_same(safetensors.numpy.load_file(tmp_path / "a.safetensors")["head"], MATRIX.T)


def test_the_spare_half_of_a_last_byte_is_zero(tmp_path, device):
    ts.save(tmp_path / "a.raw", ts.asarray([1, 2, 3, 7], ts.int4, device=device)[:3])
    assert (tmp_path / "a.raw").read_bytes() == b"\x21\x03"


@pytest.mark.gpu
def test_saving_waits_for_pending_work(tmp_path):
    with ts.Stream():
        host = ts.full(1 << 24, 3, device="cuda").to("pinned")
    ts.save(tmp_path / "a.npy", host)
    assert (np.load(tmp_path / "a.npy") == 3).all()


@each_container
@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_can_be_saved_over_itself(tmp_path, name, mmap):
    ts.save(path := tmp_path / name, {"b": MATRIX, "a": MATRIX.T}, metadata={"step": "5"})
    tensors = ts.load(path, mmap=mmap)
    held = tensors["a"]
    ts.save(path, tensors)
    for found in (held, tensors["a"], READERS[name](path)["a"]):
        assert_same(found, MATRIX.T)
    assert (list(ts.load(path)), ts.load(path).metadata) == (["b", "a"], {"step": "5"})
    ts.save(path, tensors, metadata={})
    assert ts.load(path).metadata == {}


@each_container
def test_a_checkpoint_can_be_merged(tmp_path, name):
    index, expected = write_checkpoint(tmp_path)
    ts.save(tmp_path / name, ts.load(index))
    assert_same(READERS[name](tmp_path / name)["b"], expected["b"])


def test_a_lazy_mapping_is_saved_one_tensor_at_a_time(tmp_path):
    np.savez(tmp_path / "a.npz", *[np.zeros(1 << 20, "uint8")] * 8)
    code = f"""
        import tenspan as ts
        ts.save({str(tmp_path / "a.safetensors")!r}, ts.load({str(tmp_path / "a.npz")!r}))
        print(ts.memory_stats("cpu").peak)
    """
    assert int(run_python(code)) == 1 << 20


@pytest.mark.parametrize(
    ("name", "value", "metadata", "error", "message"),
    [
        ("a.npy", ts.zeros(2, "bfloat16"), None, TypeError, r"bfloat16; use \.safetensors"),
        ("a.npz", {"x": ts.zeros(2, "float8_e5m2")}, None, TypeError, r"'x'.*use \.safetensors"),
        ("a.npy", ts.zeros(2, "int4"), None, TypeError, r"astype\('int8'\)"),
        ("a.safetensors", {"x": ts.zeros(2, "uint4")}, None, TypeError, r"astype\('int8'\)"),
        ("a.safetensors", {"x": np.ones(2, complex)}, None, TypeError, r"use \.npz"),
        ("a.safetensors", {"x": ts.zeros(3, "float4_e2m1fn")}, None, ValueError, "even number"),
        ("a.safetensors", {"__metadata__": MATRIX}, None, ValueError, "choose another"),
        ("a.safetensors", MATRIX, None, TypeError, "named tensors"),
        ("a.safetensors", {0: MATRIX}, None, TypeError, "must be a string"),
        ("a.safetensors", {"x": MATRIX, "y": None}, None, TypeError, "'y'"),
        ("a.safetensors", {"x": MATRIX}, {"step": 5}, TypeError, "strings"),
        ("a.npz", {"x": MATRIX}, {"note": "x" * 70_000}, ValueError, r"use \.safetensors"),
        ("a.npz", {"x\0y": MATRIX}, None, ValueError, "cannot be named"),
        ("a.npz", {"x": MATRIX, "x.npy": MATRIX}, None, ValueError, "NumPy would read 'x'"),
        ("a.npy", {"x": MATRIX}, None, TypeError, "one tensor"),
        ("a.npy", MATRIX, {"step": "5"}, ValueError, "no room for metadata"),
        ("a.pt", MATRIX, None, ValueError, "cannot tell a format"),
    ],
)
def test_a_refused_save_changes_nothing(tmp_path, name, value, metadata, error, message):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(error, match=message):
        ts.save(tmp_path / name, value, metadata=metadata)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {name: b"old"}


@pytest.mark.parametrize("name", ["a.npy", *READERS])
@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_stops_half_way_leaves_the_old_file(tmp_path, name, killed):
    """Past a size limit, the kernel fails the write, or kills the process in the middle of it."""
    (path := tmp_path / name).write_bytes(b"old")
    code = f"""
        import resource, signal, tenspan as ts
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        t = ts.zeros(1 << 20)
        ts.save({str(path)!r}, {"t" if name == "a.npy" else "{'x': t}"})
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert path.read_bytes() == b"old"
    leftovers = [file.stat().st_size for file in tmp_path.iterdir() if file != path]
    if killed:
        assert (done.returncode, leftovers) == (-signal.SIGXFSZ, [1 << 20])
    else:
        assert f"File too large: '{path}'" in done.stderr
        assert leftovers == []


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    path, before = tmp_path / "a.safetensors", os.umask(0o027)
    try:
        ts.save(path, {"x": MATRIX})
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        ts.save(path, {"x": MATRIX})
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(before)


def test_saving_follows_symbolic_links(tmp_path):
    (tmp_path / "blobs").mkdir()
    (link := tmp_path / "a.npy").symlink_to("blobs/1234")
    for array in (MATRIX, MATRIX + 1):  # the link dangles at first
        ts.save(link, array)
        assert link.is_symlink()
        assert_same(np.load(tmp_path / "blobs/1234"), array)


def test_errors_name_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/a\.npy"):
        ts.save(tmp_path / "absent/a.npy", MATRIX)
    (tmp_path / "a.npy").mkdir()
    with pytest.raises(IsADirectoryError, match=r"a\.npy"):
        ts.save(tmp_path / "a.npy", MATRIX)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with replacing(pipe) as target:
        target.write_bytes(b"new")
    assert os.read(reader, 9) == b"new"
    os.close(reader)
    assert pipe.is_fifo()
