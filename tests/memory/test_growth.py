import pytest

import tenspan as ts
from tests.support.memory import resident_bytes

MIB = 1 << 20


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pool(request):
    return ts.Pool(request.param, limit=16 * MIB)


def test_growth_keeps_the_address_so_views_and_exports_stay_valid(pool):
    t = ts.full((1, 1024), 1, "int32", max_size=1 << 34, pool=pool)
    address, view, export = t.ptr, t[0], t.to_torch()
    for rows in (2, 600, 3000):
        t.resize((rows, 1024))
        t[rows - 1] = rows
        assert (t.ptr, t.capacity) == (address, rows * 1024)
    export.add_(1)
    assert view[-1].item() == 2
    assert [t[row, -1].item() for row in (1, 599, 2999)] == [2, 600, 3000]


def test_only_what_is_mapped_counts(pool):
    before = resident_bytes()
    t = ts.zeros((0, 8), "uint8", max_size=1 << 36, pool=pool)
    assert (pool.stats().used, pool.stats().reserved) == (0, 0)
    t.resize(3 * MIB)
    assert pool.stats().used == 3 * MIB <= pool.stats().reserved <= 4 * MIB
    assert resident_bytes() - before < 256 * MIB
    del t
    assert (pool.stats().used, pool.stats().reserved) == (0, 0)


@pytest.mark.parametrize(
    ("size", "error", "cause"),
    [(32 * MIB + 1, ts.CapacityError, "max_size=33554432"), (32 * MIB, MemoryError, "limit")],
)
def test_failed_growth_changes_nothing(pool, size, error, cause):
    t = ts.full(3, 7, "uint8", max_size=32 * MIB, pool=pool)
    t.tolist()
    before = pool.stats()
    with pytest.raises(error, match=cause):
        t.resize(size)
    with pytest.raises(error, match=cause):
        ts.empty(size, "uint8", max_size=32 * MIB, pool=pool)
    assert (t.tolist(), t.capacity, pool.stats()) == ([7] * 3, 3, before)


def test_after_a_release_it_grows_in_a_new_place(pool):
    t = ts.full(2, 1, max_size=100, pool=pool)
    view = t[:]
    t.release()
    t.resize(50)
    address = t.fill(2).ptr
    t.resize(100)
    assert (t.ptr, view.tolist()) == (address, [1, 1])
    with pytest.raises(ts.CapacityError):
        view.resize(3)


def test_more_addresses_than_exist_are_refused(pool):
    with pytest.raises(ts.OutOfMemoryError, match="max_size"):
        ts.empty(1, "uint8", max_size=1 << 60, pool=pool)


@pytest.mark.gpu
def test_pinned_and_managed_memory_cannot_grow_in_place():
    for kind in ("pinned", "managed"):
        with pytest.raises(ValueError, match="capacity"):
            ts.empty(1, device=kind, max_size=2)


@pytest.mark.gpu
def test_from_blob_knows_where_the_mapping_ends():
    t = ts.empty(16, "uint8", device="cuda", max_size=64 * MIB)
    with pytest.raises(ValueError, match="past the allocation"):
        ts.from_blob(t.ptr, 32 * MIB, "uint8")
