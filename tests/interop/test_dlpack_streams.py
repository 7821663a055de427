"""What the array API standard says of `__dlpack__`'s `stream`."""

import pytest

import tenspan as ts
from tests.support.streams import filled, stall, values, warm  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


def test_a_copy_is_made_on_the_consumers_stream():
    t, consumer = filled(1), ts.Stream()
    with ts.Stream() as current:
        busy = stall(current)
        capsule = t.__dlpack__(stream=consumer.handle, copy=True)
    consumer.synchronize()
    assert not busy.query()
    assert values(ts.from_dlpack(capsule)) == {1}


@pytest.mark.parametrize("kind", ["cuda", "pinned", "managed"])
def test_minus_one_waits_for_nothing(kind):
    t, source, slow = filled(0, kind), filled(1), ts.Stream()
    busy = stall(slow)
    t.copy_from(source, stream=slow)
    t.__dlpack__(stream=-1)
    assert not busy.query()


@pytest.mark.parametrize("kind", ["cpu", "pinned", "managed"])
def test_a_copy_is_on_the_device_asked_for(kind):
    copy = ts.from_dlpack(filled(1, kind).__dlpack__(dl_device=(2, 0), copy=True))
    assert (ts.device_of(copy.ptr), values(copy)) == ("cuda:0", {1})
