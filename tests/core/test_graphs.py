import gc
import threading

import pytest
import torch

import tenspan as ts
from tests.support.common import needs
from tests.support.streams import COUNT, filled, stall, values, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


def test_copies_fills_and_casts_replay():
    source, half = filled(0, "pinned"), ts.empty(COUNT, "bfloat16", device="cuda")
    staged, slow, graph = filled(0), ts.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall(slow)
        staged.fill(9, stream=slow)  # pending work from outside the capture
        graph.capture_begin()
        stream = torch.cuda.current_stream()
        staged.copy_from(source, stream=stream)
        staged[::2].fill(-1, stream=stream)
        half.copy_from(staged, stream=stream)
        graph.capture_end()
    assert values(staged) == {9}
    for value in (1, 2):
        source.fill(value)
        graph.replay()
        assert values(half) == {-1, value}


def test_a_kernels_first_use_may_be_captured():
    source = ts.full((64, 96), 3, "uint16", device="cuda")
    target = ts.zeros((96, 64), "float8_e5m2fnuz", device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        target.copy_from(source.permute(1, 0), stream=torch.cuda.current_stream())
    graph.replay()
    torch.cuda.synchronize()
    assert target.tolist() == [[3] * 64] * 96


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_freeing_and_allocating_void_no_capture(on_another_thread):
    runtime, slow, side = needs("cupy").cuda.runtime, ts.Stream(), torch.cuda.Stream()
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    to_release = [filled(1, kind) for kind in ("cuda", "pinned", "managed")]
    to_release += [ts.zeros(9, device="cuda", max_size=99), filled(1).to_torch()]
    to_release += [
        ts.empty(9, pool=ts.Pool(k, cache_limit=0)) for k in ("cuda", "pinned", "managed")
    ]
    to_release += [ts.from_blob(runtime.malloc(16), 4, "float32", deleter=runtime.free)]

    def disturb():
        to_release.clear()
        gc.collect()
        for kind in ("cuda", "pinned", "managed"):
            ts.empty(3_000_017, "uint8", device=kind)
            ts.memory_stats(kind)

    with torch.cuda.stream(side):
        to_release.append(filled(1).to_torch())  # its consumer is the stream that captures
        stall(slow)
        to_release[0].fill(2, stream=slow)
        graph.capture_begin()
        x.add_(1)
        if on_another_thread:
            worker = threading.Thread(target=disturb)
            worker.start()
            worker.join()
        else:
            disturb()
        x.add_(1)
        graph.capture_end()
    graph.replay()
    assert (x.tolist(), to_release) == ([2] * 4, [])


def test_a_blocking_streams_capture_survives_too():
    cupy = needs("cupy")
    t, export, stream = filled(0), filled(1).to_torch(), cupy.cuda.Stream(non_blocking=False)
    stream.begin_capture()
    del export  # its consumer is the default stream, which the capture now forbids
    with pytest.raises(ts.DeviceError, match="pass stream="):
        t.fill(2)
    t.fill(1, stream=stream)
    stream.end_capture().launch(stream)
    assert values(t) == {1}


def test_a_graph_holds_the_memory_that_tenspan_captured():
    memory, freed, result = filled(5), [], filled(0)
    source = ts.from_blob(memory.ptr, COUNT, "float32", deleter=freed.append)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result.copy_from(source, stream=torch.cuda.current_stream())
    del source
    ts.trim()
    graph.replay()
    assert (values(result), freed) == ({5}, [])
    del graph
    for _ in range(200):  # the driver reports the graph's end from a thread of its own
        torch.cuda.synchronize()
        ts.trim()
        if freed or threading.Event().wait(0.01):
            break
    assert freed == [memory.ptr]


def test_hand_offs_and_forks_work_inside_a_capture():
    t, branch = filled(1), ts.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        main = torch.cuda.current_stream()
        doubled = t.to_torch() * 2
        branch.wait(main)
        t.copy_from(ts.asarray(doubled), stream=branch)
        t.to_torch().add_(1)  # joins the branch again
    graph.replay()
    graph.replay()
    assert values(t) == {7}


def test_a_pageable_copy_is_refused_and_the_capture_survives():
    t = filled(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(ts.DeviceError, match="pinned"):
            t.copy_from(ts.zeros(COUNT), stream=torch.cuda.current_stream())
        t.fill(1, stream=torch.cuda.current_stream())
    graph.replay()
    assert values(t) == {1}


def test_a_graphs_own_allocation_is_taken_on_trust():
    cupy = needs("cupy")
    stream, result = cupy.cuda.Stream(non_blocking=True), filled(0)
    stream.begin_capture()
    address = cupy.cuda.runtime.mallocAsync(4 * COUNT, stream.ptr)
    t = ts.from_blob(address, COUNT, "float32", device="cuda", stream=stream)
    result.copy_from(t.fill(3, stream=stream), stream=stream)
    cupy.cuda.runtime.freeAsync(address, stream.ptr)
    stream.end_capture().launch(stream)
    assert values(result) == {3}


def test_a_strided_transfer_is_one_submission():
    driver, stream = needs("cuda.bindings.driver"), ts.Stream()
    kv = ts.full((160, 8, 4096), 1, "float16", device="cuda")
    host = ts.empty((160, 4096), "float16", device="pinned")
    driver.cuStreamBeginCapture(stream.handle, driver.CUstreamCaptureMode(0))
    host.copy_from(kv[:, 3], stream=stream)
    status, graph = driver.cuStreamEndCapture(stream.handle)
    assert (int(status), driver.cuGraphGetNodes(graph)[-1]) == (0, 1)
    driver.cuGraphDestroy(graph)
