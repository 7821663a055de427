"""Without `stream=`, a call is ordered as the framework's own operation would be.

Each test holds back the stream that a wrongly ordered call would race with. Where tenspan could
fall back to the default stream, that stream is held back, or is the one left free.
"""

import threading

import numpy as np
import pytest
import torch

import tenspan as ts
from tenspan.testing import Trace
from tests.support.common import needs, run_python
from tests.support.frameworks import (
    CACHE,
    WRITES,
    CupySide,
    TorchSide,
    distinct,
    stall_default,
    warmed,
)
from tests.support.frameworks import side as side
from tests.support.streams import COUNT, filled, values, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


# What the framework does next sees the call's result.


def test_a_fill_precedes_the_frameworks_read(side):
    x = side.new()
    stall_default()
    with side.current():
        ts.asarray(x).fill(7)
        assert float(x.max()) == 7


def test_a_restored_block_precedes_the_frameworks_read(side):
    cache, host = side.new(0, CACHE), side.pinned(3, CACHE)
    stall_default()
    with side.current():
        ts.copy_blocks(cache, host, [5], [9])
        assert float(cache[5].max()) == 3


@pytest.mark.parametrize("kind", ["cuda", "pinned"])
def test_an_offload_precedes_the_frameworks_write(side, kind):
    cache, spare = side.new(4, CACHE), ts.zeros(CACHE, device=kind)
    torch.cuda.synchronize()
    stall_default()
    with side.current():
        ts.copy_blocks(spare, cache, [9], [5])
        cache[...] = 0
    assert values(spare[9]) == {4}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("route", ["import", "export"])
def test_each_write_precedes_the_frameworks_read(side, write, route):
    sevens = side.new(7)
    if route == "import":
        t = ts.asarray(x := side.new())
    else:
        x = side.take(t := filled(0))
    WRITES[write](t, sevens)  # which loads its kernels
    t.fill(0)
    torch.cuda.synchronize()
    # An export's first stream, here the default one, is always waited for.
    busy = stall_default() if route == "import" else side.stall()
    with side.current():
        x[...] = 1
        WRITES[write](t, sevens)
        assert not busy.query()
        assert float(x.max()) == 7


# The call sees what the framework did before it.

