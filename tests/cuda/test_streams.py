import threading

import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.common import needs
from tests.support.streams import COUNT, filled, stall, values, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


def test_an_event_is_done_when_its_stream_gets_there():
    stream = ts.Stream("cuda:0", priority=-1)
    busy = stall(stream)
    event = stream.record()
    assert not event.done
    event.synchronize()
    assert (event.done, busy.query()) == (True, True)


@pytest.mark.parametrize("target", [lambda s: s, ts.Stream.record, ts.Stream.to_torch])
def test_a_stream_waits_for_a_stream_or_an_event(target):
    slow, waiter = ts.Stream(), ts.Stream()
    busy = stall(slow)
    waiter.wait(target(slow))
    assert not busy.query()
    waiter.synchronize()
    assert busy.query()


def test_with_sets_the_current_stream_of_this_thread_alone():
    slow, inner, here, there, nested = ts.Stream(), ts.Stream(), filled(0), filled(0), filled(0)
    busy = stall(slow)
    with slow:
        with inner:
            assert nested.fill(1)[0].item() == 1
        here.fill(1)
        worker = threading.Thread(target=there.fill, args=(1,))
        worker.start()
        worker.join()
    assert (there[0].item(), busy.query()) == (1, False)
    assert (here[0].item(), busy.query()) == (1, True)


def cuda_core_stream():
    device = needs("cuda.core").Device()
    device.set_current()
    return device.create_stream()


@pytest.mark.parametrize(
    "make",
    [
        torch.cuda.Stream,
        lambda: needs("cupy").cuda.Stream(non_blocking=True),
        cuda_core_stream,
        lambda: torch.cuda.Stream().cuda_stream,
    ],
)
def test_foreign_streams_carry_the_work_and_are_kept_alive(make):
    t, stream = filled(0), make()
    handle = stream if isinstance(stream, int) else stream.__cuda_stream__()[1]
    busy = stall(torch.cuda.ExternalStream(int(handle)))
    ts.data_ptr(t.fill(1, stream=stream), stream=stream)
    del stream
    assert not busy.query()
    assert (t[0].item(), busy.query()) == (1, True)


def test_a_consumers_stream_may_be_dropped_before_the_tensor():
    cupy, t = needs("cupy"), filled(0)
    with cupy.cuda.Stream(non_blocking=True):
        export = cupy.from_dlpack(t)
        export += 1
    assert t[0].item() == 1


@pytest.mark.parametrize("handle", [0, 1, 2])
def test_the_default_streams_by_handle(handle):
    assert ts.full(3, 4, device="cuda", stream=handle).tolist() == [4] * 3


def test_bad_streams_are_refused():
    t = filled(0)
    for bad, error in [("fast", TypeError), (1.5, TypeError), (-1, ValueError), (7, ValueError)]:
        with pytest.raises(error, match="stream"):
            t.fill(1, stream=bad)
    with pytest.raises(ValueError, match="GPU"):
        ts.Stream("cpu")
    assert values(t) == {0}


def test_a_thread_without_a_context_can_do_everything():
    results = []

    def work():
        with ts.Stream(), ts.Timer() as timer:
            t = ts.asarray(np.arange(4.0), device="cuda")
            results.append(ts.compare(t.astype("float16").to("managed"), t).ok)
            results.append(ts.zeros(2, device="cuda", max_size=9).tolist() == [0, 0])
        results.append(timer.elapsed_ms > 0)
        ts.trim()

    worker = threading.Thread(target=work)
    worker.start()
    worker.join()
    assert results == [True] * 3


def test_the_timer_times_the_stream_and_not_the_host():
    stream = ts.Stream()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream.to_torch())
    with ts.Timer(stream) as timer:
        busy = stall(stream)
    stop.record(stream.to_torch())
    assert not busy.query()
    stop.synchronize()
    assert timer.elapsed_ms == pytest.approx(start.elapsed_time(stop), rel=0.05)


def test_a_loop_that_outruns_the_gpu_needs_no_more_memory():
    pool, stream = ts.Pool("cuda"), ts.Stream()
    stall(stream)
    for _ in range(200):
        ts.full(COUNT, 1, pool=pool, stream=stream)
    assert pool.stats().peak == 4 * COUNT


@pytest.mark.parametrize(("answer", "error"), [((1, 1), TypeError), ((0, 7), ValueError)])
def test_a_bad_answer_to_the_stream_protocol_is_refused(answer, error):
    class Foreign:
        def __cuda_stream__(self):
            return answer

    with pytest.raises(error, match=r"version|not a stream handle"):
        ts.empty(4, device="cuda").fill(1, stream=Foreign())
