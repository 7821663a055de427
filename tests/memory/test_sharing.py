"""Sharing memory with other, real processes."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import pytest

import tenspan as ts
from tests.support.common import run_python
from tests.support.memory import assert_holds
from tests.support.sharing import Worker

pytestmark = pytest.mark.exclusive


@pytest.fixture
def spawn():
    workers = []

    def start(**environment):
        workers.append(Worker(**environment))
        return workers[-1]

    yield start
    for worker in workers:
        if worker.process.returncode is None:
            worker.kill()


@pytest.fixture(scope="module")
def other():
    worker = Worker()
    yield worker
    worker.kill()


@pytest.fixture(
    params=["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("pinned", "cuda"))]
)
def place(request):
    return request.param


@contextlib.contextmanager
def offered(t, **options):
    handle = ts.share(t, **options)
    try:
        yield handle
    finally:
        ts.unshare(handle)


def traces(pid):
    """The process's descriptors and mappings of shared memory, and its sockets."""
    links = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(link))
    lines = [*links, *Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return sorted(line for line in lines if "memfd:tenspan" in line or line.startswith("socket:"))


def soon(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_both_processes_see_each_others_writes(place, other):
    expected = np.arange(60, dtype="int16").reshape(3, 4, 5)
    t = ts.empty(expected.shape, "int16", device=place, shared=True).copy_from(expected)
    view = t[1:, ::-2].permute(2, 0, 1)
    with offered(view) as handle:
        assert len(handle) < 512
        other(f"t = ts.attach({handle})")
    assert other("t.device.kind, t.dtype.name, t.strides") == (place, "int16", view.strides)
    assert other("t.tolist()") == expected[1:, ::-2].transpose(2, 0, 1).tolist()
    assert other("t[0].fill(-1).tolist()") == [[-1, -1]] * 2
    expected[1:, ::-2, 0] = -1
    assert_holds(t, expected)
    assert t.fill(9)[0, 0, 0].item() == 9  # reading waits for the GPU
    assert other("t[4, 1, 1].item()") == 9


def test_a_read_only_offer_refuses_writes(place, other):
    with offered(ts.full(4, 2, device=place, shared=True), readonly=True) as handle:
        assert other(f"ts.attach({handle}).tolist()") == [2] * 4
        assert "read-only" in other.error(f"ts.attach({handle}).fill(0)")
        assert ts.attach(handle).readonly


def test_an_attached_process_reads_on_after_the_exporter_is_killed(place, spawn):
    exporter = spawn()
    handle = exporter(f"ts.share(ts.full(1 << 20, 7, device={place!r}, shared=True))")
    t = ts.attach(handle)
    exporter.kill()
    ts.full(1 << 20, -1, device=place, shared=True)  # takes the memory if it was freed
    assert_holds(t, np.full(1 << 20, 7, "float32"))
    with pytest.raises(ValueError, match="exporter has ended"):
        ts.attach(handle)


def test_nothing_is_left_when_all_have_let_go(spawn):
    exporter, importer = spawn(), spawn()
    pids = [worker("os.getpid()") for worker in (exporter, importer)]
    before, files = [traces(pid) for pid in pids], set(os.listdir("/dev/shm"))
    exporter("t = ts.full(1 << 20, 1, shared=True); handle = ts.share(t)")
    importer(f"views = [ts.attach({exporter('handle')}) for _ in range(20)]")
    assert len(traces(pids[1])) == len(before[1]) + 1  # one mapping, and no descriptor
    assert len(traces(pids[0])) > len(before[0])
    assert not any("tenspan" in name for name in set(os.listdir("/dev/shm")) - files)
    exporter("ts.unshare(handle); del t")
    assert importer("views[7][-1].item()") == 1
    importer("del views")
    assert soon(lambda: [traces(pid) for pid in pids] == before)
    assert exporter("ts.memory_stats('cpu').used") == 0
    assert soon(lambda: exporter("__import__('threading').active_count()") == 1)


def test_a_damaged_handle_is_refused():
    with offered(ts.zeros(4, shared=True)) as handle:
        cut = [handle[:length] for length in range(len(handle))]
        altered = [handle[:i] + bytes([b ^ 1]) + handle[i + 1 :] for i, b in enumerate(handle)]
        for bad in [*cut, *altered, handle + b"\0"]:
            for function in (ts.attach, ts.unshare):
                with pytest.raises(ValueError, match="whole and unchanged"):
                    function(bad)
        with pytest.raises(TypeError, match="is bytes"):
            ts.attach(handle.hex())
        assert ts.attach(bytearray(handle)).shape == (4,)


def test_a_withdrawn_handle_is_refused(other):
    t = ts.zeros(4, shared=True)
    with offered(t) as kept:
        with offered(t) as handle:
            assert other.error(f"ts.unshare({handle})").startswith("ValueError")
        assert other.error(f"ts.attach({handle})").startswith("ValueError: this handle was withd")
        assert other(f"ts.attach({kept}).shape") == (4,)
    assert other.error(f"ts.attach({kept})").startswith("ValueError: this handle was withdrawn")
    for function in (ts.attach, ts.unshare):
        with pytest.raises(ValueError, match="withdrawn"):
            function(handle)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_attach(spawn):
    stranger = spawn()
    with offered(ts.zeros(4, shared=True)) as handle:
        assert stranger(f"ts.attach({handle}).shape") == (4,)
        stranger("os.setuid(65534)")
        assert stranger.error(f"ts.attach({handle})").startswith("PermissionError")
        # The exporter refuses too, without counting on the caller's own check.
        stranger("ts.memory.sharing.exchange._is_same_user = lambda connection: True")
        assert stranger.error(f"ts.attach({handle})").startswith("ValueError")


def test_a_forked_child_neither_serves_nor_blocks_its_parents_offers(spawn):
    exporter = spawn()
    exporter("t = ts.full(2, 5, shared=True); handle = ts.share(t)")
    handle = exporter("handle")
    exporter("started, start = os.pipe()")
    # The child shares for itself, and outlives its parent.
    exporter(
        "child = os.fork() or (os.close(1), os.write(start, ts.share(t)), "
        "__import__('time').sleep(60), os._exit(0))"
    )
    child, childs_handle = exporter("child, os.read(started, 1000)")
    try:
        assert ts.attach(handle).tolist() == [5, 5]
        exporter.kill()
        with pytest.raises(ValueError, match="exporter has ended"):
            ts.attach(handle)
        assert ts.attach(childs_handle).tolist() == [5, 5]
    finally:
        os.kill(child, 9)


def test_an_offer_holds_its_memory_in_place(place):
    t = ts.full(4, 3, device=place, shared=True)
    with offered(t) as handle:
        assert ts.attach(handle).ptr == t.ptr
        with pytest.raises(BufferError, match="moves the memory"):
            t.resize(1 << 20)
    t.resize(1 << 20)
    with offered(t[:4]) as handle:
        t.release()
        assert ts.attach(handle).tolist() == [3] * 4


def test_views_of_one_allocation_are_seen_to_overlap(other):
    t = ts.empty(8, "int32", shared=True).copy_from(np.arange(8))
    with offered(t[1:]) as later, offered(t[:-1]) as earlier:
        other(f"_ = ts.attach({later}).copy_from(ts.attach({earlier}))")
    assert t.tolist() == [0, 0, 1, 2, 3, 4, 5, 6]


def test_read_only_and_writable_offers_of_one_allocation_are_seen_to_overlap(other):
    t = ts.empty(4, "int32", shared=True).copy_from(np.arange(4))
    with offered(t, readonly=True) as source, offered(t) as destination:
        other(f"src = ts.attach({source})")
        modes = "[m.split()[1] for m in open('/proc/self/maps') if m.startswith(f'{src.ptr:x}-')]"
        assert other(modes) == ["r--s"]
        other(f"dst = ts.attach({destination})")
    assert "is both" in other.error("ts.copy_blocks(dst, src, [0, 1], [1, 0])")
    assert "read-only" in other.error("src.fill(0)")
    other("_ = dst.copy_from(src[::-1])")
    assert t.tolist() == [3, 2, 1, 0]


def test_memory_inherited_by_a_fork_is_attached_where_it_lies(spawn):
    parent = spawn()
    parent("t = ts.zeros(4, shared=True); handle = ts.share(t[1:]); told, tell = os.pipe()")
    parent(
        "child = os.fork() or "
        "(os.write(tell, b'%d' % (ts.attach(handle).ptr - t.ptr)), os._exit(0))"
    )
    assert parent("os.read(told, 100), os.waitpid(child, 0)[1]") == (b"4", 0)


def test_an_exporter_that_can_start_no_thread_still_answers(spawn, monkeypatch):
    exporter = spawn()
    handle = exporter("(handle := ts.share(ts.full(2, 5, shared=True)))")
    exporter("from unittest.mock import Mock; import threading")
    exporter("threading.Thread.start = Mock(side_effect=RuntimeError('cannot start new thread'))")
    monkeypatch.setattr("tenspan.memory.sharing.exchange.PATIENCE_SECONDS", 20)
    assert [ts.attach(handle).tolist() for _ in range(2)] == [[5, 5]] * 2
    exporter("ts.unshare(handle)")


def test_the_last_offer_can_be_withdrawn_on_the_thread_that_accepts(spawn):
    """The collector runs a finaliser on whichever thread allocates."""
    exporter = spawn()
    before = traces(exporter("os.getpid()"))
    handle = exporter("(handle := ts.share(ts.zeros(2, shared=True)))")
    exporter("from tenspan.memory.sharing import exchange; returned = []")
    exporter("exchange._is_same_user = lambda _: returned.append(ts.unshare(handle)) or True")
    with pytest.raises(ValueError, match="withdrawn"):
        ts.attach(handle)
    assert exporter("returned") == [None]
    assert soon(lambda: traces(exporter.process.pid) == before)


@pytest.mark.parametrize(("shape", "dtype"), [((), "float64"), ((2, 0), "int8"), ((3, 3), "int4")])
def test_odd_tensors_arrive_whole(other, shape, dtype):
    t = ts.full(shape, 3, dtype, shared=True)
    with offered(t) as handle:
        other(f"t = ts.attach({handle})")
    assert other("t.shape, t.dtype.name, t.tolist()") == (shape, dtype, np.full(shape, 3).tolist())


def test_shared_memory_is_recognised_through_another_library(other):
    with offered(ts.full(6, 4, shared=True).to_numpy()[2:]) as handle:
        assert other(f"ts.attach({handle}).tolist()") == [4] * 4


def test_other_memory_is_refused_with_the_remedy(device):
    for t in (ts.zeros(4, device=device), np.zeros(4), np.zeros(4, ">f4"), [1.0]):
        with pytest.raises(BufferError, match="shared=True"):
            ts.share(t)


def test_shared_memory_counts_in_its_pool(place):
    pool = ts.Pool(place, limit=4 << 20)
    with ts.track_allocations() as log:
        t = ts.zeros(10, "uint8", capacity=3 << 20, pool=pool, shared=True)
    assert (t.capacity, pool.stats().used, log.live[0].size) == (3 << 20,) * 3
    assert t.tolist() == [0] * 10
    with pytest.raises(ts.OutOfMemoryError):
        ts.empty(2 << 20, "uint8", pool=pool, shared=True)
    del t
    pool.trim()
    assert pool.stats() == ts.MemoryStats(used=0, reserved=0, peak=3 << 20)


def test_impossible_shared_memory_is_refused():
    with pytest.raises(ValueError, match="give capacity"):
        ts.empty(4, max_size=8, shared=True)
    with pytest.raises(ts.OutOfMemoryError):
        ts.empty(1 << 50, shared=True)


def test_running_out_of_descriptors_names_the_remedy_and_loses_nothing(spawn):
    worker = spawn()
    worker("import resource; ts.empty(1, shared=True)")
    worker("resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))")
    assert "one large allocation" in worker.error("[ts.empty(1, shared=True) for _ in range(32)]")
    assert worker("ts.trim(), ts.memory_stats('cpu').reserved") == (None, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("maker", ["tenspan", "torch"])
def test_attach_follows_gpu_work_queued_before_share(maker, other):
    import torch

    neighbour = torch.zeros(1000, device="cuda")  # so that torch's next tensor is at an offset
    x = torch.zeros_like(neighbour)
    if maker == "tenspan":
        x = ts.zeros(1000, device="cuda", shared=True).to_torch()
    other("ts.zeros(1, device='cuda').tolist()")  # starting CUDA would outlast the stall
    x.fill_(1)
    torch.cuda._sleep(1_000_000_000)
    x.fill_(6)
    with offered(x[10:]) as handle:
        assert not torch.cuda.current_stream().query()
        other(f"t = ts.attach({handle}, stream=ts.Stream())")
        assert other("set(t.tolist())") == {6}
        other("t[:5].fill(2).tolist()")
        other("del t; ts.trim()")
    assert x[9:16].tolist() == [6, 2, 2, 2, 2, 2, 6]


@pytest.mark.gpu
def test_a_process_without_the_gpu(spawn):
    blind = spawn(CUDA_VISIBLE_DEVICES="")
    with offered(ts.zeros(4, device="cuda", shared=True)) as handle:
        assert blind.error(f"ts.attach({handle})").startswith("DeviceError: this memory is on GPU-")
    with offered(ts.full(2, 1, device="pinned", shared=True)) as handle:
        assert blind(f"str((t := ts.attach({handle})).device), t.tolist()") == ("cpu", [1, 1])
    with pytest.raises(ValueError, match="managed"):
        ts.empty(4, device="managed", shared=True)


@pytest.mark.gpu
def test_gpu_memory_returns_when_all_have_let_go(other):
    import torch

    size = 1 << 30
    other("t = ts.zeros(1, device='cuda').tolist()")
    free = torch.cuda.mem_get_info()[0]
    with offered(ts.empty(size, "uint8", device="cuda", shared=True)) as handle:
        other(f"t = ts.attach({handle})")
    ts.trim()
    assert torch.cuda.mem_get_info()[0] < free - size // 2
    other("del t; ts.trim()")
    assert soon(lambda: torch.cuda.mem_get_info()[0] > free - size // 2)


def test_sharing_needs_no_names_that_some_builds_of_python_lack():
    program = """
        import fcntl, os
        for module, prefixes in [(os, ("MFD_", "memfd_")), (fcntl, ("F_ADD_SEALS", "F_SEAL_"))]:
            for name in [name for name in vars(module) if name.startswith(prefixes)]:
                delattr(module, name)
        import tenspan as ts
        print(ts.full(2, 5, "int8", shared=True).tolist())
    """
    assert run_python(program) == "[5, 5]"
