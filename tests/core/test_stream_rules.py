"""The five stream rules. Each test has a stalled stream ahead of the write that matters."""

import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.common import needs
from tests.support.frameworks import SIDES
from tests.support.streams import COUNT, filled, stall, values, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


@pytest.fixture
def slow():
    return ts.Stream()


@pytest.fixture
def other():
    return ts.Stream()


def test_rule_1_a_read_waits_for_a_write(slow, other):
    kv, host = filled(0).reshape(-1, 4), filled(0, "pinned")[: COUNT // 4]
    busy = stall(slow)
    kv.fill(1, stream=slow)
    host.copy_from(kv[:, 3], stream=other)
    assert not busy.query()
    assert values(host) == {1}


def test_rule_1_a_write_waits_for_every_read(slow, other):
    t, early, late = filled(0), filled(-1), filled(-1)
    stall(slow)
    late.copy_from(t, stream=slow)
    early.copy_from(t)
    t.fill(1, stream=other)
    assert (values(early), values(late), values(t)) == ({0}, {0}, {1})


def test_rule_1_a_write_waits_for_a_write(slow, other):
    t = filled(0)
    stall(slow)
    t.fill(1, stream=slow)
    with other:
        t[...] = 2
    assert values(t) == {2}


def test_rule_1_kernels_that_report_wait_too(slow, other):
    t, ones = filled(0), filled(1)
    stall(slow)
    t.fill(1, stream=slow)
    assert ts.compare(t, ones, stream=other)


def test_reads_do_not_wait_for_each_other(slow, other):
    t, late = filled(3), filled(0)
    busy = stall(slow)
    late.copy_from(t, stream=slow)
    assert t.to("pinned", stream=other)[0].item() == 3
    assert not busy.query()


@pytest.mark.parametrize("kind", ["pinned", "managed"])
@pytest.mark.parametrize(
    "read",
    [
        lambda t: t.tolist()[-1],
        lambda t: t.to_numpy()[-1],
        lambda t: memoryview(t)[-1],
        lambda t: np.from_dlpack(t)[-1],
        lambda t: float(repr(t)[16]),
        lambda t: ts.compare(t, np.ones(COUNT)).ok,
        lambda t: ts.from_blob(ts.data_ptr(t), 1, t.dtype).item(),
    ],
)
def test_rule_2_the_host_waits_to_read(slow, kind, read):
    ones, t = filled(1), filled(0, kind)
    stall(slow)
    t.copy_from(ones, stream=slow)
    assert read(t) == 1


def test_rule_2_the_host_waits_to_write(slow):
    host, t = filled(1, "pinned"), filled(0)
    stall(slow)
    t.copy_from(host, stream=slow)
    host.fill(2)
    assert values(t) == {1}


def test_rule_2_later_work_on_the_same_stream_is_not_waited_for(slow):
    host = filled(1).to("pinned", stream=slow)
    busy = stall(slow)
    assert host[0].item() == 1
    assert not busy.query()


def test_rule_3_dropped_memory_is_not_reused_under_pending_work(slow, other):
    pool = ts.Pool("cuda")
    t = ts.empty(COUNT, pool=pool)
    busy = stall(slow)
    t.fill(1, stream=slow)
    del t
    assert not busy.query()
    successor = ts.full(COUNT, 2, pool=pool, stream=other)
    assert values(successor) == {2}


def test_rule_3_memory_reused_on_its_own_stream_carries_its_pending_work(slow, other):
    pool = ts.Pool("cuda")
    stall(slow)
    address = ts.full(COUNT, 1, pool=pool, stream=slow).ptr
    successor = ts.empty(COUNT, pool=pool, stream=slow)
    assert successor.ptr == address
    assert values(successor.fill(2, stream=other)) == {2}


def test_rule_3_a_plain_allocation_gets_idle_memory():
    pool = ts.Pool("cuda")
    stall(torch.cuda.default_stream())
    address = ts.full(COUNT, 1, pool=pool).ptr
    assert ts.full(COUNT, 1, pool=pool).ptr == address != ts.empty(COUNT, pool=pool).ptr


def test_rule_3_a_deleter_waits_for_pending_work(slow):
    memory, freed = filled(0), []
    t = ts.from_blob(memory.ptr, COUNT, "float32", deleter=lambda _: freed.append(busy.query()))
    busy = stall(slow)
    t.fill(1, stream=slow)
    del t
    ts.empty(1, device="cuda")
    assert (freed, busy.query()) == ([], False)
    slow.synchronize()
    assert freed == [True]


def test_rule_3_an_imports_memory_is_held_under_pending_work(slow):
    result = filled(0)
    t = ts.asarray(torch.ones(COUNT, device="cuda"))
    stall(slow)
    result.copy_from(t, stream=slow)
    del t
    torch.full((COUNT,), 2.0, device="cuda")
    assert values(result) == {1}


@pytest.fixture(params=["torch", "cupy", "torch by dlpack", "cupy by dlpack"])
def side(request):
    side = SIDES[request.param.split()[0]]()
    if request.param.endswith("dlpack"):
        side.take = needs(request.param.split()[0]).from_dlpack
    with side.current():
        side.array = side.new()
        side.array += 1
        side.array[...] = side.take(filled(0))
    torch.cuda.synchronize()
    return side


def test_rule_4_an_import_follows_the_producers_stream(side, other):
    with side.current():
        busy = side.stall()
        side.array += 1
        t = ts.asarray(side.array)
    copy = t.copy(stream=other)
    assert not busy.query()
    assert values(copy) == {1}


def test_rule_4_an_export_makes_the_consumer_wait(side, slow):
    t = filled(0)
    busy = stall(slow)
    t.fill(1, stream=slow)
    with side.current():
        side.array[...] = side.take(t)
    assert not busy.query()
    torch.cuda.synchronize()
    assert set(side.array.tolist()) == {1}


def test_rule_4_what_a_consumer_queues_counts_as_a_write(side, other):
    t = filled(0)
    with side.current():
        export = side.take(t)
        for expected in (1, 2):
            side.stall()
            export += 1
            assert t.to("pinned", stream=other)[-1].item() == expected


@pytest.mark.parametrize("side", ["torch", "cupy"], indirect=True)
def test_rule_4_a_stream_named_at_the_export_counts_too(side):
    t = filled(0)
    export = side.take(t, stream=side.stream)
    with side.current():
        side.stall()
        export += 1
    assert t[-1].item() == 1


def test_rule_4_a_consumers_work_outlasts_its_export(side, other):
    pool = ts.Pool("cuda")
    with side.current():
        export = side.take(ts.empty(COUNT, pool=pool))
        side.stall()
        export += 1
        del export
    assert values(ts.full(COUNT, 5, pool=pool, stream=other)) == {5}


def test_rule_4_other_producers_are_asked_to_order_their_work(slow, other):
    class Producer:
        def __init__(self, t):
            self.__dlpack__, self.__dlpack_device__ = t.__dlpack__, t.__dlpack_device__

    t = filled(0)
    stall(slow)
    imported = ts.asarray(Producer(t.fill(1, stream=slow)))
    assert values(imported.copy(stream=other)) == {1}


def test_rule_4_the_cuda_array_interface_is_ordered(slow, other):
    class Foreign:
        pass

    t, foreign = filled(0), Foreign()
    foreign.__cuda_array_interface__ = t.__cuda_array_interface__ | {"stream": slow.handle}
    stall(slow)
    t.fill(1, stream=slow)
    assert values(ts.asarray(foreign).copy(stream=other)) == {1}
    stall(slow)
    foreign.__cuda_array_interface__ = t.fill(2, stream=slow).__cuda_array_interface__
    assert torch.as_tensor(foreign, device="cuda")[-1].item() == 2


@pytest.mark.parametrize("how", ["record_use", "from_blob", "data_ptr"])
def test_rule_4_work_on_a_bare_address_can_be_declared(slow, other, how):
    t = filled(0)
    unseen = ts.from_blob(t.ptr, COUNT, "float32")
    if how == "data_ptr":
        ts.data_ptr(t, stream=slow)
    stall(slow)
    unseen.fill(1, stream=slow)
    if how == "record_use":
        t.record_use(slow)
    seen = ts.from_blob(t.ptr, COUNT, "float32", stream=slow.handle) if how == "from_blob" else t
    assert values(seen.copy(stream=other)) == {1}


def test_rule_5_an_upload_has_finished_with_pageable_memory(slow):
    t, source = filled(0), np.ones(COUNT, "float32")
    stall(slow)
    t.copy_from(source, stream=slow)
    source[:] = 2
    assert values(t) == {1}


def test_rule_5_a_download_has_finished_with_pageable_memory(slow):
    t, target = filled(0), np.zeros(COUNT, "float32")
    stall(slow)
    ts.asarray(target).copy_from(t.fill(7, stream=slow), stream=slow)
    assert set(target.tolist()) == {7}


@pytest.mark.parametrize("busy_stream", [torch.cuda.Stream, torch.cuda.default_stream])
def test_an_unrelated_busy_stream_is_not_waited_for(other, busy_stream):
    def work():
        with other:
            t = ts.asarray(np.ones(COUNT, "float32"), device="cuda")
            assert ts.compare(t.astype("bfloat16") ** 2, t.to("pinned"))
            growing = ts.full(COUNT, 1, device="cuda", max_size=1 << 24)
            growing.resize(1 << 22)
            assert growing[0].item() == ts.full(COUNT, 1, device="managed")[0].item() == 1
        other.synchronize()
        ts.memory_stats("cuda")

    work()
    busy = stall(busy_stream())
    work()
    ts.empty(123_456_789, "uint8", device="cuda")
    assert not busy.query()
