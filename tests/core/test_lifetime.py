import gc
import os
import threading
import weakref

import numpy as np
import pytest

import tenspan as ts
from tests.support.common import run_python
from tests.support.memory import Lender, resident_bytes


class Cache:
    """An object whose tensor refers back to it, as its owner and through its deleter."""

    def __init__(self, lender, on_collection=lambda cache: None):
        self.freed, self.on_collection = lender.freed, on_collection
        self.tensor = ts.from_blob(lender.ptr, 4, "float32", owner=self, deleter=self.free)

    def free(self, ptr):
        self.freed.append(ptr)

    def __del__(self):
        self.on_collection(self)


def test_release_lets_go_of_this_handle_alone(device):
    lender = Lender(device)
    with lender.wrap() as t:
        view = t[1:]
    assert (t.shape, t.ptr, t.capacity, t.device.kind) == ((0,), 0, 0, device)
    assert (view.tolist(), lender.freed_by_now()) == ([1, 2, 3], [])
    view.release()
    view.release()
    assert lender.freed_by_now() == [lender.ptr]


def test_an_export_holds_the_storage_and_not_the_handle():
    t = ts.asarray([[1, 2], [3, 4]])
    exports = [memoryview(t), t.to_numpy(), t.to_torch()]
    capsule = t.__dlpack__()
    t.resize((1,) * 9 + (2,))
    handle = weakref.ref(t)
    del t
    assert handle() is None
    for export in [*exports, np.from_dlpack(ts.asarray(capsule))]:
        assert export.tolist() == [[1, 2], [3, 4]]


def test_a_cycle_through_owner_and_deleter_is_collected():
    lender = Lender()
    cache = weakref.ref(Cache(lender))
    gc.collect()
    assert (cache(), lender.freed) == (None, [lender.ptr])


def test_an_export_keeps_a_cycle_alive():
    lender = Lender()
    export = Cache(lender).tensor.to_numpy()
    gc.collect()
    assert lender.freed == []
    del export
    gc.collect()
    assert lender.freed == [lender.ptr]


def test_a_rescued_handle_acts_as_released():
    lender, rescued = Lender(), []
    cache = Cache(lender, lambda cache: rescued.extend([cache.tensor, cache.view]))
    cache.view = cache.tensor[1:]
    del cache
    gc.collect()
    assert lender.freed == [lender.ptr]
    assert [(t.ptr, t.shape, t.to_torch().tolist()) for t in rescued] == [(0, (0,), [])] * 2


@pytest.mark.parametrize("make", [ts.Tensor.to_numpy, ts.Tensor.flatten])
def test_an_export_or_view_made_by_a_finaliser_holds_the_memory(make, no_gc):
    lender, made = Lender(), []
    Cache(lender, lambda cache: made.append(make(cache.tensor)))
    gc.collect()
    assert (made[0].tolist(), lender.freed) == ([0, 1, 2, 3], [])
    made.clear()
    assert lender.freed == [lender.ptr]


def test_a_call_that_a_finaliser_starts_in_a_thread_keeps_its_memory(no_gc):
    lender, begun, collected = Lender(), threading.Event(), threading.Event()

    class Late:
        def __index__(self):
            begun.set()
            collected.wait()
            return 3

    def read_in_a_thread(cache):
        thread.tensor = cache.tensor
        thread.start()
        begun.wait()

    seen = []
    thread = threading.Thread(target=lambda: seen.append(thread.tensor[Late()].item()))
    Cache(lender, read_in_a_thread)
    gc.collect()
    freed_during_the_call = lender.freed[:]
    collected.set()
    thread.join()
    assert (freed_during_the_call, seen, lender.freed) == ([], [3], [lender.ptr])


def test_a_finaliser_may_use_a_view_of_borrowed_memory_that_is_held_elsewhere(no_gc):
    lender, rescued = Lender(), []
    t = lender.wrap()
    for _ in range(3):
        view = t[1:]
        Cache(Lender(), lambda cache: rescued.append(cache.view)).view = view
        del view
        gc.collect()
    assert [view.tolist() for view in rescued] == [[1, 2, 3]] * 3


