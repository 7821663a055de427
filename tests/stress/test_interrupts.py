"""Ctrl-C in work that would take hours, or in a wait. test_hazards.py covers what it leaves."""

import signal

import pytest
import torch

import tenspan as ts
from tests.support.common import run_python
from tests.support.streams import COUNT, filled, stall, values

pytestmark = pytest.mark.exclusive


@pytest.mark.parametrize("threads", ["1", "4"])
def test_endless_work_stops_and_leaves_nothing(tmp_path, threads):
    code = f"""
        import os, resource, signal, tenspan as ts
        os.chdir("{tmp_path}")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        row = ts.full(1 << 16, 1, "bfloat16")
        endless = row.broadcast_to((1 << 14, 1 << 14, row.size))
        ts.save("old.safetensors", {{"row": row}})
        used = ts.memory_stats("cpu").used
        for work in (
            lambda: ts.compare(endless, endless),
            lambda: ts.compare_logits(endless[: 1 << 10], endless[: 1 << 10]),
            lambda: ts.save("old.safetensors", {{"row": endless}}),
        ):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                work()
            except KeyboardInterrupt:
                print("stopped")
        assert ts.memory_stats("cpu").used == used
        assert os.listdir() == ["old.safetensors"]
        assert ts.compare(ts.load("old.safetensors")["row"], row)
    """
    assert run_python(code, timeout=60, TENSPAN_NUM_THREADS=threads).split() == ["stopped"] * 3


@pytest.mark.parametrize("threads", ["1", "4"])
def test_an_endless_write_stops_with_each_element_old_or_new(threads):
    code = """
        import signal, numpy as np, tenspan as ts
        from tenspan.ops.cpu import kernels
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        side = 1 << 21
        memory = np.empty(2 * side)
        endless = ts.asarray(np.lib.stride_tricks.as_strided(memory, (side, side), (8, 8)))
        row = ts.full(side, 4, "float64")
        rows, narrow_rows = (t.broadcast_to(endless.shape) for t in (row, row.astype("int8")))
        for work, new in (
            (lambda: endless.fill(3), 3),
            (lambda: endless.copy_from(rows), 4),
            (lambda: endless.copy_from(narrow_rows), 4),
            (lambda: kernels.power(endless, rows, 1.5), 8),
        ):
            memory[:] = -1
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                work()
            except KeyboardInterrupt:
                print(np.unique(memory[:-1]).tolist() == [-1, new])
    """
    assert run_python(code, timeout=60, TENSPAN_NUM_THREADS=threads).split() == ["True"] * 4


def test_long_work_in_a_finaliser_at_exit_is_not_interrupted():
    code = """
        import os, tenspan as ts

        class Late:
            def __del__(self, compare=ts.compare, write=os.write):
                write(1, b"%d" % compare(self.actual, self.expected).mismatches)

        late, row = Late(), ts.zeros(1 << 16)
        other = row.copy()
        other[-1] = 1
        ts.compare(row, other)  # nothing can be imported at exit
        late.actual, late.expected = (t.broadcast_to((1 << 13, t.size)) for t in (row, other))
    """
    assert int(run_python(code)) == 1 << 13


def test_an_interrupted_power_is_dropped_unfinished():
    code = """
        import resource, signal, tenspan as ts
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        bases = ts.full(64, 1.5 + 2j, "complex64").broadcast_to((1 << 22, 64))  # 2 GiB of powers
        used = ts.memory_stats("cpu").used
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            bases**1.7
        except KeyboardInterrupt:
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
            print(ts.memory_stats("cpu").used == used, grown < 1 << 20)
    """
    assert run_python(code, TENSPAN_NUM_THREADS="2").split() == ["True", "True"]


@pytest.mark.parametrize("work", ['ts.load("large.npy")', 'ts.save("saved.npy", large)'])
def test_a_large_file_is_not_finished_first(tmp_path, work):
    code = f"""
        import glob, os, signal, numpy as np, tenspan as ts
        os.chdir("{tmp_path}")
        large = ts.zeros(2 << 30, "uint8")
        np.lib.format.open_memmap("large.npy", "w+", "uint8", large.shape)  # a sparse file
        ts.save("small.npy", large[:1]), ts.load("small.npy")

        def stop(*details):
            resident = int(open("/proc/self/statm").read().split()[1]) * 4096
            print(resident + sum(map(os.path.getsize, glob.glob(".*"))), flush=True)
            raise SystemExit

        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        {work}
    """
    assert int(run_python(code)) < 3 << 29
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large.npy", "small.npy"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wait",
    [
        lambda t, stream: stream.synchronize(),
        lambda t, stream: stream.record().synchronize(),
        lambda t, stream: t.to_numpy(),
        lambda t, stream: t.release() or ts.trim(),
    ],
)
def test_a_wait_for_the_gpu_stops(wait):
    stream, ones, t = ts.Stream(), filled(1), filled(0, "pinned")
    copy = ts.empty(COUNT, device="cuda")
    copy.copy_from(t.copy_from(ones).fill(0))  # a first use may wait for every stream
    torch.cuda.synchronize()
    stall(stream)
    busy = stall(stream)
    copy.copy_from(t.copy_from(ones, stream=stream), stream=stream)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        with pytest.raises(KeyboardInterrupt):
            wait(t, stream)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert not busy.query()
    assert values(copy) == {1}
