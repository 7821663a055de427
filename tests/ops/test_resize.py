import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.memory import Lender, on
from tests.support.streams import stall


def test_within_capacity_address_and_contents_stay(device):
    t = ts.empty(6, "int32", device=device, capacity=8).copy_from(range(6))
    address, view = t.ptr, t[:]
    for shape in [(2, 1), 0, (), (2, 4), 6]:
        t.resize(shape)
    assert (t.ptr, t.capacity, t.tolist(), view.shape) == (address, 8, list(range(6)), (6,))


@pytest.mark.parametrize("dtype", ["int64", ml_dtypes.int4])
def test_growth_keeps_the_elements_in_flat_order(device, dtype):
    t = on(device, np.arange(5).astype(dtype))
    for shape in [(2, 3), (100, 7), (3, 1000)]:
        t.resize(shape)
        assert (t.shape, t.capacity, t.device.kind) == (shape, t.size, device)
        assert t.flatten()[:5].tolist() == [0, 1, 2, 3, 4]


def test_growth_by_small_steps_seldom_moves():
    t, moves = ts.empty(0), 0
    for rows in range(1, 3000):
        address = t.ptr
        t.resize((rows, 256))
        moves += t.ptr != address
    assert moves < 30


@pytest.mark.parametrize("share", [lambda t: t[:0], ts.Tensor.to_torch, ts.Tensor.__dlpack__])
def test_memory_does_not_move_under_a_view_or_export(device, share, no_gc):
    t = ts.full(4, 7, device=device)
    user = share(t)
    with pytest.raises(BufferError, match="max_size") as refusal:
        t.resize(5)
    assert t.tolist() == [7] * 4
    del user
    t.resize(5)  # though the exception, with its frames, is still held
    assert (t.size, refusal.type) == (5, BufferError)


def test_borrowed_memory_and_views_cannot_grow():
    lender = Lender()
    for t in (ts.asarray(np.arange(3)), ts.zeros(9)[:3], lender.wrap((3,), capacity=9)):
        with pytest.raises(ts.CapacityError, match="10 elements"):
            t.resize(10)
        assert t.shape == (3,)
    t.resize(9)
    assert t.tolist() == list(range(9))
    t.release()
    with pytest.raises(ts.CapacityError):
        t.resize(1)


def test_an_empty_blob_keeps_its_address_for_later():
    lender = Lender()
    t = lender.wrap((0,), capacity=4)
    t.resize(2)
    assert t.ptr == lender.ptr


def test_a_failed_resize_changes_nothing():
    t = ts.full((2, 3), 1)
    for shape, error in [(-1, ValueError), (2**60, ts.OutOfMemoryError), ("a", TypeError)]:
        with pytest.raises(error):
            t.resize(shape)
    with pytest.raises(ValueError, match="contiguous"):
        t[:, :2].resize(2)
    assert (t.tolist(), t.capacity) == ([[1] * 3] * 2, 6)


def test_a_released_tensor_can_be_resized_again(device):
    t = ts.full(4, 1, "int8", device=device)
    view = t[:]
    t.release()
    t.resize((2, 2))
    assert t.fill(2).tolist() == [[2, 2]] * 2
    assert (t.dtype, t.device.kind, view.tolist()) == (ts.int8, device, [1] * 4)


