"""A call that names its stream follows the framework, and does not hold it back."""

import gc

import pytest
import torch

import tenspan as ts
from tests.support.frameworks import CACHE, TorchSide, stall_default, warmed
from tests.support.frameworks import side as side
from tests.support.streams import COUNT, filled, stall, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


@pytest.mark.parametrize("entered", [False, True])
def test_a_named_stream_follows_the_framework_and_stays_asynchronous(side, entered):
    t, host, named = ts.asarray(x := side.new()), ts.asarray(side.pinned()), ts.Stream()
    with side.current():
        busy = side.stall()
        x[...] = 7
        if entered:
            with named:
                host.copy_from(t)
        else:
            host.copy_from(t, stream=named)
        assert not busy.query()
    named.synchronize()
    assert host[-1].item() == 7


def test_a_named_stream_does_not_hold_the_framework_back(side):
    t, x, named = ts.asarray(side.new()), side.new(2), ts.Stream()
    busy = stall(named)
    with side.current():
        t.fill(1, stream=named)
        assert float(x.max()) == 2
    assert not busy.query()


@pytest.mark.parametrize("imported_before", [False, True])
def test_an_unordered_copy_does_not_wait_for_the_framework(side, imported_before):
    cache, host, named = side.new(7, CACHE), side.pinned(0, CACHE), ts.Stream()
    layer = ts.asarray(cache) if imported_before else cache
    with side.current():
        busy = side.stall()
        ts.copy_blocks(host, layer, [5, 1], [9, 3], stream=named, ordered=False).synchronize()
    assert (float(host[5, -1]), busy.query()) == (7, False)


def test_reading_after_an_unordered_copy_does_not_wait_for_the_model():
    side = warmed(TorchSide())
    cache, pool = side.new(7, CACHE), ts.asarray(side.pinned(0, CACHE))
    with side.current():
        ts.copy_blocks(pool, cache, [5, 1], [9, 3], stream=ts.Stream(), ordered=False)
        busy = side.stall()
        assert (pool[5, -1].item(), busy.query()) == (7, False)


def test_a_copy_runs_no_deleter():
    t, freed = filled(0), []
    busy = stall_default()
    ts.from_blob(t.ptr, COUNT, "float32", deleter=freed.append).fill(1)
    busy.synchronize()
    torch.cuda.synchronize()
    for _ in range(100):
        t.fill(2)
    assert freed == []
    ts.trim()
    assert freed == [t.ptr]


def test_a_loop_that_never_allocates_holds_few_of_its_imports():
    t = filled(0)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(200):
        t.copy_from(torch.ones(COUNT, device="cuda"))
        torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() - before < 10 * t.nbytes
