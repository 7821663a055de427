"""The worker threads: their number, and living with signals, other threads and fork."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenspan as ts
from tenspan._core.control_groups import cpu_quota
from tenspan.ops.cpu import kernels
from tests.support.common import smallest_stack
from tests.support.oracles import DTYPES, assert_same_bits, get, numpy_type

needs_workers = pytest.mark.skipif(ts.get_num_threads() < 2, reason="needs two CPUs")

PRELUDE = """
import os, signal, threading
from pathlib import Path
import numpy as np
import tenspan as ts

def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "tenspan\\n"]

large = np.arange(1 << 21, dtype=np.float32)

def work():
    assert ts.compare(ts.asarray(large).astype(ts.float64), large, atol=0)
"""


def run(program, **environment):
    """Runs a program in a process that has started no worker yet."""
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done


@needs_workers
def test_only_large_inputs_start_workers():
    run("""
        assert ts.compare(ts.asarray(large[:1000]).astype(ts.float16), large[:1000])
        assert not workers()
        work()
        assert 0 < len(workers()) < ts.get_num_threads()
    """)


def run_on_a_small_stack(program, **environment):
    """Runs the program's `job` on the smallest stack that Python allows, where NumPy works."""
    on_a_thread = f"""
        from concurrent.futures import ThreadPoolExecutor
        threading.stack_size({smallest_stack()})
        with ThreadPoolExecutor(1) as thread:
            thread.submit(job).result()
    """
    # With one thread, every task runs on the caller's stack.
    run(program + on_a_thread, TENSPAN_NUM_THREADS="1", **environment)


@pytest.mark.parametrize("target", kernels.simd_targets())
def test_every_kernel_works_on_a_small_stack(target):
    program = f"""
        from tenspan.ops.cpu import kernels
        kernels.use_simd_target({target!r})
        values = ts.asarray(np.resize([1.0, 1, 2, 4, 1], (131, 259)))

        def layouts(t):
            transposed = t.permute(1, 0).contiguous().permute(1, 0)
            return t, transposed, t[:, ::2], t[:1], t[:, :1].broadcast_to(t.shape)

        def job():
            for source in {DTYPES}:
                t = values.astype(source)
                for target in {DTYPES}:
                    for saturate in (False, True):
                        cast = t.astype(target, saturate=saturate)
                    assert ts.compare(cast, t).ok or "bool" in (source, target)
                for view in layouts(t):
                    assert ts.compare(view.astype("float64"), view)
                    assert ts.compare(view**2, view.copy() ** 2)
                    assert ts.compare(view**3, view.copy() ** 3, equal_nan=True)
                    if "float" in source:
                        assert ts.compare_logits(view**0.5, view.copy() ** 0.5)
                        assert ts.compare_logits(view[:, :9], view[:, :9] ** 1)
                t[:, ::2].fill(1)
                assert ts.compare(t[:, ::2], ts.full((131, 130), 1, source))
            huge = np.full(2000, 2**62)
            assert ts.compare(huge, huge + 1).mismatches == 2000
            streamed = ts.full(1 << 22, 3, "int8").astype("float64")
            assert ts.compare(streamed, np.full(1 << 22, 3.0))
    """
    run_on_a_small_stack(program)


def test_blocks_files_and_diff_work_on_a_small_stack(tmp_path):
    program = """
        import tenspan.testing
        values = np.random.default_rng(0).normal(size=(300, 700)).astype("f4")

        def job():
            os.chdir(os.environ["FOLDER"])
            t, blocks = ts.asarray(values), ts.zeros((300, 700))
            ts.copy_blocks(blocks, t, range(300), range(299, -1, -1))
            assert np.array_equal(blocks.to_numpy(), values[::-1])
            for name in ("one.npz", "one.safetensors"):
                ts.save(name, {"x": t.permute(1, 0)})
                loaded = ts.load(name).read("x", dtype="float64")
                assert ts.compare(loaded, values.T, atol=0, rtol=0)
            ts.save("one.npy", t)
            assert np.array_equal(ts.load("one.npy").to_numpy(), values)
            ts.save("other.safetensors", {"x": (t**2).astype("bfloat16").permute(1, 0)})
            assert not tenspan.testing.diff("other.safetensors", "one.safetensors").ok
    """
    if sys.version_info >= (3, 12):
        # Python's own imports, such as that of zipfile, overflow such a stack.
        program += "    job()  # makes the imports\n"
    run_on_a_small_stack(program, FOLDER=str(tmp_path))