@pytest.fixture(
    params=["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("pinned", "cuda"))]
)
def x(request):
    pinned = request.param == "pinned"
    values = torch.empty(6, device="cpu" if pinned else request.param, pin_memory=pinned)
    return values.copy_(torch.arange(6))


def test_a_torch_view_resizes_the_torch_tensor(x):
    sibling, pinned = x[4:], x.is_pinned()
    t = ts.TorchView(x)
    assert isinstance(t, ts.Tensor)
    t.resize((2, 2))
    assert (x.tolist(), x.data_ptr()) == ([[0, 1], [2, 3]], t.ptr)
    t.resize(6)
    t.resize((100, 3))
    assert (x.shape, x.data_ptr(), x.is_pinned()) == ((100, 3), t.ptr, pinned)
    t[0, 0] = 9
    assert x.flatten()[:6].tolist() == [9, 1, 2, 3, 4, 5]
    assert sibling.tolist() == [4, 5]


def test_a_torch_view_of_a_slice_spares_its_neighbours(x):
    part = x[2:4]
    t = ts.TorchView(part)
    t.resize(1)
    assert part.tolist() == [2]
    t.resize(4)
    t.fill(-1)
    assert (part.tolist(), x.tolist()) == ([-1] * 4, [0, 1, 2, 3, 4, 5])


def test_a_torch_view_does_not_move_under_its_views(x):
    t = ts.TorchView(x)
    view = t[1:]
    with pytest.raises(BufferError):
        t.resize(7)
    assert x.shape == t.shape == (6,)
    t.release()
    assert (x.shape, view.tolist()) == ((6,), [1, 2, 3, 4, 5])


def test_a_torch_view_cannot_grow_what_torch_borrows():
    x = torch.from_numpy(np.arange(3))
    with pytest.raises(ts.CapacityError, match="borrows"):
        ts.TorchView(x).resize(4)
    assert x.shape == (3,)


def test_a_torch_view_takes_empty_tensors_parameters_and_inference_tensors():
    with torch.inference_mode():
        inferred = torch.ones(2)
    for x in (torch.empty(0), torch.nn.Parameter(torch.ones(2)), inferred):
        ts.TorchView(x).resize((3, 2))
        assert x.shape == (3, 2)


def test_a_torch_view_needs_a_contiguous_torch_tensor():
    with pytest.raises(ValueError, match="contiguous"):
        ts.TorchView(torch.ones(2, 3).T)
    with pytest.raises(TypeError, match="torch tensor"):
        ts.TorchView(np.ones(2))


def test_a_torch_view_cannot_be_tied_again():
    t = ts.TorchView(torch.ones(2))
    with pytest.raises(TypeError, match="make a new one"):
        t.__init__(torch.ones(9, dtype=torch.float64))
    assert (t.dtype, t.tolist()) == (ts.float32, [1, 1])


@pytest.mark.parametrize(
    "fail",
    [
        lambda t: t.copy_from(np.ones(8)),
        lambda t: t.astype("nothing"),
        lambda t: t.item(),
        lambda t: t.__setitem__(..., [1, 2]),
        lambda t: t.__dlpack__(stream=1),
        lambda t: ts.compare(t, np.ones(8)),
        lambda t: ts.data_ptr(t, "int8"),
    ],
)
def test_a_failed_call_leaves_no_view_behind(fail, no_gc):
    t = ts.zeros(4)
    with pytest.raises((ValueError, TypeError)) as kept:
        fail(t)
    t.resize(8)
    assert (t.size, kept.tb is not None) == (8, True)


@pytest.mark.parametrize(
    "replace", [lambda x: x + 1, lambda x: x[1:], lambda x: x.view(torch.int32)]
)
def test_a_torch_view_does_not_discard_data_that_came_later(replace):
    x = torch.arange(4.0)
    t = ts.TorchView(x)
    x.data = replace(x)
    before = x.tolist()
    with pytest.raises(BufferError, match="new TorchView"):
        t.resize((2, 2))
    assert (x.tolist(), t.shape) == (before, (4,))


def test_two_threads_resizing_a_torch_view_leave_it_tied(x):
    view, others = ts.TorchView(x), []

    def grow_meanwhile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "__enter__" and not others:
            others.append(threading.Thread(target=view.resize, args=[100]))
            others[0].start()
            others[0].join(0.2)  # in vain, unless it can overtake

    sys.setprofile(grow_meanwhile)
    try:
        view.resize(2)
    finally:
        sys.setprofile(None)
    others[0].join()
    assert (view.shape, view.ptr) == (x.shape, x.data_ptr())


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True])
def test_growth_heeds_the_given_stream(shared):
    t = ts.full(4, 1, device="cuda", shared=shared)
    with pytest.raises(TypeError, match="stream must be"):
        t.resize(1 << 20, stream="none")
    assert t.shape == (4,)
    t.resize(1 << 20, stream=ts.Stream())
    assert t[:4].tolist() == [1] * 4


@pytest.mark.gpu
def test_a_dropped_import_of_an_export_does_not_block_growth():
    stream, t = ts.Stream(), ts.zeros(4, device="cuda")
    again = ts.asarray(t.to_torch()).fill(0)
    stall(stream)
    again.fill(1, stream=stream)
    del again
    t.resize(1 << 20)
    assert t[:4].tolist() == [1] * 4
