"""Pools that sleep and wake, and that lend their memory to torch and CuPy."""

import contextlib
import resource
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

import tenspan as ts
from tenspan._core.control_groups import memory_headroom
from tests.conftest import on_gpu
from tests.support.common import needs, run_python
from tests.support.memory import read, resident_bytes
from tests.support.streams import stall

MIB = 1 << 20
gpu = pytest.mark.gpu
exclusive = pytest.mark.exclusive


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def pool(request):
    return ts.Pool(request.param, sleepable=True)


@pytest.fixture
def gpu_pool():
    return ts.Pool("cuda", sleepable=True)


@pytest.fixture
def torch():
    return needs("torch")


def counting(pool, nbytes):
    return ts.empty(nbytes // 4, ts.int32, pool=pool).copy_from(np.arange(nbytes // 4))


def is_counting(t):
    return np.array_equal(read(t), np.arange(t.size))


def free_on_gpu():
    return needs("torch").cuda.mem_get_info()[0]


@pytest.mark.parametrize("name", ["SleepMachine", on_gpu("GpuSleepMachine")])
def test_any_sequence_of_calls(name, torch):
    machine = getattr(needs("tests.support.sleep_machine"), name)
    few = settings(max_examples=settings.default.max_examples // 3, stateful_step_count=30)
    run_state_machine_as_test(machine, settings=few)


def test_dropped_contents_read_as_zeros_at_the_same_addresses(pool):
    tensors = [counting(pool, nbytes) for nbytes in (400, 400, 5 * MIB)]
    addresses, before = [t.ptr for t in tensors], pool.stats()
    for _ in range(2):
        pool.sleep(keep=False)
    assert pool.asleep
    assert pool.stats() == (before.used, 0, before.peak)
    for _ in range(2):
        pool.wake()
    assert not pool.asleep
    assert pool.stats() == before
    assert [t.ptr for t in tensors] == addresses
    assert not any(read(t).any() for t in tensors)


USES = {
    "read": lambda t: t.copy(),
    "item": lambda t: t[0].item(),
    "list": lambda t: t.tolist(),
    "fill": lambda t: t.fill(1),
    "copy into": lambda t: t.copy_from(np.ones(t.shape, np.int32)),
    "cast": lambda t: t.astype(ts.float32),
    "compare": lambda t: ts.compare(t, np.ones(t.shape)),
    "blocks": lambda t: ts.copy_blocks(t.reshape(4, -1), t.reshape(4, -1), [0], [1]),
    "numpy": lambda t: t.to_numpy(copy=True),
    "torch": lambda t: t.to_torch(),
    "dlpack": lambda t: t.__dlpack__(),
    "pointer": ts.data_ptr,
    "grow": lambda t: t.resize(10**6),
    "share": ts.share,
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_sleeping_tensor_names_wake(pool, use, torch):
    t = counting(pool, 1024)
    pool.sleep(keep=False)
    with pytest.raises(ts.DeviceError, match=r"wake\(\)"):
        USES[use](t)
    assert "asleep" in repr(t)


def test_host_exports_of_a_sleeping_tensor_are_refused():
    pool = ts.Pool("cpu", sleepable=True)
    t = counting(pool, 1024)
    pool.sleep(keep=False)
    for export in (ts.Tensor.to_numpy, np.asarray, np.from_dlpack, memoryview):
        with pytest.raises(ts.DeviceError, match=r"wake\(\)"):
            export(t)


def test_the_host_gets_a_cpu_pools_pages_back():
    pool = ts.Pool("cpu", sleepable=True)
    t = ts.full(64 * MIB, 1, ts.uint8, pool=pool)
    array, before = t.to_numpy(), resident_bytes()
    pool.sleep(keep=False)
    assert before - resident_bytes() > 60 * MIB
    pool.wake()
    t.fill(3)
    assert array.min() == 3


def test_what_cannot_sleep_is_refused():
    sleepable = ts.Pool("cpu", sleepable=True)
    for call, words in [
        (ts.Pool("cpu").sleep, "sleepable=True"),
        (ts.Pool("cpu").wake, "sleepable=True"),
        (sleepable.sleep, "keep=False"),
        (lambda: ts.empty(4, pool=sleepable, shared=True), "another pool"),
        (lambda: sleepable.lend("torch"), "on a GPU"),
        (lambda: sleepable.lend("jax"), "'torch' or 'cupy'"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert not sleepable.asleep


def test_a_tensor_that_grows_in_place_sleeps_too(pool):
    t = ts.empty(1000, ts.int32, pool=pool, max_size=1 << 30).fill(1)
    t.resize(3 * MIB)
    address = t.fill(2).ptr
    pool.sleep(keep=pool.device.kind == "cuda")
    assert pool.stats().reserved == 0
    for use in (t.fill, t.resize):
        with pytest.raises(ts.DeviceError, match=r"wake\(\)"):
            use(9 * MIB)
    pool.wake()
    assert np.unique(read(t)) == 2 * (pool.device.kind == "cuda")
    t.resize(9 * MIB)
    assert t.fill(3).ptr == address
    del t, use
    pool.trim()
    assert pool.stats()[:2] == (0, 0)


def test_the_limit_holds(pool):
    limited = ts.Pool(pool.device, limit=4 * MIB, sleepable=True)
    t = ts.empty(3 * MIB, ts.uint8, pool=limited)
    with pytest.raises(ts.OutOfMemoryError):
        ts.empty(t.size, ts.uint8, pool=limited)


@gpu
def test_sleep_waits_for_pending_work_and_keeps_its_result(gpu_pool):
    tensors, stream = [counting(gpu_pool, n) for n in (400, 70 * MIB, 3 * MIB)], ts.Stream()
    late = ts.zeros(100, pool=gpu_pool)
    stall(stream)
    late.fill(7, stream=stream)
    gpu_pool.sleep()
    del tensors[1]
    gpu_pool.wake()
    assert all(map(is_counting, tensors))
    assert read(late).tolist() == [7] * 100


@gpu
@exclusive
def test_the_driver_and_the_host_get_their_memory_back(gpu_pool):
    t = counting(gpu_pool, 512 * MIB)
    gpu_pool.sleep()
    gpu_pool.wake()  # This makes the stages.
    free, resident = free_on_gpu(), resident_bytes()
    gpu_pool.sleep()
    assert free_on_gpu() - free >= t.nbytes
    assert resident_bytes() - resident > 500 * MIB
    gpu_pool.wake()
    assert resident_bytes() - resident < 100 * MIB
    gpu_pool.sleep()
    del t
    assert resident_bytes() - resident < 100 * MIB
    gpu_pool.wake()
    assert free_on_gpu() - free >= 512 * MIB


@gpu
@exclusive
def test_dropping_a_sleeping_pool_leaks_nothing():
    counting(None, 4)
    for turn in range(4):
        pool = ts.Pool("cuda", sleepable=True)
        t = counting(pool, 256 * MIB)
        pool.sleep()
        del pool, t
        if turn == 0:
            free, resident = free_on_gpu(), resident_bytes()
    assert free_on_gpu() >= free
    assert resident_bytes() - resident < 200 * MIB


@gpu
@exclusive
def test_a_wake_that_runs_out_halfway_changes_nothing(gpu_pool):
    tensors = [counting(gpu_pool, 256 * MIB) for _ in range(5)]
    del tensors[2]  # The rest lie in two runs.
    gpu_pool.sleep()
    ts.trim()
    hog = ts.empty(free_on_gpu() - 800 * MIB, ts.uint8, pool=ts.Pool("cuda", sleepable=True))
    free = free_on_gpu()
    with pytest.raises(ts.OutOfMemoryError, match="cannot wake"):
        gpu_pool.wake()
    assert (gpu_pool.asleep, gpu_pool.stats().reserved) == (True, 0)
    assert free_on_gpu() >= free
    del hog
    gpu_pool.wake()
    assert all(map(is_counting, tensors))


@gpu
def test_a_sleep_without_host_memory_changes_nothing(gpu_pool):
    tensors = [counting(gpu_pool, 256 * MIB) for _ in range(3)]
    del tensors[1]
    with open("/proc/self/statm") as statm:
        mapped = int(statm.read().split()[0]) * 4096
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 400 * MIB, limits[1]))
    try:
        with pytest.raises(ts.OutOfMemoryError, match="keep=False"):
            gpu_pool.sleep()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert not gpu_pool.asleep
    assert all(map(is_counting, tensors))


@gpu
def test_ctrl_c_at_any_moment_loses_nothing(gpu_pool):
    t, undone = counting(gpu_pool, 1024 * MIB), set()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.geomspace(1e-5, 0.1, 16):
            for change in (gpu_pool.sleep, gpu_pool.wake):
                was_asleep = gpu_pool.asleep
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    change()
                    time.sleep(1)
                undone |= {change} if gpu_pool.asleep == was_asleep else set()
                change()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert len(undone) == 2
    assert is_counting(t)


@gpu
def test_another_threads_work_is_either_done_or_refused(gpu_pool):
    t, stop, written = ts.zeros(MIB, ts.int32, pool=gpu_pool), threading.Event(), [0]

    def write():
        while not stop.is_set():
            with contextlib.suppress(ts.DeviceError):
                t.fill(written[0] + 1)
                written[0] += 1

    (writer := threading.Thread(target=write)).start()
    for _ in range(20):
        gpu_pool.sleep()
        gpu_pool.wake()
        time.sleep(1e-3)
    stop.set()
    writer.join()
    assert np.unique(read(t)) == written[0] > 0


@gpu
def test_sleep_is_refused_during_a_capture(gpu_pool, torch):
    x = torch.zeros(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(ts.DeviceError, match="after the capture"):
            gpu_pool.sleep()
    assert not gpu_pool.asleep


@gpu
@pytest.mark.parametrize("sleepable", [False, True])
def test_lent_memory_is_counted_and_limited_and_outlives_the_pool(torch, sleepable):
    pool = ts.Pool("cuda", limit=100 * MIB, sleepable=sleepable)
    with pool.lend("torch"):
        x = torch.ones(64 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            x.clone()
    assert pool.stats() == (64 * MIB,) * 3
    with pytest.raises(ts.OutOfMemoryError):
        ts.empty(64 * MIB, ts.uint8, pool=pool)
    outside = x.clone()
    assert pool.stats().used == 64 * MIB
    with pool.lend("torch"):
        y = torch.ones(20 * MIB, dtype=torch.uint8, device="cuda")
    del x
    pool.trim()
    assert pool.stats()[:2] == (20 * MIB, 20 * MIB)
    del pool
    assert y.equal(outside[: len(y)])


@gpu
def test_loans_nest_and_cover_only_their_thread(torch):
    outer, inner = (ts.Pool("cuda", sleepable=True) for _ in range(2))
    held = []

    def allocate(mebibytes):
        held.append(torch.ones(mebibytes * MIB, dtype=torch.uint8, device="cuda"))

    with outer.lend("torch"):
        allocate(20)
        with inner.lend("torch"):
            allocate(40)
            (thread := threading.Thread(target=allocate, args=[80])).start()
            thread.join()
        allocate(24)
    assert (outer.stats().used, inner.stats().used) == (44 * MIB, 40 * MIB)


@gpu
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_graphs_own_memory_is_lent_and_is_not_reused(gpu_pool, torch, is_shared):
    graph, shared = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle() if is_shared else None
    with gpu_pool.lend("torch"):
        x = torch.ones(16 * MIB, device="cuda")
        with torch.cuda.graph(graph, pool=shared):
            y = (x * 2).sum()
        later = torch.full_like(x, 5)
    assert gpu_pool.stats().used >= 3 * x.nbytes
    gpu_pool.sleep()
    gpu_pool.wake()
    graph.replay()
    assert (y.item(), later.min().item(), later.max().item()) == (2 * x.numel(), 5, 5)
    del graph, x, y, later
    gpu_pool.trim()
    assert gpu_pool.stats()[:2] == (0, 0)


@gpu
def test_torch_can_still_multiply_and_draw_while_its_first_user_sleeps(torch):
    printed = run_python("""
        import torch, tenspan as ts
        pool, side = ts.Pool("cuda", sleepable=True), torch.cuda.Stream()

        def work():
            x = torch.ones(64, 8192, dtype=torch.float16, device="cuda")
            graph, bias = torch.cuda.CUDAGraph(), x[0, :64]
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.addmm(bias, x, x.T), x @ x.T
            with torch.cuda.graph(graph):
                y = torch.addmm(bias * 8, x, x.T) + torch.rand(1, device="cuda").floor()
            graph.replay()
            print(y.max().item(), (x @ x.T).max().item())
            return graph, x

        with pool.lend("torch"):
            kept = work()
        pool.sleep()
        work()
    """)
    assert printed.split() == ["8200.0", "8192.0"] * 2


@gpu
def test_cupy_borrows_too(gpu_pool):
    cupy = needs("cupy")
    with gpu_pool.lend("cupy"):
        x = cupy.arange(MIB, dtype="int32")
        empty = cupy.empty(0)
    assert gpu_pool.stats().used == x.nbytes + empty.nbytes
    imported = ts.asarray(x)
    gpu_pool.sleep()
    with pytest.raises(ts.DeviceError, match=r"wake\(\)"):
        imported.fill(0)
    gpu_pool.wake()
    assert np.array_equal(x.get(), np.arange(MIB))
    del x, imported
    gpu_pool.trim()
    assert gpu_pool.stats()[:2] == (0, 0)


def test_small_tensors_reuse_the_gaps_between_others(pool):
    kept = []
    for _ in range(50):
        passing = ts.empty(MIB, ts.uint8, pool=pool)
        kept.append(counting(pool, 256))
        del passing
        pool.trim()
    assert pool.stats().reserved == 2 * MIB
    assert all(map(is_counting, kept))


def test_the_limit_bounds_what_is_mapped(pool):
    limited, held = ts.Pool(pool.device, limit=16 * MIB, sleepable=True), []
    with contextlib.suppress(ts.OutOfMemoryError):
        while True:
            held.append(ts.empty(2 * MIB + 1, ts.uint8, pool=limited))
    assert limited.stats().reserved == 16 * MIB


def test_an_export_that_is_imported_again_sleeps_too(pool, torch):
    exported = counting(pool, 1024).to_torch()
    others = [exported.numpy()] if exported.is_cpu else []
    pool.sleep(keep=False)
    for array in (exported, *others):
        with pytest.raises(ts.DeviceError, match=r"wake\(\)"):
            ts.asarray(array).fill(1)


@pytest.mark.parametrize("is_unified", [True, False])
def test_a_containers_limit_counts_against_the_hosts_memory(tmp_path, is_unified):
    folder, total = (tmp_path, "") if is_unified else (tmp_path / "memory", "total_")
    (folder / "job").mkdir(parents=True)
    names = ("max", "current") if is_unified else ("limit_in_bytes", "usage_in_bytes")
    for name, value in zip(names, (1000, 900), strict=True):
        (folder / "job" / f"memory.{name}").write_text(f"{value}\n")
    (folder / "job/memory.stat").write_text(f"{total}active_file 20\n{total}inactive_file 30\n")
    (tmp_path / "groups").write_text("0::/job\n" if is_unified else "4:memory:/job\n")
    assert memory_headroom(str(tmp_path), str(tmp_path / "groups")) == 150


@gpu
def test_a_captured_backward_pass_and_a_forked_stream_are_lent(gpu_pool, torch):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with gpu_pool.lend("torch"):
        with torch.cuda.stream(warm := torch.cuda.Stream()):
            x = torch.full((16 * MIB,), 3.0, device="cuda", requires_grad=True)
            torch.autograd.grad((x * x).sum(), x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=warm):
            (gradient,) = torch.autograd.grad((x * x).sum(), x)
            with torch.cuda.stream(side):
                side.wait_stream(warm)
                more = gradient + 1
            warm.wait_stream(side)
            with pytest.raises(ts.DeviceError, match="before the capture"), gpu_pool.lend("torch"):
                pass
    gpu_pool.sleep()
    with pytest.raises(ts.DeviceError, match=r"wake\(\)"):
        ts.asarray(gradient).fill(0)
    gpu_pool.wake()
    graph.replay()
    assert more.unique().tolist() == [7]


@gpu
def test_what_torch_drops_while_asleep_is_not_woken(gpu_pool, torch):
    with gpu_pool.lend("torch"):
        x = torch.ones(16 * MIB, device="cuda")
    gpu_pool.sleep()
    del x
    gpu_pool.wake()
    assert gpu_pool.stats()[:2] == (0, 0)
