"""Making a race certain: a long kernel holds a stream back while the test goes on."""

import pytest
import torch

import tenspan as ts

STALL_CYCLES = 400_000_000  # about 0.2 s
COUNT = 1 << 16


def stall(stream):
    """Holds back a tenspan or torch stream. The event's `query()` turns true when that is over."""
    with torch.cuda.stream(stream.to_torch() if isinstance(stream, ts.Stream) else stream):
        torch.cuda._sleep(STALL_CYCLES)
        return torch.cuda.current_stream().record_event()


def filled(value, device="cuda"):
    t = ts.full(COUNT, value, device=device)
    torch.cuda.synchronize()
    return t


def values(t):
    """The distinct values, read by torch after everything has finished."""
    torch.cuda.synchronize()
    return set(t.to_torch().cpu().tolist())


@pytest.fixture(autouse=True)
def warm():
    """Loading a kernel and growing a pool wait for every stream, which would hide a race."""
    for device in ("cuda", "pinned", "managed"):
        held = [ts.full(COUNT, 1, device=device) for _ in range(4)]
        held[0][::2].fill(1)
        held[0].copy_from(held[1].to("cpu"))
        held[0][::2].copy_from(held[1].to("cuda")[::2])
        assert ts.compare(held[0], held[1])
        assert ts.compare(held[0].astype("bfloat16") ** 2, held[1])
        held[0].to_torch().mul_(1).add_(0).fill_(1).clone()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield
    torch.cuda.synchronize()