def test_the_environment_limits_threads():
    run("work(); assert (ts.get_num_threads(), workers()) == (1, [])", TENSPAN_NUM_THREADS="1")


def test_a_bad_setting_only_warns():
    assert "TENSPAN_NUM_THREADS='many'" in run("work()", TENSPAN_NUM_THREADS="many").stderr


def test_threads_respect_affinity():
    run("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        ts.set_num_threads(100)
        work()
        assert (ts.get_num_threads(), workers()) == (1, [])
    """)


@pytest.mark.skipif(ts.get_num_threads() < 3, reason="needs three CPUs")
def test_running_workers_follow_a_narrower_affinity():
    run("""
        work()
        allowed = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, allowed)
        work()
        assert all(os.sched_getaffinity(int(task.name)) == allowed for task in workers())
    """)


@needs_workers
@pytest.mark.parametrize(
    "restriction",
    ["os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "ts.set_num_threads(1)"],
)
def test_running_workers_stay_idle_once_one_thread_is_allowed(restriction):
    run(
        f"""
        import time
        def others_work():
            return time.process_time() - time.thread_time()
        work()
        assert workers()
        {restriction}
        time.sleep(0.05)
        before, start = others_work(), time.thread_time()
        while time.thread_time() < start + 0.2:
            work()
        assert others_work() - before < 0.03
    """,
        OPENBLAS_NUM_THREADS="1",
    )


V1_QUOTA, V1_PERIOD = "cpu/job/cpu.cfs_quota_us", "cpu/job/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/hidden/by/the/container", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, sys.maxsize),
        ("3:cpuset:/\n2:cpu,cpuacct:/job", {V1_QUOTA: "400000", V1_PERIOD: "100000"}, 4),
        ("2:cpu,cpuacct:/job", {V1_QUOTA: "-1", V1_PERIOD: "100000"}, sys.maxsize),
    ],
)
def test_the_quota_of_control_groups(tmp_path, groups, files, cpus):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(str(tmp_path), str(tmp_path / "groups")) == cpus


@needs_workers
def test_workers_leave_signals_to_other_threads():
    run(
        """
        work()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)  # fatal if any thread would take it
        work()
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
    """,
        OPENBLAS_NUM_THREADS="1",
    )


@needs_workers
def test_a_child_forked_in_the_middle_of_a_job_starts_its_own_workers():
    run("""
        stop = threading.Event()
        def keep_busy():
            while not stop.is_set():
                work()
        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for _ in range(20):
            work()
            if (child := os.fork()) == 0:
                signal.alarm(60)
                work()
                os._exit(0 if workers() else 1)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        busy.join()
    """)


def test_bad_limits(restored_limit):
    with pytest.raises(ValueError, match="0 threads"):
        ts.set_num_threads(0)
    with pytest.raises(TypeError):
        ts.set_num_threads(1.5)


@needs_workers
def test_metrics_do_not_depend_on_the_number_of_threads(restored_limit):
    actual, expected = np.random.default_rng(0).normal(size=(2, 5, 100_003))
    many = ts.compare_logits(actual, expected).to_dict(), ts.compare(actual, expected).to_dict()
    ts.set_num_threads(1)
    assert ts.get_num_threads() == 1
    one = ts.compare_logits(actual, expected).to_dict(), ts.compare(actual, expected).to_dict()
    assert one == many


def test_concurrent_callers_each_get_their_own_result():
    def caller(number):
        values = np.full(400_000, number, np.float32)
        values[number] = -1
        for _ in range(30):
            copy = ts.asarray(values).astype(ts.int32)
            result = ts.compare(copy, ts.full(values.shape, number, ts.int8))
            assert result.first_mismatches == [(number,)]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(caller, range(6)))


def test_threads_may_write_the_two_halves_of_the_same_bytes():
    t = ts.zeros(400_000, ts.uint4)

    def writer(half):
        for value in range(1, 8):
            t[half::2] = value + 8 * half
            assert (get(t)[half::2] == value + 8 * half).all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(writer, range(2)))
    assert_same_bits(get(t), np.tile([7, 15], 200_000).astype(numpy_type("uint4")))
