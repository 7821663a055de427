"""The stream rules for `copy_blocks` and `pin`."""

from unittest import mock

import numpy as np
import pytest
import torch

import tenspan as ts
from tenspan.memory import pinning
from tenspan.ops.blocks.gpu_plan import LONG_RUN_BYTES
from tenspan.ops.gpu import batch
from tests.support.common import needs, run_python
from tests.support.streams import stall

pytestmark = pytest.mark.exclusive

gpu = pytest.mark.gpu
SHAPE = (8, 1024)


@pytest.fixture
def pools():
    """Zeros on the GPU and ones on the host, with the kernels loaded: loading one would wait."""
    on_gpu, host = ts.zeros(SHAPE, device="cuda"), ts.full(SHAPE, 1, device="pinned")
    ts.copy_blocks(on_gpu, host, [0, 2], [0, 1])
    ts.copy_blocks(on_gpu, host, [0, 2], [0, 1])
    on_gpu.fill(0)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return on_gpu, host


@gpu
def test_a_copy_follows_another_streams_write(pools):
    on_gpu, host = pools
    slow = ts.Stream()
    stall(slow)
    on_gpu.fill(5, stream=slow)
    event = ts.copy_blocks(host, on_gpu, [1, 3], [0, 5], stream=ts.Stream())
    assert not event.done
    assert host.to_numpy()[:4, 0].tolist() == [1, 5, 1, 5]


@gpu
def test_unordered_copies_of_one_pool_overlap(pools):
    on_gpu, host = pools
    up, down = ts.Stream(), ts.Stream()
    stalled = stall(up)
    upload = ts.copy_blocks(on_gpu, host, [0, 2], [0, 1], stream=up, ordered=False)
    ts.copy_blocks(host, on_gpu, [5, 7], [4, 6], stream=down, ordered=False).synchronize()
    assert not stalled.query()
    assert not upload.done
    assert on_gpu.to_numpy(copy=True)[:, 0].tolist() == [1, 0, 1, 0, 0, 0, 0, 0]
    assert host.to_numpy()[:, 0].tolist() == [1, 1, 1, 1, 1, 0, 1, 0]


@gpu
def test_an_unordered_copy_still_holds_its_memory(pools):
    on_gpu, host = pools
    freed, slow = [], ts.Stream()
    stall(slow)
    lent = ts.from_blob(host.ptr, SHAPE, ts.float32, deleter=freed.append)
    ts.copy_blocks(on_gpu, lent, [0, 2], [0, 1], stream=slow, ordered=False)
    del lent
    assert freed == []
    ts.trim()
    assert freed == [host.ptr]


@gpu
def test_a_captured_copy_keeps_its_indices(pools):
    on_gpu, host = pools
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ts.copy_blocks(on_gpu, host, [1, 6], [0, 2], stream=torch.cuda.current_stream())
    ts.copy_blocks(ts.empty(SHAPE, device="cuda"), host, [0, 3], [4, 5]).synchronize()
    graph.replay()
    torch.cuda.synchronize()
    assert on_gpu.to_numpy(copy=True)[:, 0].tolist() == [0, 1, 0, 0, 0, 0, 1, 0]