READS = {
    "download": lambda t: t.to("cpu"),
    "pinned": lambda t: t.to("pinned"),
    "cast": lambda t: t.astype("bfloat16"),
    "copy": lambda t: t.copy(),
    "pow": lambda t: t**1,
    "tolist": lambda t: ts.asarray(t.tolist()),
    "named stream": lambda t: t.copy(stream=ts.Stream()),
    "trace": lambda t: (trace := Trace())[trace.add("x", t)],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("route", ["import", "export", "dlpack export"])
def test_each_read_follows_the_frameworks_write(side, read, route):
    if route == "import":
        t = ts.asarray(x := side.new())
    else:
        t = filled(0)
        library = torch if isinstance(side, TorchSide) else side.cupy
        x = side.take(t) if route == "export" else library.from_dlpack(t)
    READS[read](t)
    torch.cuda.synchronize()
    with side.current():
        side.stall()
        x[...] = 7
        result = READS[read](t)
    assert set(result.tolist()) == {7}


@pytest.mark.parametrize("compare", [ts.compare, ts.compare_logits])
def test_a_comparison_follows_the_frameworks_write(side, compare):
    t, old = ts.asarray(x := side.new(1, CACHE)), filled(1).reshape(CACHE)
    with side.current():
        side.stall()
        x[...] = 7
        assert not compare(t, old)


def test_a_save_follows_the_frameworks_write(side, tmp_path):
    t = ts.asarray(x := side.new())
    with side.current():
        side.stall()
        x[...] = 7
        ts.save(tmp_path / "x.npy", t)
    assert set(np.load(tmp_path / "x.npy").tolist()) == {7}


def test_a_host_read_follows_torchs_download():
    side = warmed(TorchSide())
    t, x = ts.asarray(host := side.pinned()), side.new(7)
    with side.current():
        side.stall()
        host.copy_(x, non_blocking=True)
        assert t[-1].item() == 7


def test_an_export_follows_the_frameworks_write(side):
    t, other = ts.asarray(x := side.new()), ts.Stream()
    with side.current():
        side.stall()
        x[...] = 7
        copy = ts.from_dlpack(t.__dlpack__(stream=other.handle), stream=other).copy(stream=other)
    assert values(copy) == {7}


def test_an_export_that_has_just_ended_is_followed(side):
    x = side.take(t := filled(0))
    with side.current():
        side.stall()
        x[...] = 7
        del x
        assert t.to("pinned", stream=ts.Stream())[-1].item() == 7


def test_memory_is_not_reused_under_a_consumer_that_changed_its_stream(side):
    pool = ts.Pool("cuda")
    held = [ts.empty(COUNT, pool=pool) for _ in range(2)]
    x = side.take(held.pop())
    held.clear()
    with side.current():
        side.stall()
        x[...] = 7
        del x
    successors = [ts.full(COUNT, 5, pool=pool, stream=ts.Stream()) for _ in range(2)]
    assert [values(t) for t in successors] == [{5}, {5}]


# Host memory that others can reach


def test_a_download_has_finished_when_it_returns(side):
    x, host = side.new(7), side.pinned()
    stall_default()
    ts.asarray(host).copy_from(x)
    assert host[-1] == 7


def test_an_upload_has_finished_when_it_returns(side):
    t, host = filled(0), side.pinned(7)
    stall_default()
    t.copy_from(host)
    host[...] = 0
    assert values(t) == {7}


def test_an_offload_has_finished_when_it_returns(side):
    cache, host = side.new(7, CACHE), side.pinned(0, CACHE)
    stall_default()
    assert ts.copy_blocks(host, cache, [5, 1], [9, 3]).done
    assert host[5, -1] == 7


def reachable(how):
    """A host tensor that the GPU can use, an array on its memory, and what holds that."""
    if how == "pin":
        array = np.zeros(COUNT, "float32")
        return ts.pin(array), array, None
    if how == "pin of an export":
        original = ts.full(COUNT, 0)
        return ts.pin(original), original.to_numpy(), None
    t = filled(0, "managed" if how == "managed" else "pinned")
    if how in ("export", "managed"):
        return t, t.to_numpy(), None
    address = t.ptr if how == "wrapped" else ts.data_ptr(t)
    wrapped, unseen = (ts.from_blob(address, COUNT, "float32") for _ in range(2))
    return wrapped if how == "wrapped" else t, unseen.to_numpy(), t


@pytest.mark.parametrize(
    "how", ["export", "managed", "wrapped", "data_ptr", "pin", "pin of an export"]
)
def test_every_way_to_reach_host_memory_makes_the_copy_wait(how):
    (t, array, _holder), sevens = reachable(how), filled(7)
    stall_default()
    t.copy_from(sevens)
    assert array[-1] == 7


@pytest.mark.parametrize("how", ["allocated", "pin", "export has ended"])
def test_pinned_memory_that_only_tenspan_holds_stays_asynchronous(side, how):
    x = side.new(7)
    host = ts.pin(ts.zeros(COUNT)) if how == "pin" else filled(0, "pinned")
    if how == "export has ended":
        host.to_numpy()
    with side.current():
        busy = side.stall()
        host.copy_from(x)
        assert not busy.query()
    assert set(host.tolist()) == {7}


# Two frameworks, and none


def test_a_bare_capsule_may_go_to_either_framework():
    side, _, t = warmed(TorchSide()), warmed(CupySide()), filled(0)
    with side.current():
        x = torch.from_dlpack(t.__dlpack__())
        side.stall()
        x.fill_(1)
        t.fill(7)
    assert distinct(x) == {7}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("held_back", [0, 1])
def test_a_copy_between_frameworks_is_ordered_with_both(order, held_back):
    writer, reader = sides = [warmed(TorchSide()), warmed(CupySide())][::order]
    x, y = writer.new(), reader.new()
    source, target = ts.asarray(x), ts.asarray(y)
    with writer.current(), reader.current():
        busy = sides[held_back].stall()
        x[...] = 7
        y[...] = 1
        target.copy_from(source)
        x[...] = 0
        assert not busy.query()
        assert float(y.max()) == 7
    assert distinct(y) == {7}


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_between_frameworks_joins_the_one_that_captures(order):
    capturing, other = [warmed(TorchSide()), warmed(CupySide())][::order]
    x, y = capturing.new(), other.new(7)
    with other.current(), capturing.capture() as replay:
        ts.asarray(x).copy_from(y)
    assert distinct(x) == {0}
    replay()
    assert distinct(x) == {7}


def test_tenspans_own_memory_uses_torchs_current_stream(tmp_path):
    side, t = warmed(TorchSide()), filled(0)
    np.save(tmp_path / "x.npy", np.full(COUNT, 7, "float32"))
    ts.load(tmp_path / "x.npy", device="cuda")
    torch.cuda.synchronize()
    busy = stall_default()
    with side.current():
        assert t.fill(3)[-1].item() == 3
        assert ts.load(tmp_path / "x.npy", device="cuda")[-1].item() == 7
    assert not busy.query()
    with side.capture() as replay:
        t.fill(4)
    assert values(t) == {3}
    replay()
    assert values(t) == {4}


def test_a_timer_times_torchs_current_stream():
    side = TorchSide()
    with side.current(), ts.Timer() as timer:
        busy = side.stall()
    assert timer.elapsed_ms > 0
    assert busy.query()


def test_each_thread_uses_its_own_current_stream(side):
    t, seen = ts.asarray(side.new()), []
    with side.current():
        busy = side.stall()
        worker = threading.Thread(target=lambda: seen.append(t.fill(7)[-1].item()))
        worker.start()
        worker.join()
    assert (seen, busy.query()) == ([7], False)


def test_no_framework_is_imported_and_cupy_alone_gives_the_default():
    needs("cupy")
    code = """
        import sys
        import tenspan as ts
        t = ts.full(4, 1, device="cuda")
        print(t.copy().tolist(), "torch" in sys.modules, "cupy" in sys.modules)
        import cupy
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            t.fill(2)
            graph = stream.end_capture()
            print(t[0].item())
            graph.launch(stream)
            print(t[0].item(), "torch" in sys.modules)
    """
    assert run_python(code).split("\n") == ["[1.0, 1.0, 1.0, 1.0] False False", "1.0", "2.0 False"]
