"""Real logits in C's memory: wrap them, hand them on, cast them and compare them."""

import ctypes
import timeit
from pathlib import Path

import numpy as np

import tenspan as ts

RUNS = Path(__file__).parent.parent / "tests" / "data" / "goldens"

libc = ctypes.CDLL(None)
libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p


def from_engine(run: str) -> ts.Tensor:
    """A recorded run's logits as a C engine would give them: a pointer to free later."""
    recorded = np.load(RUNS / run / "logits_generation.npy")
    address = libc.malloc(recorded.nbytes)
    ctypes.memmove(address, recorded.ctypes.data, recorded.nbytes)
    return ts.from_blob(address, recorded.shape, ts.float32, deleter=libc.free)


def seconds(job) -> float:
    return min(timeit.repeat(job, number=1, repeat=5))


def show(device: str) -> None:
    print(f"\n=== distilgpt2's logits on {device} ===")
    golden, correct, faulty = (
        from_engine(run).to(device) for run in ("fp32", "batched", "bug_mask")
    )
    part = golden[2, 0, :3, :4]
    print(f"\nA slice of shape {golden.shape}:\n{part}")
    visible = part if device == "cpu" else part.to("pinned")
    array = visible.to_numpy()
    print(
        f"\nNumPy sees {visible.device} memory at {array.ctypes.data:#x}; ours is {visible.ptr:#x}"
    )
    print(f"\nAs bfloat16:\n{part.astype(ts.bfloat16).to_numpy(copy=True)!r}")
    print(f"\nA batched run against the golden:\n{ts.compare_logits(correct, golden)}")
    print(f"\nA run that attends to its padding:\n{ts.compare_logits(faulty, golden)}")

    actual, expected = (t.broadcast_to((256, *t.shape)).copy() for t in (correct, golden))
    arrays = actual.to_numpy(copy=True), expected.to_numpy(copy=True)
    ours = seconds(lambda: ts.compare(actual, expected, atol=1e-2, rtol=1e-3))
    numpys = seconds(lambda: np.allclose(*arrays, atol=1e-2, rtol=1e-3))
    print(
        f"\nComparing {actual.size:,} logits: {ours * 1e3:.2f} ms for the whole report, "
        f"{numpys * 1e3:.1f} ms for np.allclose ({numpys / ours:.0f}×)"
    )


if __name__ == "__main__":
    show("cpu")
    if ts.device_count():
        show("cuda")