def test_cycles_are_collected_however_often_their_handles_are_reused(no_gc):
    lender = Lender()
    for _ in range(3):
        Cache(lender), Cache(lender)
        gc.collect()
    assert lender.freed == [lender.ptr] * 6


def test_collected_views_of_memory_that_lives_on_leave_nothing_behind(no_gc):
    t, counts = Lender().wrap(), []
    for _ in range(3):
        cycle = [t[1:] for _ in range(100)]
        cycle.append(cycle)
        del cycle
        gc.collect()
        counts.append(sum(len(x) for x in gc.get_referents(t._storage) if type(x) is list))
    assert counts == [100] * 3


def test_a_finaliser_may_use_an_allocated_tensor():
    seen = []

    class Holder:
        def __del__(self):
            seen.append(self.tensor.tolist())

    tensor = ts.full(2, 3)
    holder = Holder()
    holder.tensor, holder.cycle = tensor, holder
    del holder, tensor
    gc.collect()
    assert seen == [[3, 3]]


def test_a_deleter_may_use_the_handle_that_is_being_released():
    seen = []
    t = ts.from_blob(Lender().ptr, 4, "float32", deleter=lambda ptr: seen.append(t.tolist()))
    t.release()
    assert seen == [[]]


def test_a_long_chain_of_hand_offs_unwinds():
    code = """
        import tenspan as ts
        t = ts.from_blob(64, 0, "int8", deleter=lambda ptr: print("freed"))
        for turn in range(200_000):
            t = ts.asarray(t.to_numpy() if turn % 2 else t.__dlpack__())
        del t
        print("done")
    """
    assert run_python(code).split() == ["freed", "done"]


def test_exports_may_go_on_another_thread_or_at_exit(device):
    code = f"""
        import os, threading, tenspan as ts
        memory = ts.zeros(4, device="{device}")
        def export(name):
            deleter = lambda ptr, write=os.write: write(1, name)
            return ts.from_blob(memory.ptr, 4, "float32", deleter=deleter)[1:].to_torch()
        box = [export(b"thread ")]
        worker = threading.Thread(target=box.clear)
        worker.start(), worker.join(), ts.trim()
        kept = export(b"exit ")
    """
    assert run_python(code).split() in (["thread"], ["thread", "exit"])


def test_memory_stays_flat_on_good_and_bad_paths():
    before = resident_bytes()
    for _ in range(300):
        t = ts.asarray(np.ones(1 << 17))
        t.__dlpack__()
        for refused in (t[::-1].to_torch, t[::-1].__dlpack__, t.as_readonly().to_torch):
            with pytest.raises(BufferError):
                refused()
    assert resident_bytes() - before < 64 << 20


def test_threads_may_share_a_handle_that_another_resizes(device):
    t = ts.full(1 << 14, 1, "int32", device=device)
    failures, stop = [], threading.Event()

    def use():
        try:
            while not stop.is_set():
                assert t.copy().ndim == 1
                t.fill(1)
        except Exception as error:
            failures.append(error)

    workers = [threading.Thread(target=use) for _ in range(2)]
    for worker in workers:
        worker.start()
    for turn in range(100):
        t.release()
        t.resize(1 << 14 + turn % 5)
        t.resize(turn)
        os.sched_yield()
    stop.set()
    for worker in workers:
        worker.join()
    assert failures == []


def test_a_forked_child_has_its_own_copy():
    code = """
        import os, tenspan as ts
        tensors = [ts.full(4, 1), ts.full(1 << 22, 1), ts.full(4, 1, max_size=1 << 20)]
        if os.fork() == 0:
            os._exit(not all(ts.compare(t.fill(2), ts.full(t.shape, 2)) for t in tensors))
        print(os.wait()[1], [t[-1].item() for t in tensors])
    """
    assert run_python(code) == "0 [1.0, 1.0, 1.0]"
