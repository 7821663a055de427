import mmap

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from memory_kit import assert_holds

import tenspan as ts
from tenspan.ops import transfer
from tenspan.ops.pieces import pieces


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
    count = (2 * transfer.RING_LENGTH + 1) * transfer.PIECE_BYTES // 4 + 12345
    source = np.arange(count, dtype="int32")
    t = ts.asarray(source, device="cuda")
    assert torch.equal(t.to_torch(), torch.arange(count, dtype=torch.int32, device="cuda"))
    assert np.array_equal(t.to("cpu").to_numpy(), source)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.int4])
def test_staging_gathers_casts_and_scatters(monkeypatch, dtype):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 52)
    source = np.random.default_rng(0).integers(-8, 8, (7, 45, 3))
    t = ts.zeros((3, 90, 7), dtype, device="cuda")[:, ::2]
    t.copy_from(source.T)
    target = np.zeros((3, 45, 14), "float16")
    ts.asarray(target)[..., ::-2] = t
    assert np.array_equal(target[..., ::-2], source.T)
    assert not target[..., ::2].any()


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
