"""Deleters that call back, block or fail, and what is alive at a fork or at exit."""

import ctypes
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import tenspan as ts
from tests.support.common import needs, run_python
from tests.support.memory import Lender


def with_deleter(deleter, owner=None):
    return ts.from_blob(64, 0, "int8", deleter=deleter, owner=owner)


def chain(length, freed):
    t = with_deleter(freed.append)
    for _ in range(length):
        t = ts.asarray(t.to_numpy())
    return t


def test_a_deleter_may_do_anything_with_the_pool_that_its_memory_came_from(device):
    pool, seen = ts.Pool(device, limit=4096), []
    box = [ts.empty(4096, "uint8", pool=pool)]

    def give_back(address):
        box.clear()
        ts.trim()
        gc.collect(0)
        seen.append(ts.full(4096, 3, "uint8", pool=pool)[-1].item())

    ts.from_blob(box[0].ptr, 4096, "uint8", deleter=give_back).fill(1)
    ts.trim()
    assert (seen, pool.stats().used) == ([3], 0)


def test_code_that_a_release_runs_finds_the_handle_whole():
    """This needs Cython to store a field's new value before it releases the old one."""
    t, views = ts.zeros(4), []
    watch = weakref.ref(t._storage, lambda _: views.append(t[:]))
    t.release()
    assert watch() is None
    assert views[0]._storage is t._storage


def test_a_deleter_may_wrap_the_same_memory_again():
    lender, again = Lender(), []
    ts.from_blob(lender.ptr, 4, "float32", deleter=lambda ptr: again.append(lender.wrap()))
    assert (again[0].tolist(), lender.freed) == ([0, 1, 2, 3], [])
    again.clear()
    assert lender.freed == [lender.ptr]


def test_deleters_that_drop_each_other_without_end_all_run():
    tensors, freed = [], []

    def drop_the_next(address):
        freed.append(address)
        del tensors[-1:]

    tensors += [with_deleter(drop_the_next) for _ in range(5000)]
    del tensors[-1]
    assert (len(freed), tensors) == (5000, [])


def test_a_failing_deleter_spares_other_deleters_and_the_error_in_flight(monkeypatch):
    reported, freed = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda details: reported.append(details.exc_type))
    with pytest.raises(KeyError):
        [with_deleter(lambda ptr: 1 / 0, owner=with_deleter(freed.append)).to_torch(), {}[0]]
    assert (reported, freed) == ([ZeroDivisionError], [64])


def test_a_blocked_deleter_holds_up_no_other_threads():
    entered, leave, freed = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=with_deleter, args=[lambda ptr: entered.set() or leave.wait()])
    thread.start()
    entered.wait()
    try:
        chain(200, freed)
        assert freed == [64]
    finally:
        leave.set()
        thread.join()


def test_a_child_forked_at_any_step_of_another_threads_growth_can_grow_too():
    code = """
        import itertools, os, signal, sys, threading, tenspan as ts

        def fork_and_grow():
            if os.fork() == 0:
                signal.alarm(20)
                t.resize(1 << 16)
                os._exit(t.fill(2)[-1].item() != 2)
            statuses.append(os.wait()[1])

        def at_each_step(frame, event, argument):
            other = threading.Thread(target=fork_and_grow)
            other.start(), other.join()

        t, statuses = ts.zeros(4, max_size=1 << 16), []
        sys.setprofile(at_each_step)
        t.resize(1 << 12)
        sys.setprofile(None)
        print(set(statuses), len(statuses) > 5)
    """
    assert run_python(code) == "{0} True"


def test_exit_is_quiet_whatever_is_alive_or_running(tmp_path):
    code = f"""
        import atexit, ctypes, os, sys, threading, numpy as np, tenspan as ts
        os.dup2(1, 2)
        ts.save("{tmp_path}/a.safetensors", {{"a": np.ones(9)}})

        def everything():
            tensors = [
                ts.full(9, 1),
                ts.full(9, 1, pool=ts.Pool("cpu", cache_limit=0)),
                ts.full(9, 1, max_size=99),
                ts.full(9, 1, shared=True),
                ts.asarray(bytearray(9)),
                ts.load("{tmp_path}/a.safetensors", mmap=True)["a"],
                ts.from_blob(64, 0, "int8", deleter=lambda ptr: None),
            ]
            kinds = memoryview, np.from_dlpack, ts.Tensor.to_numpy
            exports = [kind(t) for t in tensors for kind in kinds]
            exports += [t.__dlpack__(max_version=(1, 0)) for t in tensors]
            return tensors, exports, [ts.asarray(export) for export in exports[:-3]]

        class Server:
            def __init__(self):
                self.kept, self.cycle = everything(), self
                self.handle = ts.share(self.kept[0][3])

            def __del__(self, ts=ts, write=os.write):
                ts.unshare(self.handle)
                write(1, b"%d" % self.kept[0][0].copy()[0].item())

        def keep_busy(work):
            while True:
                work()

        server, sys.kept = Server(), everything()
        atexit.register(everything)
        large = ts.zeros(1 << 22)
        for work in (large.copy, lambda: ts.compare(large, large), lambda: large[1:].__dlpack__()):
            threading.Thread(target=keep_busy, args=[work], daemon=True).start()
    """
    assert run_python(code) in ("1", "")  # a daemon thread's frames may keep the server alive


def test_a_daemon_threads_comparison_may_outlast_the_interpreter():
    code = """
        import ctypes, threading, time, tenspan as ts
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(700_000), None)  # a slow library's exit
        ts.compare([1], [1])
        large = ts.zeros(1 << 22).broadcast_to((1 << 16, 1 << 22))
        threading.Thread(target=ts.compare, args=[large, large], daemon=True).start()
        time.sleep(0.1)
    """
    assert run_python(code) == ""


def test_an_offer_can_be_withdrawn_at_exit():
    code = """
        import os, tenspan as ts
        os.dup2(1, 2)

        class Server:
            def __del__(self, unshare=ts.unshare, write=os.write):
                unshare(self.handle)
                write(1, b"withdrawn")

        server = Server()
        server.handle = ts.share(ts.zeros(4, shared=True))
    """
    assert run_python(code) == "withdrawn"


@pytest.mark.parametrize(
    "consume",
    [
        lambda t: np.ndarray(t.shape, "float32", buffer=t),
        lambda t: np.ndarray(t.shape, "float32", buffer=memoryview(t)),
        lambda t: needs("torch").frombuffer(t, dtype=needs("torch").float32),
        lambda t: (ctypes.c_float * 4).from_buffer(t),
    ],
)
def test_consumers_that_drop_their_buffer_still_hold_the_memory(consume, no_gc):
    lender = Lender()
    t = lender.wrap()
    consumer = consume(t)
    t.release()
    assert (lender.freed, list(consumer)) == ([], [0, 1, 2, 3])
    del consumer, t
    assert lender.freed == [lender.ptr]


class Bytes(bytearray):
    pass


class Described:
    def __init__(self):
        self.array = np.zeros(4)
        self.__array_interface__ = self.array.__array_interface__


@pytest.mark.parametrize("make", [lambda: Bytes(4), Described])
def test_a_source_that_keeps_its_own_import_is_collected(make, no_gc):
    source = make()
    source.tensor = ts.asarray(source)
    source, view = weakref.ref(source), source.tensor.fill(1)[1:]
    gc.collect(0)
    assert (source() is not None, view.tolist()) == (True, [1, 1, 1])
    del view
    gc.collect(1)
    assert source() is None
