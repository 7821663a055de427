"""An open file of tensors: lazy reads, changes behind it, threads, forks and `mmap`."""

import gc
import mmap
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tenspan as ts
from tests.support.file_samples import (
    MATRIX,
    SAVERS,
    assert_same,
    each_container,
    noise,
)


@each_container
def test_a_mapping_reads_only_on_access(tmp_path, name):
    SAVERS[name](tmp_path / name, {"x": np.ones((512, 512), "float32")})
    with ts.track_allocations() as log:
        tensors = ts.load(tmp_path / name)
        assert (len(tensors), list(tensors), tensors.metadata) == (1, ["x"], {})
        assert "x" in tensors
        assert "y" not in tensors
        assert tensors._describe("x") == ((512, 512), ts.float32)
        tensors["x"].fill(0)
    assert not log.live
    assert tensors["x"][5, 5].item() == 1
    assert tensors.get("y") is None
    with pytest.raises(TypeError, match="use its path"):
        pickle.dumps(tensors)


@each_container
def test_a_mapping_reads_the_file_as_it_was_opened(tmp_path, name):
    SAVERS[name](path := tmp_path / name, {"x": MATRIX})
    tensors = ts.load(path)
    ts.save(path, {"x": MATRIX + 1})
    assert_same(tensors["x"], MATRIX)
    path.unlink()
    assert_same(tensors["x"], MATRIX)


@each_container
@pytest.mark.parametrize("kept", [0.1, 1])
def test_overwriting_in_place_is_noticed(tmp_path, name, kept):
    SAVERS[name](path := tmp_path / name, {"x": MATRIX})
    os.utime(path, (0, 0))
    views = [ts.load(path), ts.load(path), ts.load(path, mmap=True)]
    views[0]["x"]
    path.write_bytes(bytes(int(path.stat().st_size * kept)))
    for tensors in views:
        with pytest.raises(ts.FormatError, match="overwritten in place"):
            tensors["x"]


@each_container
def test_no_descriptor_is_left_open(tmp_path, name, no_gc):
    SAVERS[name](path := tmp_path / name, {"x": MATRIX})
    before = len(os.listdir("/proc/self/fd"))
    ts.load(path)["x"]
    assert len(os.listdir("/proc/self/fd")) == before
    with ts.load(path) as tensors:
        tensors["x"]
    assert len(os.listdir("/proc/self/fd")) == before
    with pytest.raises(ValueError, match="closed"):
        tensors["x"]


@pytest.mark.parametrize("step", [1, -1, 7])
def test_many_small_tensors_load_in_any_order(tmp_path, step, device):
    sizes = [(), (1000,), (3, 7), (0,), (2047,), (2049,), (5, 200), (1,)]
    arrays = {f"t{n}": noise(sizes[n % 8], "int32") ^ n for n in range(120)}
    arrays["wide"] = noise(9, "int16").view(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({n: np.asarray(a) for n, a in arrays.items()}, tmp_path / "a.st")
    tensors = ts.load(tmp_path / "a.st", device=device)
    names = list(tensors)
    loaded = {name: tensors[name] for name in [names[n * step % 121] for n in range(121)]}
    for name, expected in arrays.items():
        assert_same(loaded[name], np.asarray(expected))


def test_an_overwrite_is_noticed_though_the_tensor_was_read_ahead(tmp_path):
    ts.save(path := tmp_path / "a.safetensors", {f"t{n}": MATRIX for n in range(9)})
    os.utime(path, (0, 0))
    tensors = ts.load(path)
    for name in ("t0", "t1", "t2"):
        assert_same(tensors[name], MATRIX)
    path.write_bytes(path.read_bytes())
    with pytest.raises(ts.FormatError, match="overwritten in place"):
        tensors["t3"]


def read_all(tensors, arrays):
    for name, expected in list(arrays.items()) * 5:
        assert_same(tensors[name], expected)


@each_container
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_children_share_a_mapping(tmp_path, name):
    arrays = {f"t{n}": noise(20_000 + n, "int16") for n in range(4)}
    SAVERS[name](tmp_path / name, arrays)
    tensors = ts.load(tmp_path / name)
    child = multiprocessing.get_context("fork").Process(target=read_all, args=(tensors, arrays))
    child.start()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(read_all, [tensors] * 3, [arrays] * 3))
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("call", "mapped"), [((os, "pread"), False), ((mmap, "mmap"), True)], ids=["read", "mapped"]
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_a_thread_reads_can_read_too(tmp_path, monkeypatch, call, mapped):
    ts.save(path := tmp_path / "a.npz", arrays := {"x": MATRIX})
    tensors = ts.load(path, mmap=mapped)
    real, inside, forked = getattr(*call), threading.Event(), threading.Event()

    def paused(*arguments, **options):
        monkeypatch.undo()
        inside.set()
        forked.wait()
        return real(*arguments, **options)

    monkeypatch.setattr(*call, paused)
    child = multiprocessing.get_context("fork").Process(target=read_all, args=(tensors, arrays))
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read_all, tensors, arrays)
        was_inside = inside.wait(20)
        child.start()
        forked.set()
        reading.result()
    child.join(20)
    child.kill()
    assert (was_inside, child.exitcode) == (True, 0)


@pytest.mark.parametrize("name", ["stored.npz", "a.safetensors"])
def test_a_mapped_tensor_shares_the_file_and_outlives_the_mapping(tmp_path, name):
    SAVERS[name](path := tmp_path / name, {"x": MATRIX})
    with ts.load(path, mmap=True) as tensors:
        row = tensors["x"][1]
    gc.collect()
    assert_same(row, MATRIX[1])
    with pytest.raises(ValueError, match="read-only"):
        row.fill(0)
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(MATRIX[1].tobytes()))
        file.write(np.float32(-7).tobytes())
    assert row[0].item() == -7


def test_mapping_never_copies(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=MATRIX)
    np.save(tmp_path / "swapped.npy", MATRIX.astype(MATRIX.dtype.newbyteorder()))
    np.save(tmp_path / "unpacked.npy", np.ones(4, ml_dtypes.int4))
    with pytest.raises(BufferError, match=r"compressed.*leave out mmap"):
        ts.load(tmp_path / "a.npz", mmap=True)["x"]
    with pytest.raises(BufferError, match="swapped; leave out mmap"):
        ts.load(tmp_path / "swapped.npy", mmap=True)
    with pytest.raises(BufferError, match="packs two"):
        ts.load(tmp_path / "unpacked.npy", mmap=True, dtype="int4")


def test_a_gpu_is_required_at_once_or_cannot_be_mapped(tmp_path):
    np.savez(tmp_path / "a.npz", x=MATRIX)
    with pytest.raises(ValueError if ts.device_count() else ts.DeviceError):
        ts.load(tmp_path / "a.npz", device="cuda", mmap=True)
