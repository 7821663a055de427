import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tenspan as ts
from tenspan.ops.copy import converted
from tenspan.ops.cpu import stage_copy
from tenspan.ops.pieces import pieces
from tenspan.ops.transfer import copying as transfer
from tenspan.ops.transfer import staging
from tests.support.memory import assert_holds
from tests.support.streams import stall


@given(hnp.array_shapes(min_dims=0, min_side=0, max_dims=4), st.integers(1, 40))
def test_pieces_cover_a_shape_in_order(shape, most):
    numbers = np.arange(int(np.prod(shape))).reshape(shape)
    seen = []
    for start, key in pieces(shape, most):
        assert (start, numbers[key].ndim) == (len(seen), len(shape))
        assert 0 < numbers[key].size <= most
        seen += numbers[key].ravel().tolist()
    assert seen == list(range(numbers.size))


@pytest.mark.gpu
def test_a_transfer_longer_than_the_ring_arrives_whole():
    count = (2 * staging.RING_LENGTH + 1) * staging.PIECE_BYTES // 4 + 12345
    source = np.arange(count, dtype="int32")
    t = ts.asarray(source, device="cuda")
    assert torch.equal(t.to_torch(), torch.arange(count, dtype=torch.int32, device="cuda"))
    assert np.array_equal(t.to("cpu").to_numpy(), source)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.int4])
def test_staging_gathers_casts_and_scatters(monkeypatch, dtype):
    monkeypatch.setattr(transfer, "FEW_ELEMENTS", 0)
    monkeypatch.setattr(staging, "PIECE_BYTES", 64)
    source = np.random.default_rng(0).integers(-8, 8, (7, 45, 3))
    t = ts.zeros((3, 90, 7), dtype, device="cuda")[:, ::2]
    t.copy_from(source.T)
    target = np.zeros((3, 45, 14), "float16")
    ts.asarray(target)[..., ::-2] = t
    assert np.array_equal(target[..., ::-2], source.T)
    assert not target[..., ::2].any()


# Each side of every size at which the route changes.
SIZES = [
    1,
    16 << 10,
    (16 << 10) + 1,
    1 << 16,
    (1 << 16) + 1,
    (256 << 10) + 1,
    1 << 20,
    (1 << 20) + 1,
    (3 << 20) + 5,
    8 << 20,
    16 << 20,
    32 << 20,
    (40 << 20) + 77,
]


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), "uint8").copy()


@pytest.mark.parametrize("nbytes", [1, 256 << 10, (256 << 10) + 1, (1 << 20) + 77])
@pytest.mark.parametrize("margin", [64, 3])
@pytest.mark.parametrize(
    "copy",
    [partial(stage_copy.fill, uncached=way) for way in (False, True)] + [stage_copy.drain],
    ids=["cached", "uncached", "drain"],
)
def test_the_cpu_copies_a_stage_and_spares_its_neighbours(nbytes, margin, copy, backend):
    source = noise(nbytes + 1)[1:]
    whole = ts.zeros(nbytes + 2 * margin, "uint8", device="cpu" if backend == "cpu" else "pinned")
    copy(whole[margin:-margin], ts.asarray(source), False)
    assert_holds(whole, np.pad(source, margin))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int4", "complex128"])
def test_downloads_stay_right_as_their_stages_wrap_around(dtype):
    source = np.random.default_rng(0).integers(-8, 8, 5_000_011, "int8")
    on_gpu = ts.asarray(source, device="cuda").astype(dtype)
    for count in range(source.size, 70_000, -170_003):
        assert np.array_equal(on_gpu[:count].to("cpu").astype("int8"), source[:count])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1000, 100_003])
@pytest.mark.parametrize("types", [("f4", "f2"), ("f2", "f4"), ("f4", "f4")])
def test_whichever_side_casts_also_saturates(count, types):
    values = np.resize(np.array([-np.inf, -6e4, 0.1, 7e4, np.inf, np.nan]), count)
    with np.errstate(over="ignore"):
        values, most = values.astype(types[0]), np.finfo(types[1]).max
    expected = values.astype("f8").clip(-most, most).astype(types[1])
    for origin, to in [("cpu", "cuda"), ("cuda", "cpu")]:
        assert_holds(converted(ts.asarray(values, device=origin), to, types[1], True), expected)


@pytest.mark.gpu
@pytest.mark.exclusive
def test_a_waiting_download_holds_up_no_other_thread():
    slow, free = ts.Stream(), ts.Stream()
    first, second = (ts.full(1000, value, device="cuda") for value in (1, 2))
    torch.cuda.synchronize()
    busy = stall(slow)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(first.to, "cpu", stream=slow)
        time.sleep(0.02)
        assert second.to("cpu", stream=free)[-1].item() == 2
        assert not busy.query()
    assert waiting.result()[-1].item() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("nbytes", SIZES)
def test_unaligned_bytes_go_both_ways_and_spare_their_neighbours(nbytes):
    source, on_gpu = noise(nbytes + 1)[1:], torch.zeros(nbytes + 6, dtype=torch.uint8).cuda()
    ts.asarray(on_gpu)[3:-3].copy_from(source)
    assert np.array_equal(on_gpu.cpu().numpy(), np.pad(source, 3))
    target = np.zeros(nbytes + 10, "uint8")
    ts.asarray(target)[5:-5].copy_from(on_gpu[3:-3])
    assert np.array_equal(target, np.pad(source, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 300, 3000])
