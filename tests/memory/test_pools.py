import gc
import inspect
import sys
import threading
import weakref

import pytest

import tenspan as ts
from tenspan._core.source import Source
from tenspan.memory import pools
from tests.support.memory import resident_bytes

pytestmark = pytest.mark.exclusive

MIB = 1 << 20


def block(nbytes, pool):
    return ts.empty(nbytes, "uint8", pool=pool)


def test_statistics_follow_the_tensors(device):
    pool = ts.Pool(device)
    small, large = block(1000, pool), block(3 * MIB, pool)
    view = large[5:]
    assert small.device.kind == device
    del small, large
    stats = pool.stats()
    assert (stats.used, stats.peak) == (3 * MIB, 3 * MIB + 1000)
    del view
    assert (pool.stats().used, pool.stats().reserved) == (0, stats.reserved)
    pool.trim()
    assert (pool.stats().reserved, pool.stats().peak) == (0, stats.peak)


def test_the_default_pool_is_apart_from_others(device):
    gc.collect()
    ts.trim(device)
    before = ts.memory_stats(device).used
    held = [ts.empty(100, device=device), block(5000, ts.Pool(device))]
    assert ts.memory_stats(device).used == before + 400
    held.clear()
    assert ts.memory_stats(device).used == before


@pytest.mark.parametrize("nbytes", [100, 5 * MIB])
def test_dropped_memory_is_reused(device, nbytes):
    pool = ts.Pool(device)
    address = block(nbytes, pool).ptr
    kept = block(nbytes, pool)
    assert kept.ptr == address != block(nbytes, pool).ptr


def test_a_pool_without_a_cache_keeps_nothing(device):
    pool = ts.Pool(device, cache_limit=0)
    block(100, pool), block(5 * MIB, pool)
    assert pool.stats().reserved == 0


def test_the_cache_keeps_to_its_limit():
    pool = ts.Pool("cpu", cache_limit=10 * MIB)
    for size in range(2, 9):
        block(size * MIB, pool)
        assert 0 < pool.stats().reserved <= 10 * MIB


def test_a_limit_can_be_filled_exactly_and_not_passed(device):
    pool = ts.Pool(device, limit=3 * 1280)
    held = [block(1280, pool).fill(number) for number in range(3)]
    before = pool.stats()
    with pytest.raises(ts.OutOfMemoryError, match=r"allocate 1 bytes.*uses 3840 bytes.*limit"):
        block(1, pool)
    with pytest.raises(MemoryError):
        held[0].resize(1281)
    assert pool.stats() == before
    assert [t.tolist() for t in held] == [[number] * 1280 for number in range(3)]
    held.clear()
    assert block(3 * 1280, pool).size == 3840  # the cache makes way


def test_more_than_the_machine_has_is_refused(device):
    before = ts.memory_stats(device)
    with pytest.raises(ts.OutOfMemoryError, match=rf"{2**48} bytes \(256 TiB\) on {device}"):
        ts.empty(2**48, "uint8", device=device)
    after = ts.memory_stats(device)
    assert after.used <= before.used
    assert after.peak == before.peak
    assert ts.full(2, 1, device=device).tolist() == [1, 1]


@pytest.mark.gpu
def test_another_pools_cache_is_trimmed_before_giving_up():
    import torch

    ts.trim()
    most = int(torch.cuda.mem_get_info()[0] * 0.6)
    hoarder = ts.Pool("cuda")
    block(most, hoarder)
    assert hoarder.stats().reserved >= most
    assert ts.empty(most, "uint8", device="cuda").size == most
    assert hoarder.stats().reserved == 0
    ts.trim()


@pytest.mark.parametrize("kind", ["cpu", pytest.param("pinned", marks=pytest.mark.gpu)])
def test_large_blocks_round_to_pages_and_go_back_to_the_system(kind):
    ts.full(4, 1, device=kind)
    gc.collect()  # Earlier tests' garbage must not go while this one measures.
    ts.trim()
    before, reserved = resident_bytes(), ts.memory_stats(kind).reserved
    t = ts.full(320 * MIB + 1, 1, "uint8", device=kind)
    assert ts.memory_stats(kind).reserved - reserved < 321 * MIB
    assert resident_bytes() - before > 300 * MIB
    del t
    ts.trim(kind)
    assert resident_bytes() - before < 20 * MIB


def test_a_tensor_outlives_its_pool(device):
    t = ts.full(4, 3, pool=ts.Pool(device))
    gc.collect()
    t.resize(1000)
    assert t[:4].tolist() == [3] * 4


def test_bad_pools_are_refused():
    with pytest.raises(ValueError, match="limit=-1"):
        ts.Pool("cpu", limit=-1)
    with pytest.raises(TypeError, match="Pool"):
        ts.empty(1, pool="cpu")


def test_tracking_names_the_lines_whose_memory_is_still_held(device):
    earlier = ts.empty(1)
    with ts.track_allocations() as log:
        first_line = inspect.currentframe().f_lineno + 1
        view = ts.zeros(10, device=device)[1:]
        cast = view.astype("float64")
        ts.empty(99)
    later = ts.empty(1)
    assert [(a.size, a.filename, a.lineno, a.device.kind) for a in log.live] == [
        (40, __file__, first_line, device),
        (72, __file__, first_line + 1, device),
    ]
    del earlier, view, later
    assert str(log) == f"{__file__}:{first_line + 1}: 72 bytes on {cast.device}"


def test_trimming_is_safe_while_another_thread_makes_pools():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    kept = []
    maker = threading.Thread(target=lambda: kept.extend(ts.Pool("cpu") for _ in range(3000)))
    maker.start()
    try:
        while maker.is_alive():
            ts.trim("cpu")
    finally:
        sys.setswitchinterval(interval)
        maker.join()
    assert len(kept) == 3000


def test_a_pool_cannot_be_initialised_again_under_its_tensors():
    pool = ts.Pool("cpu")
    t = ts.empty(4, pool=pool)
    with pytest.raises(TypeError, match="new Pool"):
        pool.__init__("cpu")
    assert pool.stats().used == t.nbytes


def test_a_pool_in_a_cycle_gives_its_cache_back_before_its_source_ends(monkeypatch, no_gc):
    events = []

    class Watched(Source):
        def __init__(self):
            weakref.finalize(self, events.append, "ended")  # as a GPU's destroys the driver's pool

        def obtain(self, size):
            return memory.ptr

        def release(self, address, size):
            events.append("given back")
            return 0

    memory = ts.empty(64, "uint8")
    monkeypatch.setattr(pools, "_source_for", lambda *options: Watched())
    cycle = [ts.Pool("cpu")]
    cycle.append(cycle)
    block(64, cycle[0])
    del cycle
    gc.collect()
    assert events == ["given back", "ended"]


def test_a_pool_with_a_cache_limit_may_be_collected_in_a_cycle(device):
    cycle = [ts.Pool(device, cache_limit=8 * MIB)]
    cycle.append(cycle)
    block(MIB, cycle[0])
    pool = weakref.ref(cycle[0])
    del cycle
    gc.collect()
    assert pool() is None
    assert ts.full(MIB, 3, device=device)[-1].item() == 3
