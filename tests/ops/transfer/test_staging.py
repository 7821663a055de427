"""The rings of stages that loads and downloads pass through, mostly without a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import tenspan as ts
from tenspan.io import reading
from tenspan.io.opened import OpenFile
from tenspan.ops.transfer import staging
from tests.support.common import run_python
from tests.support.file_samples import assert_same, noise

STREAM = SimpleNamespace(_capturing=False)


@pytest.fixture
def stages(monkeypatch):
    """A pool of ordinary host memory, in place of the pinned one."""
    stages = ts.Pool("cpu")
    monkeypatch.setattr(staging, "pool", lambda: stages)
    return stages


@pytest.fixture
def staged_loads(stages, monkeypatch):
    """Sends loads to the CPU by the GPU's path."""
    monkeypatch.setattr(reading, "HOST_KINDS", ())
    monkeypatch.setattr(reading, "stream_for", lambda *_: STREAM)


def download_ring(nbytes):
    return staging.DownloadRing(nbytes, STREAM)


def test_the_staged_path_of_gpu_loads_is_right_on_host_memory(
    tmp_path, stages, staged_loads, monkeypatch
):
    monkeypatch.setattr(staging, "PIECE_BYTES", 128)
    x = noise((9, 31), "complex64")
    np.savez(tmp_path / "a.npz", plain=x, swapped=x.astype(">c8"), fortran=np.asfortranarray(x))
    for t in ts.load(tmp_path / "a.npz").values():
        assert_same(t, x)
    assert (stages.stats().peak, stages.stats().used) == (staging.RING_LENGTH * 128, 0)
    monkeypatch.setattr(staging, "PIECE_BYTES", 1 << 15)
    x = noise(2049, "complex64")  # too large for a slot, which is always pinned
    np.save(tmp_path / "one_piece.npy", x.astype(">c8"))
    assert_same(ts.load(tmp_path / "one_piece.npy"), x)
    assert (stages.stats().peak, stages.stats().used) == (1 << 15, 0)


@pytest.mark.parametrize("nbytes", [(256 << 10) + 1, 1 << 20, (5 << 20) + 300_007])
def test_stages_are_read_past_the_caches(tmp_path, staged_loads, monkeypatch, nbytes):
    monkeypatch.setattr(staging, "PIECE_BYTES", 1 << 20)
    x = noise(nbytes, "uint8")
    np.save(tmp_path / "a.npy", x)
    assert_same(ts.load(tmp_path / "a.npy"), x)


@pytest.mark.parametrize(
    ("mebibytes", "reads"),
    [(5, [(5, True)]), (96, [(32, True)] * 3), (108, [(12, False)] * 6 + [(12, True)] * 3)],
)
def test_only_the_last_three_stages_go_past_the_caches(
    tmp_path, staged_loads, monkeypatch, mebibytes, reads
):
    seen = []

    def note(file, offset, stage, uncached):
        seen.append((stage.nbytes >> 20, uncached))

    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "uint8", (mebibytes << 20,))
    monkeypatch.setattr(OpenFile, "read_into", note)
    ts.load(tmp_path / "a.npy")
    assert seen == reads


def test_a_thread_with_a_small_stack_reads_past_the_caches(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1 << 19))
    code = f"""
        import pathlib, threading, numpy as np, tenspan as ts
        from tenspan.io.opened import OpenFile
        file, raw = OpenFile(pathlib.Path({str(tmp_path / "a.npy")!r})), ts.zeros(1 << 19, "int64")
        threading.stack_size(64 << 10)
        thread = threading.Thread(target=file.read_into, args=(128, raw, True))
        thread.start()
        thread.join()
        print(np.array_equal(raw, np.arange(1 << 19)))
    """
    assert run_python(code) == "True"


@pytest.mark.parametrize("count", [5, 2048, 2049])  # 2,048 fill a slot
def test_swapped_bytes_load_in_one_piece(tmp_path, device, count):
    x = noise(count, "complex64")
    np.save(tmp_path / "a.npy", x.astype(">c8"))
    assert_same(ts.load(tmp_path / "a.npy", device=device), x)


@pytest.mark.gpu
def test_stages_are_not_reused_before_their_upload_ends(tmp_path):
    sizes = [70 << 20, (130 << 20) + 4, 5, 33 << 20, 1 << 20, *[(32 << 20) - 4] * 8]
    arrays = {f"t{n}": np.arange(size // 4, dtype="int32") + n for n, size in enumerate(sizes)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors")
    loaded = dict(ts.load(tmp_path / "a.safetensors", device="cuda", stream=ts.Stream()))
    for name, expected in arrays.items():
        assert_same(loaded[name], expected)


def test_downloads_cross_a_whole_buffer_before_using_any_of_it_again(stages):
    starts = [download_ring(1 << 20).next((1 << 21,), ts.int4).ptr for _ in range(96)]
    lap, next_lap = starts[32:64], starts[64:]  # the first began where other downloads had stopped
    assert np.diff(sorted(lap)).tolist() == [1 << 20] * 31
    assert next_lap == lap


@pytest.mark.parametrize("nbytes", [1000, (5 << 20) + 4, 127 << 20, 1 << 30])
def test_a_downloads_stages_in_flight_lie_apart(stages, nbytes):
    ring = download_ring(nbytes)
    stages = [ring.next((ring.piece_bytes // 2,), ts.int16) for _ in range(100)]
    for first in range(len(stages)):
        starts = sorted(stage.ptr for stage in stages[first : first + staging.RING_LENGTH])
        assert (np.diff(starts) >= stages[0].nbytes).all()


def test_a_long_upload_pins_only_the_room_that_its_pieces_need(stages):
    ring = staging.UploadRing(1 << 30, STREAM)
    for size in (ring.piece_bytes, ring.buffer_bytes):
        taken = [ring.next((size,), ts.uint8) for _ in range(2 * staging.RING_LENGTH)]
        assert {stage.size for stage in taken} == {size}
        assert stages.stats().used == staging.RING_LENGTH * size
    assert ring.piece_bytes < ring.buffer_bytes


def test_one_download_at_a_time_takes_whole_buffers(stages):
    rings = [download_ring(1 << 20) for _ in range(10)]
    for ring in rings:
        ring.next((1 << 20,), ts.uint8)
    assert stages.stats().used == (32 + 9) << 20


def test_a_download_makes_do_with_small_buffers(monkeypatch):
    stages = ts.Pool("cpu", limit=34 << 20)
    monkeypatch.setattr(staging, "pool", lambda: stages)
    ring = download_ring(4 << 20)
    assert [ring.next((1 << 20,), ts.uint8).size for _ in range(4)] == [1 << 20] * 4
    assert stages.stats().used == (32 + 2) << 20
