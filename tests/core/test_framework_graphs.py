"""Calls without `stream=` while torch or CuPy captures a graph, or replays one."""

import numpy as np
import pytest
import torch

import tenspan as ts
from tenspan.testing import Trace
from tests.support.frameworks import CACHE, WRITES, TorchSide, distinct, warmed
from tests.support.frameworks import side as side
from tests.support.streams import COUNT, filled, values, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


@pytest.mark.parametrize("write", ["copy", "cast", "assignment", "blocks", "upload"])
def test_a_write_joins_the_frameworks_capture(side, write):
    x = side.new(0, CACHE)
    y = side.pinned(1, CACHE) if write == "upload" else side.new(1, CACHE)
    with side.capture() as replay:
        if write == "blocks":
            ts.copy_blocks(x, y, range(len(x))[::-1], range(len(x)))
        else:
            WRITES["copy" if write == "upload" else write](ts.asarray(x), y)
    assert distinct(x) == {0}
    for value in (2, 3):
        y[...] = value
        torch.cuda.synchronize()
        replay()
        assert distinct(x) == {value}


def test_a_read_follows_a_replay(side):
    x, host = side.new(7), filled(0, "pinned")
    with side.capture() as replay:
        host.copy_from(x)
    side.stall()
    replay()
    with side.current():
        assert host[-1].item() == 7


@pytest.mark.parametrize("call", [ts.compare, ts.compare_logits, lambda x, y: Trace().add("x", x)])
def test_a_check_is_refused_in_a_capture(side, call):
    x, y = side.new(1), side.new(2)
    with side.capture() as replay:
        with pytest.raises(ts.DeviceError, match="cannot be captured"):
            call(x, y)
        ts.asarray(x).fill(3)
    replay()
    assert distinct(x) == {3}


def test_a_graph_holds_memory_that_was_exported_in_its_capture():
    side, pool = warmed(TorchSide()), ts.Pool("cuda")
    scratch, x = ts.empty(COUNT, pool=pool), side.new()
    with side.capture() as replay:
        x.copy_(scratch.to_torch().fill_(7))
    del scratch
    ts.trim()
    successor = ts.full(COUNT, 5, pool=pool)
    torch.cuda.synchronize()
    replay()
    assert (distinct(x), values(successor)) == ({7}, {5})


def test_a_read_follows_each_replay_that_uses_an_export():
    side = warmed(TorchSide())
    x, host = side.new(), filled(0, "pinned")
    with side.capture() as replay:
        host.to_torch().copy_(x, non_blocking=True)
    with side.current():
        for value in (1, 2, 3):
            side.stall()
            x.fill_(value)
            replay()
            assert host[-1].item() == value


def test_a_stream_outside_the_capture_is_refused_until_it_joins(side):
    x, y, named = side.new(), side.new(7), ts.Stream()
    with side.capture() as replay:
        with pytest.raises(ts.DeviceError, match="no replay"):
            ts.asarray(x).copy_from(y, stream=named)
        named.wait(side.current_stream())
        side.take(ts.asarray(x).copy_from(y, stream=named))
    assert distinct(x) == {0}
    replay()
    assert distinct(x) == {7}


@pytest.mark.parametrize("read", [ts.Tensor.tolist, lambda t: ts.compare(t, np.zeros(COUNT))])
def test_a_captured_download_cannot_be_read_before_it_has_run(side, read):
    x, host = side.new(7), filled(0, "pinned")
    with side.capture() as replay:
        host.copy_from(x)
        with pytest.raises(ts.DeviceError, match="after the graph's replay"):
            read(host)
    replay()
    assert values(host) == {7}


def test_another_librarys_array_can_be_imported_in_a_capture(side):
    class Producer:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream, **options):
            given.append(stream)
            return sevens.__dlpack__(stream=-1, **options)

    x, sevens, given = side.new(), filled(7), []
    with side.capture() as replay:
        ts.asarray(x).copy_from(Producer())
    replay()
    assert (distinct(x), given) == ({7}, [1])