def test_broadcast_sources_are_cast_both_ways(rows):
    row = np.arange(-500, 501, dtype="int16")
    expected = np.tile(row, (rows, 1))
    on_gpu = torch.zeros(expected.shape, device="cuda")
    ts.asarray(on_gpu).copy_from(np.broadcast_to(row, expected.shape))
    assert np.array_equal(on_gpu.cpu().numpy(), expected)
    target = np.zeros(expected.shape, "float64")
    ts.asarray(target).copy_from(on_gpu[0].expand(expected.shape))
    assert np.array_equal(target, expected)


@pytest.mark.gpu
@pytest.mark.exclusive
@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("locked", [False, True], ids=["pageable", "locked since"])
def test_every_route_follows_its_stream_and_is_done_with_the_host(nbytes, locked):
    expected, slow, other = noise(nbytes), ts.Stream(), ts.Stream()
    memory = np.frombuffer(mmap.mmap(-1, nbytes), "uint8")
    host, on_gpu = ts.asarray(memory), ts.zeros(nbytes, "uint8", device="cuda")
    lock = ts.pin(memory) if locked else None
    host.copy_from(on_gpu)  # so that the stages exist
    memory[:] = expected
    busy = stall(slow)
    on_gpu.copy_from(host, stream=slow)
    assert not busy.query()
    memory[:] = 0
    host.copy_from(on_gpu, stream=other)
    assert np.array_equal(memory, expected)
    del lock
    ts.trim()


@pytest.mark.gpu
@pytest.mark.exclusive
def test_small_uploads_to_a_stalled_stream_keep_their_own_bytes():
    rows, slow = noise(100 * 4000).reshape(100, -1), ts.Stream()
    on_gpu = [ts.asarray(0 * row, device="cuda", stream=slow) for row in rows]
    busy = stall(slow)
    for t, row in zip(on_gpu, rows, strict=True):
        t.copy_from(row, stream=slow)
    assert not busy.query()
    assert np.array_equal([t.to_torch().cpu().numpy() for t in on_gpu], rows)


@pytest.mark.gpu
def test_small_transfers_of_many_threads_keep_their_own_bytes():
    def round_trips(seed):
        stream, rows = ts.Stream(), noise(200 * 4000, seed).reshape(200, -1)
        back = [
            ts.asarray(row, device="cuda", stream=stream).to("cpu", stream=stream) for row in rows
        ]
        return np.array_equal(back, rows)

    with ThreadPoolExecutor(24) as threads:
        assert all(threads.map(round_trips, range(24)))


@pytest.mark.gpu
@pytest.mark.exclusive
@pytest.mark.parametrize("nbytes", [1000, 1 << 20, 40 << 20])
def test_no_route_waits_for_another_stream_or_joins_a_graph(nbytes):
    host, free = ts.asarray(noise(nbytes)), ts.Stream()
    on_gpu = host.to("cuda", stream=free)
    host.copy_from(on_gpu, stream=free)
    busy = stall(torch.cuda.default_stream())
    host.copy_from(on_gpu.copy_from(host, stream=free), stream=free)
    assert not busy.query()
    scratch = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scratch += 1
        for dst, src in [(host, on_gpu), (on_gpu, host)]:
            with pytest.raises(ts.DeviceError, match="cannot be captured"):
                dst.copy_from(src, stream=torch.cuda.current_stream())


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["copy_from", "copy_blocks", "load"])
def test_uploads_to_a_stalled_stream_pin_a_bounded_backlog(monkeypatch, tmp_path, route):
    stages, slow = ts.Pool("pinned"), ts.Stream()
    monkeypatch.setattr(staging, "pool", lambda: stages)
    monkeypatch.setattr(staging, "BACKLOG_BYTES", 4 << 20)
    source = noise(1 << 20).reshape(2, -1)
    np.save(tmp_path / "a.npy", source)
    on_gpu = ts.empty(source.shape, "uint8", device="cuda")

    def upload():
        if route == "load":
            return ts.load(tmp_path / "a.npy", device="cuda", stream=slow)
        if route == "copy_from":
            return on_gpu.copy_from(source, stream=slow)
        ts.copy_blocks(on_gpu, source, [0, 1], [0, 1], stream=slow)
        return on_gpu

    upload()
    stall(slow)
    for t in [upload() for _ in range(20)]:
        assert np.array_equal(t.to_torch().cpu().numpy(), source)
    assert 4 << 20 <= stages.stats().peak <= 5 << 20


@pytest.mark.gpu
def test_memory_that_the_caller_locked_is_used_as_it_is():
    memory = np.frombuffer(mmap.mmap(-1, 1 << 20), "uint8")
    memory[:] = 3
    runtime, half = torch.cuda.cudart(), memory.size // 2
    assert int(runtime.cudaHostRegister(memory.ctypes.data, half, 0)) == 0
    locked = ts.from_blob(memory.ctypes.data, half, "uint8")
    assert (locked.device.kind, ts.asarray(memory).device.kind) == ("pinned", "cpu")
    with ts.track_allocations() as log:
        t = locked.to("cuda")
    assert [allocation.device.kind for allocation in log.live] == ["cuda"]
    assert_holds(t, memory[:half])
    assert_holds(ts.asarray(memory, device="cuda"), memory)
    assert int(runtime.cudaHostUnregister(memory.ctypes.data)) == 0


@pytest.mark.gpu
def test_the_route_between_gpus_gathers_and_casts():
    source = np.arange(24.0).reshape(4, 6)
    last = f"cuda:{ts.device_count() - 1}"  # with one GPU, it is its own peer
    dst = ts.zeros((6, 8), "int16", device=last)[:, ::2]
    transfer.between_gpus(dst, ts.asarray(source, device="cuda:0").permute(1, 0), False, None)
    assert_holds(dst, source.T.astype("int16"))