@pytest.fixture
def long_blocks():
    """The arguments of an upload that is one batch. The host's blocks count down to 0."""
    shape = (batch.MIN_COPIES, LONG_RUN_BYTES // 4)
    numbered = ts.asarray(np.indices(shape, "float32")[0], device="cuda")
    host, order = ts.zeros(shape, device="pinned"), list(range(shape[0]))
    ts.copy_blocks(host, numbered, order[::-1], order)
    assert host.to_numpy()[:, -1].tolist() == order[::-1]
    numbered.fill(0).to_torch().fill_(0)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return numbered, host, order[::-1], order


@gpu
@pytest.mark.parametrize("make_stream", [ts.Stream, torch.cuda.default_stream])
def test_a_batch_keeps_its_place_in_its_stream(long_blocks, make_stream):
    on_gpu, host, *_ = long_blocks
    stream = make_stream()
    busy = stall(stream)
    host.copy_from(on_gpu.fill(5, stream=stream), stream=stream)
    on_gpu.fill(6, stream=stream)
    event = ts.copy_blocks(*long_blocks, stream=stream)
    result = on_gpu.to("pinned", stream=stream)
    assert not event.done
    assert not busy.query()
    assert np.unique(result.to_numpy()).tolist() == [5]


@gpu
def test_a_batch_on_the_default_stream_follows_blocking_streams(long_blocks):
    on_gpu, host, to, origin = long_blocks
    blocking = needs("cupy").cuda.Stream(non_blocking=False)
    unseen = ts.from_blob(on_gpu.ptr, on_gpu.shape, on_gpu.dtype)
    stall(torch.cuda.ExternalStream(blocking.ptr))
    unseen.fill(7, stream=blocking)
    ts.copy_blocks(host, ts.from_blob(on_gpu.ptr, on_gpu.shape, on_gpu.dtype), to, origin)
    assert np.unique(host.to_numpy()).tolist() == [7]


@gpu
def test_long_runs_can_be_captured(long_blocks):
    on_gpu, _, to, _ = long_blocks
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ts.copy_blocks(*long_blocks, stream=torch.cuda.current_stream())
    graph.replay()
    torch.cuda.synchronize()
    assert on_gpu.to_numpy(copy=True)[:, -1].tolist() == sorted(to)


@gpu
def test_indices_on_the_gpu_are_refused(pools):
    with pytest.raises(TypeError, match="host integers"):
        ts.copy_blocks(*pools, torch.tensor([0], device="cuda"), [0])


@gpu
def test_a_lock_ends_with_its_last_user():
    array = np.arange(1 << 18, dtype="float32")
    address = array.ctypes.data
    pinned = ts.pin(array)
    assert (pinned.device, pinned.ptr) == ("pinned", address)
    again, exported = ts.pin(array[8:64]), pinned[4:].to_torch()
    assert exported.is_pinned()
    assert ts.compare(pinned[::3].to("cuda"), np.arange(0, 1 << 18, 3))
    del pinned, exported
    ts.trim()
    assert ts.device_of(address) == "pinned"
    del again
    ts.trim()
    assert ts.device_of(address) == "cpu"


@gpu
def test_the_original_waits_for_a_write_through_its_pinned_view(pools):
    on_gpu, _ = pools
    original, slow = ts.full(SHAPE, 3), ts.Stream()
    pinned = ts.pin(original)
    stall(slow)
    pinned.copy_from(on_gpu, stream=slow)
    assert not original.to_numpy().any()
    with pytest.raises(BufferError, match="view or export"):
        original.resize(1 << 20)


@gpu
def test_what_cannot_be_locked_is_named():
    array = np.zeros(1 << 18, "uint8")
    half = ts.pin(array[: 1 << 17])
    with pytest.raises(BufferError, match="locked already"):
        ts.pin(array)
    with pytest.raises(ValueError, match="host memory"):
        ts.pin(half.to("cuda"))
    assert ts.pin(array[:0]).device == "pinned"


def test_a_lock_that_a_finaliser_ends_during_the_search_is_not_found(monkeypatch):
    known = pinning._Pinned(mock.Mock(start=64, stop=128), ts.empty(0))
    monkeypatch.setattr(pinning, "_pinned", [known])
    last, use = pinning._Use(known), pinning._Use

    def use_after_a_collection(pinned):
        last.release()
        return use(pinned)

    monkeypatch.setattr(pinning, "_Use", use_after_a_collection)
    assert (pinning._use_of_lock(64, 65), known.lock.end.call_count) == (None, 1)


def test_pin_never_falls_back_without_a_gpu():
    code = """
        import tenspan as ts
        try:
            ts.pin(bytearray(4))
        except ts.DeviceError as error:
            print(error)
    """
    assert "needs a GPU" in run_python(code, CUDA_VISIBLE_DEVICES="")


@gpu
@pytest.mark.parametrize(
    "take",
    [
        ts.asarray,
        lambda array: ts.asarray(array.__dlpack__()),
        lambda array: ts.asarray(needs("torch").from_numpy(array)),
        lambda array: ts.from_blob(array.ctypes.data, array.shape, array.dtype),
    ],
)
def test_an_import_that_finds_memory_pinned_holds_the_lock(take):
    array = np.arange(1 << 18)
    pinned = ts.pin(array)
    imported = take(array)
    del pinned
    ts.trim()
    assert imported.device == ts.device_of(array.ctypes.data) == "pinned"
    del imported
    ts.trim()
    assert ts.device_of(array.ctypes.data) == "cpu"


@gpu
def test_an_unordered_copy_waits_for_the_memorys_last_owner(pools):
    _, host = pools
    pool, slow, other = ts.Pool("cuda"), ts.Stream(), ts.Stream()
    blocks = range(len(host))
    ts.copy_blocks(ts.full(host.shape, 9, pool=pool), host, blocks, blocks).synchronize()
    stall(slow)
    ts.full(host.shape, 9, pool=pool, stream=slow)
    reused = ts.empty(host.shape, pool=pool, stream=slow)
    ts.copy_blocks(reused, host, blocks, blocks, stream=other, ordered=False)
    slow.synchronize()
    assert ts.compare(reused, host)
